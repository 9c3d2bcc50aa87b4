import copy
import pickle
import random
import re
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from xdsl.dialects.builtin import ModuleOp, UnregisteredOp, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block

from ringloom import compile as fc
from ringloom import ir, jit
from ringloom.ir import Builder, EncryptedType, Program, get_attribute, text
from ringloom.ir.dialects import ckks
from ringloom.ir.locations import Source, make_location, source_of
from ringloom.ir.types import ENCRYPTED
from ringloom.support.errors import FormatError, RingloomError
from tests.ir.programs import CONFIG, main, module, names, toy_workspace
from tests.ir.random_programs import random_program

SAMPLE = Path(__file__).parent / "samples" / "version_1.mlir"
ROOT = Path(__file__).parents[2]


def negation():
    builder = Builder(Block(arg_types=[ENCRYPTED]), location=make_location("modèle.py", 12, "fc1"))
    builder.finish(builder.emit(ckks.Negate, builder.block.args[0]))
    return builder.block


def test_new_programs_get_the_versions_and_attributes_can_replace_them():
    for program in (Program.empty(), Program.from_function(negation())):
        assert get_attribute(program.module, "ringloom.schema_version") == "1"
        assert get_attribute(program.module, "ringloom.dialect_version") == "0.1"
    program = Program.empty(module_attributes={"ringloom.schema_version": "7", "note": [1, 2.5]})
    assert get_attribute(program.module, "ringloom.schema_version") == "7"
    assert get_attribute(program.module, "note") == (1, 2.5)


def test_text_keeps_the_authors_attributes_and_gains_none():
    assert list(module("", "mine = 3").module.attributes) == ["mine"]


def test_walk_is_preorder_and_functions_are_the_top_level_ones():
    program = module("""
        func.func @a() { "x.outer"() ({ "x.inner"() : () -> () }) : () -> ()  func.return }
        builtin.module { func.func @nested() { func.return } }
        func.func private @b()""")
    assert names(program)[:5] == ["builtin.module", "func.func", "x.outer", "x.inner", "func.return"]
    assert [function.sym_name.data for function in program.functions] == ["a", "b"]
    assert isinstance(program.module, ModuleOp)


def test_a_clone_shares_nothing_mutable():
    program = Program.from_function(negation())
    before = program.to_text(locations=True)
    for clone in (program.clone(), copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        assert clone.to_text(locations=True) == before
        ir.set_attribute(clone.function().body.block.first_op, "mark", 1)
        assert program.to_text(locations=True) == before


def test_unregistered_operations_and_types_are_kept_and_have_no_role():
    body = '%y = "vendor.op"(%x) <{p = 1 : i32}> {a = #vendor.mode<fast>} : (!vendor.t<3x4>) -> !vendor.t<3x4>'
    program = main("(%x: !vendor.t<3x4>) -> !vendor.t<3x4>", f"{body}\nfunc.return %y : !vendor.t<3x4>")
    assert body in jit.default_pipeline().run(program).program.to_text()
    op = program.function().body.block.first_op
    assert isinstance(op, UnregisteredOp)
    assert ir.value_role(op.results[0]) is None


def test_only_the_three_role_types_have_a_role():
    kinds = ["encrypted", "message", "plaintext", "material", "resource"]
    arguments = ", ".join(f"%{kind}: !ringloom.{kind}<{{}}>" for kind in kinds)
    roles = [ir.value_role(value) for value in main(f"({arguments})", "func.return").function().args]
    assert roles == ["encrypted", "message", "plaintext", None, None]
    assert ir.value_role(i64) is None


def test_facts_are_open_interned_and_exact_in_text():
    facts = {"scale": 2.0**80 + 2.0**30, "tiny": 1e-300, "big": -(2**70), "flag": True, "shape": (1, (2.0, "é\n"))}
    kind = EncryptedType.of(**facts, limit=float("inf"))
    assert kind is EncryptedType.of(limit=float("inf")).refine(**facts)
    assert main(f"(%x: {kind})", "func.return").function().args[0].type is kind
    assert kind.refine(**dict.fromkeys(kind.state)) is ENCRYPTED
    assert EncryptedType.of(depth=1) != EncryptedType.of(depth=1.0) != EncryptedType.of(depth=True)


def test_the_generic_form_quotes_every_operation():
    program = Program.from_function(negation())
    assert "= ringloom.ckks.negate(%0) : !ringloom.encrypted<{}>" in program.to_text()
    generic = program.to_text(generic=True)
    assert '"ringloom.ckks.negate"(%0)' in generic
    assert '"func.func"' in generic
    assert Program.parse(generic).to_text() == program.to_text()


def test_a_saved_program_keeps_its_source_lines(tmp_path):
    Program.from_function(negation()).save(tmp_path / "f.mlir")
    assert source_of(jit.load(tmp_path / "f.mlir").function().body.block.first_op) == Source("modèle.py", 12, "fc1")


def test_an_operation_without_a_location_is_located_in_its_text():
    program = Program.parse('func.func @f() {\n\n  "x.y"() : () -> ()\n  func.return\n}', source_name="f.mlir")
    assert source_of(program.function("f").body.block.first_op) == Source("f.mlir", 3)


def test_the_sample_of_version_1_still_loads_and_runs():
    program = Program.load(SAMPLE)
    assert program.to_text(locations=True) == SAMPLE.read_text()
    assert jit.check_readiness(program, toy_workspace()).diagnostics == ()


def test_several_blocks_round_trip():
    program = module("""func.func @f(%x: !e) -> !e {
        "x.jump"()[^late] : () -> ()
      ^early:
        %z = "ringloom.ckks.negate"(%y) : (!e) -> !e
        func.return %z : !e
      ^late:
        %y = "ringloom.ckks.negate"(%x) : (!e) -> !e
        "x.jump"()[^early] : () -> () }""")
    assert Program.parse(program.to_text()).to_text() == program.to_text()
    assert fc.default_optimization_pipeline().run(fc.Compilation(program)).program.to_text() == program.to_text()


def test_any_names_round_trip():
    lines = [f"%{name} = ringloom.ckks.negate(%a) : !e" for name in ("a_1_2", "a_7", "_0", "_1_1", "0")]
    program = main("(%a: !e)", "\n".join([*lines, "func.return"])).clone()
    assert Program.parse(program.to_text()).to_text() == program.to_text()


def test_attributes_of_upstream_operations_round_trip():
    for seed in range(4):
        program = random_program(seed)
        for op in program.walk():
            ir.set_attribute(op, "mark", seed)
        assert all(get_attribute(op, "mark") == seed for op in Program.parse(program.to_text()).walk())


def test_a_branch_that_ends_in_an_unregistered_operation_round_trips():
    text = main("(%c: i1)", 'scf.if %c { "x.y"() : () -> ()  scf.yield }\nfunc.return').to_text()
    assert Program.parse(text).to_text() == text


def test_a_malformed_operation_of_ours_parses():
    assert "ckks.rotate" in names(main("(%x: !m)", "%a, %b = ringloom.ckks.rotate(%x, %x, %x) : !p, !m\nfunc.return"))


def test_the_constructor_verifies():
    with pytest.raises(FormatError, match="same types as the function output"):
        Program(
            ModuleOp(
                [FuncOp.from_region("f", [ENCRYPTED], [], ir.Program.from_function(negation()).function().body.clone())]
            )
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("func.func @f() {\n  %a = ringloom.ckks.negate(%x) : i1\n}", r"<text>:2:29: %x is used before it is defined"),
        ("func.func @f() {\n  func.return\n", r"<text>:3:1: "),
        ('\n"x.y"() {a = 1, a = 2} : () -> ()', r"<text>:2:\d+: Duplicate key 'a'"),
        ("func.func @f(%x: !ringloom.encrypted<3>)", r"<text>:1:38: .*after the facts"),
        ('"x.y"() {a = 999 : i8} : () -> ()', r"<text>:1:\d+: .*999"),
        ("func.func @f() {\n  func.return\n  func.return\n}", r"func.return at <text>:2:3"),
        (
            'func.func @f() {\n %a = "x.y"(%a) : (i1) -> i1\n func.return }',
            r"x.y at <text>:2:2: operand 0 is not defined",
        ),
        ('"x.y"() {a = "' + "z" * 80 + "\n", r"<text>:1:14: a string is not closed"),
        ("", r"<text>:1:1: "),
    ],
)
def test_malformed_text_gives_line_column_and_cause(source, message):
    with pytest.raises(FormatError, match=message):
        Program.parse(source)


def test_text_past_a_limit_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match=r":1:\d+: brackets are nested more than 64"):
        Program.parse('"x.y"() {a = ' + "[" * 1_000_000)
    assert Program.parse('"x.y"() {a = "' + "[" * 1000 + '"} : () -> () // ' + "(" * 1000)
    deepest = '"x.y"() ({' * 31 + "}) : () -> ()" * 31
    assert len(names(Program.parse(deepest).clone())) == 32
    monkeypatch.setattr(text, "MAX_CHARACTERS", 100)
    (tmp_path / "long.mlir").write_text(" " * 101)
    with pytest.raises(FormatError, match="limited to 100 characters"):
        Program.load(tmp_path / "long.mlir")


def test_text_cannot_ask_for_more_memory_than_it_has_characters():
    for attribute in ("dense<1> : tensor<99999999999xi64>", "1 : i99999999999999"):
        started = time.process_time()
        with pytest.raises(FormatError, match="limited"):
            Program.parse(f'"x.y"() {{a = {attribute}}} : () -> ()')
        assert time.process_time() - started < 5


def test_a_file_that_is_not_text_is_named(tmp_path):
    (tmp_path / "f.mlir").write_bytes(b"\xff\xfe\x00")
    with pytest.raises(FormatError, match="not UTF-8"):
        Program.load(tmp_path / "f.mlir")


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_text_raises_only_our_errors(count):
    rng, workspace, parsed = random.Random(0), toy_workspace(), 0
    sources = [SAMPLE.read_text(), *(path.read_text() for path in sorted(SAMPLE.parent.glob("fhelium_*.mlir")))]
    sources += (random_program(seed).to_text(generic=seed == 2) for seed in (2, 9))
    for _ in range(count):
        tokens = re.findall(r"\w+|\W", rng.choice(sources))
        for _ in range(rng.randint(1, 2)):
            place = rng.randrange(len(tokens))
            tokens[place] = rng.choice(["", "0", "-1", "1.5", "true", "[]", rng.choice(tokens), rng.choice(tokens)])
        try:
            program = Program.parse("".join(tokens))
            parsed += 1
            jit.check_readiness(program, workspace)
            optimised = fc.default_optimization_pipeline().run(fc.Compilation(program)).program
            lowered = jit.default_pipeline().then(fc.AssignCkksStatesPass()).run(optimised, workspace).program
            jit.check_readiness(lowered, workspace)
        except RingloomError as error:
            assert "returned an invalid program" not in str(error)
    assert count / 20 < parsed < count


def test_the_picture_has_depth_and_scale_on_its_edges():
    captured = jit.trace(lambda x: (x * x).roll(1, -1), inputs={"x": jit.encrypted()})
    program = jit.default_pipeline().run(captured.program).program
    labels = [node.text for node in ET.fromstring(program.to_svg(config=CONFIG)).iter() if node.tag.endswith("text")]
    assert {"%x", "ckks.rotate 1", "depth 0, scale 2^40", "depth 0, scale 2^80", "depth 1, scale 2^40"} <= set(labels)
    assert "depth 1<" in program._repr_svg_()
    assert Program.empty()._repr_svg_() is None


def test_pictures_of_loops_and_of_awkward_names_are_valid_svg():
    awkward = main("()", '%a = ringloom.material.ref() {symbol = "<&\\00>"} : !m\nfunc.return')
    for program in (awkward, *map(random_program, range(5))):
        assert ET.fromstring(program.to_svg()).tag.endswith("svg")


def test_the_operation_index_in_the_docs_is_current():
    from ringloom.ir.index import operation_index

    page = operation_index(ir.operation_catalog().values())
    assert page == (ROOT / "docs" / "operations.md").read_text(), "python -m ringloom.ir.index > docs/operations.md"
    assert all(
        name.removeprefix("ringloom.") in page for name in ir.operation_catalog() if name.startswith("ringloom.")
    )


def test_each_dialect_module_lists_its_specifications():
    from ringloom.ir import dialects

    catalog = {name: spec for name, spec in ir.operation_catalog().items() if name.startswith(("ringloom.", "torch."))}
    listed = [spec for dialect in vars(dialects).values() for spec in getattr(dialect, "OPERATION_SPECS", ())]
    assert {spec.name: spec for spec in listed} == catalog
    context = ir.create_ir_context()
    assert all(context.get_op(name).spec is spec and spec.equation for name, spec in catalog.items())
