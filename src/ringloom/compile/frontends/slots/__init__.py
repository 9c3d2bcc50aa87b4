"""Captures a function on vectors of slots, with `torch.fx`."""
