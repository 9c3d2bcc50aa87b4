"""A bootstrap of a packed tensor."""

from ringloom.compile.ops.cast import Cast


class Bootstrap(Cast):
    """It gives its operand again. Its recipe is empty, as the planner adds its levels, time and noise."""
