"""Decides which rank runs what: `prices` weighs it, `shares` splits a transform, `schedule` places the rest.

A server deals out the runs of a long batch, unless the cost model expects the partitioned program to finish sooner. In
a partitioned program each chain of operations goes to one rank. A linear transform is split by its giant and baby
steps; the partial sums meet in a modular all-reduce, and are rescaled once. The rest is repeated on every rank. A rank
encodes only the weights that it uses, and `ringloom run` reads only the keys that it uses. Every rank reads the whole
circuit, whose weights are much smaller before they are encoded.

The operations of the `distributed` dialect take the process group as their first operand: bind it as
`workspace["resources"]["ranks"]`. They have the communication effect, so no pass removes, merges or reorders them.
"""
