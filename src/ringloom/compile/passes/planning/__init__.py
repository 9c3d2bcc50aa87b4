"""From operations on tensors to CKKS operations with parameters, levels and bootstraps."""

from ringloom.compile.passes.planning.assign_levels import AssignLevelsPass
from ringloom.compile.passes.planning.check_accuracy import CheckAccuracyPass
from ringloom.compile.passes.planning.select_parameters import SelectParametersPass

__all__ = ["AssignLevelsPass", "CheckAccuracyPass", "SelectParametersPass"]
