"""Passes and their composition, which compiling and linking share."""

from ringloom.pipeline.compilation import Compilation, CompileWorkspace
from ringloom.pipeline.results import DecisionRecord, PassReport, PassResult, PassStats
from ringloom.pipeline.rewrite import RewritePass, Rewriter
from ringloom.pipeline.sequence import Pass, PassError, Pipeline

__all__ = [
    "Compilation",
    "CompileWorkspace",
    "DecisionRecord",
    "Pass",
    "PassError",
    "PassReport",
    "PassResult",
    "PassStats",
    "Pipeline",
    "RewritePass",
    "Rewriter",
]
