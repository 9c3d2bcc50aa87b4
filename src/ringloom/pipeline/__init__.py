"""Passes and their composition, which compiling and linking share."""

from ringloom.pipeline.compilation import (
    Compilation,
    CompileWorkspace,
    DecisionRecord,
    PassReport,
    PassResult,
    PassStats,
)
from ringloom.pipeline.rewrite import RewritePass, Rewriter
from ringloom.pipeline.sequence import Pass, PassError, Pipeline
