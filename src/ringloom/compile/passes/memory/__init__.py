"""Passes that lower the memory that a run needs."""

from ringloom.compile.passes.memory.schedule_operations import ScheduleForMemoryPass

__all__ = ["ScheduleForMemoryPass"]
