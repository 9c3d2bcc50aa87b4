"""The cost model: `tally` counts work in limbs, `model` prices it, and `measuring` times it on this machine.

The model has four prices, in seconds on one thread: `transform` for the NTT of one limb at N = 2^16, `product` for a
multiply-accumulate on such a limb in cache, `transfer` for moving it to or from memory, and `call` for one call into
the kernels. Only their ratios affect a plan, unless an operation from outside states its cost in seconds.

`build(costs=)` decides the layouts, the baby and giant steps, the ring, the scale, the levels and the bootstraps.
Packing runs before the parameters are known, so it counts in ratios to one rotation at N = 2^15 with 16 primes. These
choices never follow `costs=`:

- The steps of `engine.linear_transform`, since keys made on one machine have to serve on another.
- Double hoisting, since a result has the same bits on every machine.
- The division among ranks, since all of them have to reach the same schedule.
- The primes of a `CkksConfig`, since saved keys depend on them.
"""
