"""The public names of `ringloom.compile` that lower layers define. `lazy_loader` looks only inside a package."""

from ringloom.backend.running.profiler import profile as profile
from ringloom.ckks.costs.model import CostModel as CostModel
from ringloom.ir.specs import encrypted as encrypted
from ringloom.ir.specs import message as message
from ringloom.ir.specs import plaintext as plaintext
from ringloom.ir.specs import static as static
from ringloom.pipeline import Compilation as Compilation
from ringloom.pipeline import CompileWorkspace as CompileWorkspace
from ringloom.pipeline import DecisionRecord as DecisionRecord
from ringloom.pipeline import Pass as Pass
from ringloom.pipeline import PassError as PassError
from ringloom.pipeline import PassReport as PassReport
from ringloom.pipeline import PassResult as PassResult
from ringloom.pipeline import PassStats as PassStats
from ringloom.pipeline import Pipeline as Pipeline
from ringloom.pipeline import RewritePass as RewritePass
from ringloom.pipeline import Rewriter as Rewriter
