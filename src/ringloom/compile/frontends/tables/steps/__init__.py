"""The readers of fitted steps. Each module enters its own with `reads`."""

from ringloom.compile.frontends.tables.steps import composition, encoders, functions, imputers, linear, scalers, trees

__all__ = ["composition", "encoders", "functions", "imputers", "linear", "scalers", "trees"]
