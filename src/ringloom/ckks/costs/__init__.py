"""The cost model: `tally` counts work in limbs, `model` prices it, and `measuring` times it on this machine."""
