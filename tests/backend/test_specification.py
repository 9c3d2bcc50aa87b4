"""What the IR promises to those who extend it: unknown things stay, requests hold, and interfaces follow passes."""

import queue
from dataclasses import dataclass

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir, jit
from ringloom.backend import Implementation, OperationBackend
from ringloom.ir.attributes import set_attribute
from ringloom.support.errors import FormatError, InputError, StateError
from tests.backend.toy import assert_decrypts_to, encrypted, names, parsed, ring, values


def codes(program, **workspace):
    return {found.code for found in jit.check_readiness(program, workspace).diagnostics if found.severity == "error"}


def whole_pipeline():
    passes = (*fc.default_optimization_pipeline().passes, *jit.default_pipeline().passes)
    return fc.Pipeline((*passes, *fc.default_lower_and_fuse_pipeline(keys=ring().keys).passes))


SEALED = """
func.func @main(%x: FRESH, %y: CT) -> CT {
  %outer = ringloom.semantic.negate(%y) : CT
  %r = "vendor.scope"() ({
    %dead = ringloom.semantic.multiply(%x, %x) : CT
    %same = ringloom.semantic.multiply(%x, %x) : CT
    %a = ringloom.ckks.negate(%x) : CT
    %b = ringloom.ckks.negate(%a) : CT
    %c = ringloom.ckks.to_ntt(%x) : CT
    %zero = arith.constant 0 : index
    %one = arith.constant 1 : index
    %two = arith.addi %one, %one : index
    %loop = scf.for %i = %zero to %two step %one iter_args(%s = %b) -> (CT) {
      %invariant = ringloom.ckks.rotate(%c) {shift = 1} : CT
      scf.yield %outer : CT
    }
    "vendor.end"(%b) : (CT) -> ()
  }) : () -> CT
  func.return %r : CT
}"""


def test_the_region_of_an_unknown_operation_is_left_alone():
    def inside(compilation):
        (scope,) = (op for op in compilation.program.walk() if op.regions and op.name == "builtin.unregistered")
        return [
            (op.name, op.attributes, len(op.operands), op.result_types)
            for op in scope.walk()
            if op.name != "ringloom.cast"
        ]

    before = parsed(SEALED)
    after = whole_pipeline().run(before)
    assert inside(after) == inside(before)
    assert "semantic.negate" not in names(after)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_run_calls_the_subclass_of_the_engine(keyed):
    class Counting(rl.CkksEngine):
        def __init__(self):
            super().__init__(ring().config)
            self.calls = 0

        def rotate(self, x, shift):
            self.calls += 1
            return super().rotate(x, shift)

    engine = Counting()
    compilation = parsed(
        "func.func @main(%x: FRESH) -> CT { %y = ringloom.ckks.rotate(%x) {shift = 1} : CT  func.return %y : CT }"
    )
    if keyed:
        compilation = fc.Pipeline((fc.ResolveKeyOperandsPass(), fc.PrepareOperandsPass(keys=ring().keys))).run(
            compilation
        )
    workspace = {"engine": engine, "evaluation_keys": ring().keys, "materials": compilation.material_bindings}
    assert_decrypts_to(compilation.program.run(encrypted(), workspace=workspace), values().roll(1))
    assert (engine.calls, engine.keys, engine.evaluator.keys) == (1, None, None)


def identities(engine, x):
    y = engine.negate(engine.negate(engine.to_ntt(engine.from_ntt(x))))
    y = engine.add(engine.rotate(engine.rotate(y, 1), 2), engine.rotate(x, 0))
    a, b = (engine.rescale(engine.relinearize(engine.multiply(z, x))) for z in (y, x))
    return engine.add(a, b)


def arithmetic(x, w):
    y = torch.roll(torch.roll(torch.neg(-x), 1, -1), 2, -1) * 1 + 0
    return (y * y * y * y - 2) + (w + w) * x


@pytest.mark.parametrize("frontend", ["eager", "fx"])
def test_no_pass_drops_a_requested_implementation(frontend):
    if frontend == "eager":
        source = fc.capture_eager(identities, ring().engine, encrypted())
    else:
        source = fc.capture(arithmetic, inputs={"x": fc.encrypted(), "w": fc.message()})
    positions = [at for at, name in enumerate(names(source)) if name.startswith(("ckks.", "semantic."))]
    assert len(positions) > 10
    for position in positions:
        program = source.program.clone()
        set_attribute([*program.walk()][position], "ringloom.implementation", "nosuch")
        lowered = whole_pipeline().run(fc.Compilation(program, {}, material_bindings=dict(source.material_bindings)))
        assert "nosuch" in lowered.program.to_text(), names(source)[position]
        with pytest.raises(jit.ProgramNotReadyError, match="unsupported-operation"):
            OperationBackend().link(lowered)


@pytest.mark.parametrize("generic", [False, True])
def test_aliases_and_flags_print_so_that_they_parse(generic):
    program = jit.parse("""
    !a = !v.t
    #n = 3 : i32
    !b = !v.box<!a>
    func.func private @f(!v.pair<!b, #n, "!a", !a.b>, !v<opaque !a>, !ringloom.encrypted<{flag, of = !b, in = {deep}}>)
    """)
    text = program.to_text(generic=generic)
    assert '!v.pair<!v.box<!v.t>, 3 : i32, "!a", !a.b>' in text
    assert "!v<opaque !v.t>" in text
    again = jit.parse(text)
    assert again.to_text(generic=generic) == text
    state = ir.state_of(again.function("f").function_type.inputs.data[2])
    assert ({*state}, {*state["in"]}, str(state["of"])) == ({"flag", "of", "in"}, {"deep"}, "!v.box<!v.t>")


def test_aliases_cannot_grow_without_bound():
    lines = "".join(f"!a{n + 1} = !v.two<!a{n}, !a{n}>\n" for n in range(40))
    with pytest.raises(FormatError, match="aliases within unknown types"):
        jit.parse(f"!a0 = !v.{'t' * 20000}\n{lines}func.func private @f(!a40)")


@dataclass(frozen=True)
class SwapArguments(fc.RewritePass):
    name = "swap-arguments"

    def apply(self, compilation, rewriter):
        block = compilation.program.function().body.block
        first = block.args[0]
        first.replace_all_uses_with(block.insert_arg(first.type, 2))
        block.erase_arg(first)


@pytest.mark.parametrize(
    ("function", "a", "b"), [(lambda a, b: a - b, "a", "b"), (lambda x_1, x_2: x_1 - x_2, "x_1", "x_2")]
)
def test_names_follow_the_arguments_that_a_pass_moves(function, a, b):
    captured = fc.capture(function, inputs={a: fc.message(), b: fc.message()})
    swapped = fc.Pipeline((SwapArguments(), *jit.default_pipeline().passes)).run(captured)
    for run in (
        swapped.program.run,
        jit.parse(str(swapped.program)).run,
        OperationBackend().link(swapped),
        fc.compile(swapped),
    ):
        assert (run(**{a: 10, b: 1}), run(1, 10)) == (9, 9)


def test_an_eager_call_follows_moved_arguments():
    engine, a, b = ring().engine, encrypted(0), encrypted(1)
    swapped = fc.Pipeline((SwapArguments(),)).run(fc.capture_eager(lambda a, b: engine.subtract(a, b), a, b))
    assert_decrypts_to(OperationBackend().link(swapped)(a=a, b=b), values(0) - values(1))


def test_keys_may_be_an_argument():
    made = []

    def rotate(x, keys):
        return rl.CkksEngine(x.config, keys).rotate(x, 1)

    captured = fc.capture_eager(rotate, encrypted(), ring().keys)
    assert captured.material_bindings["key.rotation.1"].switching[1] is ring().keys.switching[1]
    compiled, other = fc.compile(rotate), rl.SecretKey.generate(ring().config)
    for secret, keys in [(ring().secret, ring().keys), (other, other.evaluation_keys(rotations=[1]))] * 2:
        made.append(secret.decrypt(compiled(secret.encrypt(values()), keys)))
    torch.testing.assert_close(made, [values().roll(1)] * 4, rtol=0, atol=1e-6)
    assert compiled.stats.specializations == 2


def test_engines_that_outlive_a_capture_compute_again():
    captured, kept = (
        fc.capture_eager(lambda x, engine: engine.negate(x), encrypted(), ring().engine),
        queue.SimpleQueue(),
    )

    def make(x, put):
        put((rl.CkksEngine(x.config), OperationBackend().link(captured)))
        return x

    fc.capture_eager(make, encrypted(), kept.put)
    engine, executable = kept.get()
    assert_decrypts_to(executable(engine.negate(encrypted())), values())


DESCRIBED = """func.func @main(%x: FRESH) -> CT {
  %w = ringloom.material.ref() {symbol = "w"} : TYPE
  %y = ringloom.OPERATION(%x, %w) : CT
  func.return %y : CT
}"""


def test_the_description_of_a_material_guides_its_preparation():
    def prepared(kind, operation, data):
        text = DESCRIBED.replace("TYPE", kind).replace("OPERATION", operation)
        return fc.default_lower_and_fuse_pipeline(resources={"w": data}).run(parsed(text))

    plain = "!ringloom.plaintext<{depth = 1}>", "ckks.add_plaintext"
    lowered = prepared(*plain, values(1))
    assert lowered.material_bindings["w"].depth == 1
    assert_decrypts_to(OperationBackend().link(lowered)(encrypted()), values() + values(1))
    with pytest.raises(StateError, match="'w' has depth 0, but the program declares 1"):
        prepared(*plain, ring().engine.encode(values(1)))
    with pytest.raises(InputError, match=r"'w' has the shape \(3,\), but the program declares \(32,\)"):
        prepared("!ringloom.message<{shape = [32]}>", "semantic.add", torch.ones(3))


def test_primes_residue_form_and_device_are_facts():
    toy, x = ring(), encrypted()
    captured = fc.capture_eager(lambda x: toy.engine.rescale(toy.engine.multiply_plaintext(x, 0.5)), x)
    described = fc.Pipeline((fc.AssignCkksStatesPass(storage=True),)).run(captured)
    state = ir.state_of(jit.parse(str(described.program)).function().get_return_op().operands[0])
    assert (state["primes"], state["residues"], state["device"]) == (toy.config.primes[:-1], "standard", "cpu")
    assert_decrypts_to(fc.compile(described)(x), values() / 2)


@pytest.mark.parametrize("fact", ["primes = [97]", 'residues = "montgomery"', 'device = "cuda"'])
def test_an_argument_is_held_to_its_storage_facts(fact):
    kind = f"!ringloom.encrypted<{{depth = 0, {fact}}}>"
    compilation = parsed(f"func.func @main(%x: {kind}) -> {kind} {{ func.return %x : {kind} }}")
    compilation.workspace["engine"] = ring().engine
    with pytest.raises(StateError, match=fact.split()[0]):
        compilation.program.run(encrypted(), workspace=compilation.workspace)
    with pytest.raises(StateError, match=fact.split()[0]):
        fc.Pipeline((fc.AssignCkksStatesPass(),)).run(compilation)


@pytest.mark.parametrize("prefix", ["fhelium", "ringloom"])
def test_a_handler_is_found_under_either_prefix(prefix):
    compilation = parsed('func.func @main() -> i64 { %y = "fhelium.my.op"() : () -> i64  func.return %y : i64 }')
    assert compilation.program.run(workspace={"handlers": {f"{prefix}.my.op": lambda *_: 7}}) == 7
    backend = OperationBackend()
    backend.register(Implementation(f"{prefix}.my.op", lambda op, context: lambda: 8))
    assert backend.link(compilation)() == 8


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("{fhelium.scheduling_obligations = []}", set()),
        *(
            (f"{{fhelium.scheduling_obligations{value}}}", {"unresolved-obligation"})
            for value in (" = 0", ' = ""', " = {}", "")
        ),
        ("({})", {"malformed-operation"}),
    ],
)
def test_readiness_reads_the_whole_operation(extra, expected):
    compilation = parsed(
        f"func.func @main(%x: FRESH) -> CT {{ %y = ringloom.ckks.negate(%x) {extra} : CT  func.return %y : CT }}"
    )
    for program in (compilation.program, whole_pipeline().run(compilation).program):
        assert codes(program, engine=ring().engine) == expected
