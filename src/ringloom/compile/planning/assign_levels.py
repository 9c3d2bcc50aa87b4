"""The pass that places levels and bootstraps, and expands packed tensors into ciphertexts."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ringloom.ckks import CkksConfig
from ringloom.compile.checks.checking import digest_of
from ringloom.compile.packing.pack import PackPass
from ringloom.compile.planning.assignment import depth_of
from ringloom.compile.planning.choice import Choice
from ringloom.compile.planning.expansion import expand
from ringloom.compile.planning.plan import Plan
from ringloom.compile.planning.problem import Aim, Problem, fork
from ringloom.compile.tensor import records
from ringloom.compile.tensor.cleanup import forget_unused_materials
from ringloom.compile.tensor.signature import Signature
from ringloom.compile.tensor.values import layout_of, returned
from ringloom.ir.dialects import ckks
from ringloom.ir.locations import describe
from ringloom.pipeline import Compilation, DecisionRecord, PassError, RewritePass, Rewriter
from ringloom.support.errors import PlanningError


@dataclass(frozen=True)
class AssignLevelsPass(RewritePass):
    """Runs each operation at the depth, and bootstraps at the places, that take the least time.

    It packs the program if no pass has. Bootstraps that the program has already stay, and it adds others only if those
    do not suffice. It leaves CKKS operations on single ciphertexts, with every rescale, relinearization and scale.
    """

    name: ClassVar[str] = "assign-levels"

    def apply(self, compilation: Compilation, rewriter: Rewriter) -> None:
        if records.attached(compilation, Plan) is not None:
            raise PassError(f"The program has its levels already. Run {self.name!r} once.")
        config = records.read(compilation, CkksConfig)
        PackPass().apply(compilation, rewriter)
        choice = compilation.workspace.get(Choice)
        if choice is not None and choice.is_for(compilation):
            solution = choice.solution
        else:
            problem, aim = Problem(fork(compilation), config.slots), records.find(compilation, Aim) or Aim()
            solution = problem.heeding(aim.samples).unrolled_for(config).solve(config, aim)
            if solution is None:
                raise PlanningError(problem.too_shallow(config))
        problem, solved = solution.problem, solution.problem.compilation
        compilation.material_bindings.update(solved.material_bindings)
        records.write(compilation, solution.profile)

        function, signature = solved.program.function(), records.read(solved, Signature)
        arguments = tuple(
            each if each.public else replace(each, layout=layout_of(value), depth=depth_of(value))
            for each, value in zip(signature.arguments, function.args, strict=True)
        )
        ends = zip(signature.results, returned(function), strict=False)
        results = tuple(replace(each, layout=layout_of(value)) for each, value in ends)
        records.write(compilation, replace(signature, arguments=arguments, results=results, guard=problem.guard))

        rewriter.changed(len(problem.recipes))
        expand(compilation, function, problem.recipes, config)
        forget_unused_materials(compilation)
        records.attach(compilation, solution.plan.expanded_to(digest_of(compilation)))
        for op in compilation.program.walk():
            if isinstance(op, ckks.Bootstrap):
                rewriter.decisions.append(
                    DecisionRecord(describe(op), f"back to depth {op.get('depth')}, with {ckks.stated_variant(op)}")
                )
