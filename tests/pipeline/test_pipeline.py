import dataclasses
from dataclasses import dataclass

import pytest

from benchmarks import compile_time
from ringloom import compile as fc
from ringloom import ir, jit
from ringloom.compile.pass_text import built_in_passes
from tests.ir.programs import main, module, names, toy_workspace


def square():
    return fc.capture(lambda x: x * x, inputs={"x": fc.encrypted()})


@dataclass(frozen=True)
class Step:
    """Serves both protocols, and does what `action` says."""

    name: str
    action: object = lambda program, workspace: None

    def run(self, subject, workspace=None):
        program, workspace = (subject, workspace) if workspace is not None else (subject.program, subject.workspace)
        return self.action(program, workspace) or fc.PassResult.unchanged(program)


def run_jit(passes, program, workspace):
    return jit.PassPipeline(passes).run(program, workspace)


def run_compile(passes, program, workspace):
    return fc.Pipeline(passes).run(fc.Compilation(program, workspace))


both = pytest.mark.parametrize("run", [run_jit, run_compile])


@both
def test_passes_run_in_order_on_one_clone_and_the_same_workspace(run):
    source, workspace, seen = square().program, {}, []

    def note(program, given):
        seen.append((program, given))
        ir.set_attribute(program.module, "visits", len(seen))

    result = run([Step("b", note), Step("a", note)], source, workspace)
    assert seen[0][0] is seen[1][0] is result.program is not source
    assert seen[0][1] is seen[1][1] is result.workspace is workspace
    assert [report.name for report in result.reports] == ["b", "a"]
    assert ir.get_attribute(source.module, "visits") is None


@both
def test_each_result_supplies_the_next_program(run):
    other = ir.Program.empty()
    result = run([Step("swap", lambda *_: fc.PassResult(other)), Step("keep")], square().program, {})
    assert result.program is other


@both
@pytest.mark.parametrize("damage", ["detach", "reorder"])
def test_an_invalid_result_never_reaches_the_next_pass_even_if_called_unchanged(run, damage):
    def break_program(program, workspace):
        block = program.function().body.block
        first = block.detach_op(block.first_op)
        if damage == "reorder":
            block.insert_op_before(first, block.last_op)

    source = fc.capture(lambda x: -(x * x), inputs={"x": fc.encrypted()}).program
    with pytest.raises(jit.JitPassError, match="the pass 'breaker' returned an invalid program"):
        run([Step("breaker", break_program), Step("next", lambda *_: pytest.fail("reached"))], source, {})


@both
def test_the_source_the_workspace_and_the_result_are_validated(run):
    with pytest.raises(jit.JitPassError, match="'odd' must return a PassResult"):
        run([Step("odd", lambda *_: "done")], square().program, {})
    with pytest.raises(TypeError, match="mutable mapping"):
        run([], square().program, ())
    with pytest.raises(TypeError, match="holds a Program"):
        run([], "text", {})
    with pytest.raises(TypeError, match="is not a pass"):
        run([Step("")], square().program, {})


@pytest.mark.parametrize("kind", [fc.Pipeline, jit.PassPipeline])
def test_editing_gives_new_pipelines_and_needs_one_match(kind):
    pipeline, new = kind((Step("a"), Step("b"), Step("a"))), Step("new")
    assert pipeline.then(new).names == ("a", "b", "a", "new")
    assert pipeline.before("b", new).names == ("a", "new", "b", "a")
    assert pipeline.after("b", new, new).names == ("a", "b", "new", "new", "a")
    assert pipeline.replace("b", new).names == ("a", "new", "a")
    assert pipeline.names == ("a", "b", "a")
    assert type(pipeline.then()) is kind
    for edit in (pipeline.before, pipeline.after, pipeline.replace):
        for name, count in (("a", 2), ("c", 0)):
            with pytest.raises(ValueError, match=f"{count} passes are named"):
                edit(name, new)


def test_counters_keep_their_invariant():
    assert fc.PassStats(matched=3, transformed=2, skipped=1, inserted=9).inserted == 9
    for counts in ({"matched": 2, "transformed": 2, "skipped": 1}, {"removed": -1}):
        with pytest.raises(ValueError, match="PassStats"):
            fc.PassStats(**counts)


def test_reports_accumulate_and_hold_no_program():
    decision = fc.DecisionRecord("x", "this", ("this", "that"), "cheaper")

    def decide(program, workspace):
        return fc.PassResult.unchanged(program, matched=2, skipped=1, diagnostics=["why"], decisions=[decision])

    source, pipeline = square(), fc.Pipeline((Step("decide", decide),))
    twice = pipeline.run(pipeline.run(source))
    assert twice.reports == (fc.PassReport("decide", fc.PassStats(matched=2, skipped=1), ("why",), (decision,)),) * 2
    assert source.reports == ()
    assert twice.material_bindings is source.material_bindings
    with pytest.raises(dataclasses.FrozenInstanceError):
        twice.program = None
    assert run_jit(pipeline.passes, source.program, {}).reports[0] == dataclasses.replace(
        twice.reports[0], decisions=()
    )


def test_a_pass_for_compilations_also_runs_in_a_pass_pipeline_and_binds_materials_there():
    class Bind:
        name = "bind"

        def run(self, compilation):
            compilation.bind("w", 1)
            compilation.bind("w", 2)
            return fc.PassResult.unchanged(compilation.program)

    assert list(run_jit([Bind()], square().program, {}).workspace["materials"].values()) == [1, 2]


def test_the_default_pipeline_ends_with_late_scheduling_and_counts_what_it_did():
    captured = jit.trace(lambda x, w: x * x - w, inputs={"x": jit.encrypted(), "w": jit.message()})
    result = jit.default_pipeline().run(captured.program)
    assert {report.name: dataclasses.astuple(report.stats) for report in result.reports} == {
        "eliminate-dead-values": (0, 0, 0, 0, 0),
        "lower-semantic-to-logical": (2, 2, 0, 0, 0),
        "insert-plaintext-preparation": (1, 1, 3, 0, 0),
        "insert-multiply-ntt-transitions": (1, 0, 0, 0, 0),
        "lower-logical-to-ckks": (4, 4, 0, 0, 0),
        "insert-relinearization": (1, 1, 1, 0, 0),
        "insert-rescale": (1, 1, 1, 0, 0),
        "late-rescale": (1, 0, 0, 0, 0),
        "late-relinearization": (1, 0, 0, 0, 0),
    }
    assert jit.default_pipeline().names[-2:] == ("late-rescale", "late-relinearization")
    assert jit.default_pipeline().run(result.program).program.to_text() == result.program.to_text()


def test_a_pipeline_completes_on_what_it_does_not_recognise():
    body = (
        "%y = ringloom.semantic.add(%x, %t) : !e\n%z = ringloom.logical.add(%m, %m) : !e\nfunc.return %y, %z : !e, !e"
    )
    program = main("(%x: !e, %t: !vendor.t, %m: !m) -> (!e, !e)", body)
    result = jit.default_pipeline().run(program)
    assert result.program.to_text() == program.to_text()
    assert result.reports[1].stats == fc.PassStats(matched=1, skipped=1)
    assert "operand 1 must be" in result.reports[1].diagnostics[0]
    assert not jit.check_readiness(result.program, toy_workspace()).runnable


def test_passes_visit_every_function_and_block_but_no_owner_of_regions():
    function = """func.func @{}(%x: !e) -> !e {{
        %y = ringloom.semantic.negate(%x) ({{ %z = ringloom.semantic.negate(%x) : !e  "x.end"(%z) : (!e) -> () }}) : !e
        func.return %y : !e }}"""
    lowered = run_compile([fc.LowerSemanticToLogicalPass()], module(function.format("a") + function.format("b")), {})
    assert [name for name in names(lowered.program) if "negate" in name] == ["semantic.negate", "logical.negate"] * 2


def test_every_export_exists_and_is_documented():
    for package in (ir, fc, jit):
        for name in set(package.__all__) - {"StateValidator"}:
            assert getattr(package, name).__doc__, name
    exported = {name for name in fc.__all__ if name.endswith("Pass")}
    assert {cls.__name__ for cls in built_in_passes().values()} >= exported - {"Pass", "RewritePass"}


@pytest.mark.parametrize("count", [2_400, pytest.param(50_000, marks=pytest.mark.slow)])
def test_a_chain_longer_than_the_stack_compiles_prints_and_runs(count):
    program = fc.default_optimization_pipeline().run(fc.Compilation(compile_time.chain(count))).program
    lowered = jit.parse(jit.default_pipeline().run(program).program.to_text())
    assert names(lowered).count("ckks.rescale") == names(lowered).count("ckks.relinearize") == 1
    compile_time.check(lowered, count)
