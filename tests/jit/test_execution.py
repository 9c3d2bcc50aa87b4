import json
import pickle
import sys

import pytest
import torch

import ringloom as rl
from ringloom import jit
from ringloom.ir import Builder
from tests.ir.programs import CONFIG, main, module, secret_and_keys, toy_workspace

X = torch.linspace(-1, 1, 16, dtype=torch.float64)
NEGATE = "%y = ringloom.ckks.negate(%x) : !e\nfunc.return %y : !e"
RETURN = "func.return %x : !m"


def errors(program, workspace=None, **options):
    report = jit.check_readiness(program, workspace, **options)
    codes = [found.code for found in report.diagnostics if found.severity == "error"]
    assert report.runnable == (not codes)
    return codes


def quoted(value):
    return '"' + json.dumps(value).replace('"', "\\22") + '"'


def call(target, kind="function", operand="!m", result="!m", kwargs=()):
    arguments = {
        "args": {"kind": "tuple", "items": [{"kind": "ssa", "operand": 0}]},
        "kwargs": {"kind": "mapping", "entries": list(kwargs)},
    }
    attributes = f'ringloom.call.kind = "{kind}", ringloom.call.target = "{target}"'
    body = f"%y = torch.call(%x) {{{attributes}, ringloom.call.arguments = {quoted(arguments)}}} : {result}"
    return main(f"(%x: {operand}) -> {result}", f"{body}\nfunc.return %y : {result}")


def forbidden(*arguments, **keywords):
    raise AssertionError("this must not be called")


def test_a_missing_version_warns_and_an_unsupported_one_stops():
    program = main("(%x: !m) -> !m", RETURN, attributes="")
    assert [(d.severity, d.code) for d in jit.check_readiness(program).diagnostics] == [
        ("warning", "missing-version")
    ] * 2
    assert program.run(4) == 4
    for attributes in (
        'ringloom.schema_version = "2"',
        'ringloom.dialect_version = "0.2"',
        "ringloom.schema_version = 1",
    ):
        assert errors(main("(%x: !m) -> !m", RETURN, attributes)) == ["unsupported-version"]


def test_only_the_selected_entry_is_checked_and_run():
    program = module("""func.func @main() { "x.y"() : () -> ()  func.return }
        func.func @other(%x: !m) -> !m { func.return %x : !m }
        func.func private @declared()
        func.func @branching() { "x.jump"()[^next] : () -> ()  ^next: func.return }
        func.func @endless() { "x.halt"() : () -> () }""")
    assert errors(program) == ["unsupported-operation"]
    assert program.run(5, entry="other") == 5
    assert errors(program, entry="absent") == errors(program, entry="declared") == ["missing-entry"]
    assert "malformed-entry" in errors(program, entry="branching")
    assert "malformed-entry" in errors(program, entry="endless")


def test_every_problem_is_reported_at_once_and_nothing_is_called():
    program = main(
        "(%x: !e)",
        """%w = ringloom.material.ref() {symbol = "w"} : !m
        %v = ringloom.material.ref() {symbol = "v"} : !m
        %s = ringloom.resource.ref() {symbol = "s"} : !ringloom.resource<{}>
        "x.handled"() : () -> ()
        "x.unhandled"() : () -> ()
        "x.broken"() : () -> ()
        %sum = ringloom.semantic.add(%x, %x) : !e
        %a = ringloom.ckks.rotate(%x) {shift = 1} : !e
        %b = ringloom.ckks.multiply(%x, %x) {ringloom.scheduling_obligations = ["rescale"]} : !e
        %c = ringloom.ckks.relinearize(%b) : !e
        func.return""",
    )
    workspace = {
        "materials": {"v": 1},
        "material_resolver": forbidden,
        "handlers": {"x.handled": forbidden, "x.broken": 3},
    }
    before = program.to_text(), dict(workspace)
    assert sorted(errors(program, workspace)) == [
        "invalid-handler",
        "missing-engine",
        "missing-material",
        "missing-relinearization-key",
        "missing-resource",
        "missing-rotation-key",
        "unresolved-obligation",
        "unsupported-operation",
        "unsupported-operation",
    ]
    assert (program.to_text(), workspace) == before
    with pytest.raises(jit.ProgramNotReadyError, match=r"x\.unhandled at <text>:11") as caught:
        program.run("far", "too", "many", workspace=workspace)
    assert pickle.loads(pickle.dumps(caught.value)).report == jit.check_readiness(program, workspace)


PREPARE = (
    "%y = ringloom.ckks.prepare.multiply.message(%m, %x) "
    '{{operation = "{}", source_role = "{}", scale_mode = "{}"}} : !p'
)
MALFORMED = [
    "%y = ringloom.material.ref() : !m",
    '%y = ringloom.material.ref() {symbol = ""} : !m',
    '%y = ringloom.resource.ref(%m) {symbol = "s"} : !m',
    '%y, %z = ringloom.resource.ref() {symbol = "s"} : !m, !m',
    "%y = ringloom.constant() {ringloom.literal = 1} : !m",
    '%y = ringloom.constant() {ringloom.literal = "NaN"} : !m',
    '%y = ringloom.constant() {ringloom.literal = "1e999"} : !m',
    '%y = ringloom.constant() {ringloom.literal = "[1]"} : !m',
    '%y = ringloom.constant() {ringloom.literal = "1"} : !e',
    f"%y = ringloom.constant() {{ringloom.literal = {quoted({'kind': 'dtype', 'value': 'torch.load'})}}} : !m",
    "%y = ringloom.cast(%x) : !m",
    "%y = ringloom.cast(%x) : i1",
    "%y = ringloom.ckks.negate(%x, %x) : !e",
    "%y = ringloom.ckks.to_ntt(%m) : !e",
    "%y = ringloom.ckks.rotate(%x) : !e",
    "%y = ringloom.ckks.rotate(%x) {shift = true} : !e",
    "%y = ringloom.ckks.rotate(%x) {shift = 1, dimension = 0} : !e",
    "%y = ringloom.ckks.rotate_many(%x) {shifts = [1, 2]} : !e",
    "%y = ringloom.ckks.add(%x, %p) : !e",
    "%y = ringloom.ckks.multiply(%x) : !e",
    "%y = ringloom.ckks.add_plaintext(%p, %x) : !e",
    "%y = ringloom.ckks.multiply_plaintext(%x, %m) : !e",
    "%y = ringloom.ckks.rescale(%x) : !e",
    '%y = ringloom.ckks.rescale(%x) {condition = "sometimes"} : !e',
    '%y = ringloom.ckks.rescale(%x, %p) {condition = "always"} : !e',
    '%y = ringloom.ckks.rescale(%x) {condition = "plaintext_scale_not_one"} : !e',
    PREPARE.format("add", "message", "default_scale"),
    PREPARE.format("multiply", "static", "default_scale"),
    PREPARE.format("multiply", "message", "ciphertext_scale"),
    '%y = torch.call(%m) {ringloom.call.kind = "function", ringloom.call.target = "torch.abs"} : !m',
    '%y = torch.call(%m) {ringloom.call.kind = "method", ringloom.call.target = "abs", '
    'ringloom.call.arguments = "{"} : !m',
]


@pytest.mark.parametrize("line", MALFORMED)
def test_a_malformed_operation_parses_and_fails_readiness(line):
    program = main("(%x: !e, %m: !m, %p: !p)", f"{line}\nfunc.return")
    assert set(errors(program, toy_workspace())) == {"malformed-operation"}


def test_a_malformed_call_is_refused():
    assert errors(call("torch.abs", kind="script")) == ["malformed-operation"]
    assert errors(call("torch.abs", kwargs=[["out", {"kind": "ssa", "operand": 1}]])) == ["malformed-operation"]


def test_keys_must_suit_the_engine():
    program = main("(%x: !e) -> !e", "%y = ringloom.ckks.rotate(%x) {shift = -2} : !e\nfunc.return %y : !e")
    secret, other = secret_and_keys()[0], rl.SecretKey.generate(rl.CkksConfig(log_n=5, max_depth=2, security=None))
    assert errors(program, toy_workspace(evaluation_keys=other.evaluation_keys())) == ["incompatible-evaluation-keys"]
    assert errors(program, toy_workspace(evaluation_keys=secret.evaluation_keys([2]))) == ["missing-rotation-key"]
    assert errors(program, toy_workspace(engine="cpu")) == ["missing-engine"]
    assert errors(program, {**toy_workspace(), rl.CkksConfig: other.config})[0] == "incompatible-engine"
    assert errors(program, {"engine": rl.CkksEngine(CONFIG, keys=secret.evaluation_keys([14]))}) == []


def test_a_public_key_matters_only_once_an_argument_needs_encrypting():
    program, (secret, _) = main("(%x: !e) -> !e", NEGATE), secret_and_keys()
    stranger = rl.SecretKey.generate(CONFIG).public_key()
    for key, code in ((None, "missing-public-key"), (stranger, "incompatible-public-key")):
        workspace = toy_workspace(public_key=key)
        assert errors(program, workspace) == []
        torch.testing.assert_close(secret.decrypt(program.run(secret.encrypt(X), workspace=workspace)), -X)
        with pytest.raises(jit.ProgramNotReadyError) as caught:
            program.run(X, workspace=workspace)
        assert [found.code for found in caught.value.report.diagnostics] == [code]


def test_arguments_are_held_to_their_declarations():
    inputs = {"x": jit.encrypted(level=2, scale=2.0**41, slots=4), "w": jit.message(), "p": jit.plaintext()}
    program, secret = jit.trace(lambda x, w, p: x, inputs=inputs).program, secret_and_keys()[0]
    good = {"x": X[:4], "w": 1, "p": rl.CkksEngine(CONFIG).encode(1)}
    result = program.run(**good, workspace=toy_workspace())
    assert (result.depth, result.scale) == (2, 2.0**41)
    other = rl.SecretKey.generate(rl.CkksConfig(log_n=5, max_depth=3, security=None))
    for change, error, message in (
        ({"x": X}, rl.InputError, r"shape \(4,\), not \(16,\)"),
        ({"x": X.reshape(4, 4)}, rl.InputError, r"not \(4, 4\)"),
        ({"x": "text"}, rl.InputError, "role encrypted"),
        ({"x": good["p"]}, rl.InputError, "must be a Ciphertext"),
        ({"x": secret.encrypt(X)}, rl.StateError, "x has depth 0, but the program declares 2"),
        ({"x": secret.encrypt(X, depth=2)}, rl.StateError, "x has scale"),
        ({"x": secret.encrypt(X.reshape(4, 4), depth=2, scale=2.0**41)}, rl.InputError, "batch"),
        ({"x": other.encrypt(X)}, rl.KeyMismatchError, "was made for"),
        ({"w": result}, rl.InputError, "role message"),
        ({"p": X}, rl.InputError, "role plaintext"),
        ({"extra": 1}, rl.InputError, r"takes \(x, w, p\)"),
    ):
        with pytest.raises(error, match=message):
            program.run(**{**good, **change}, workspace=toy_workspace())


def test_without_a_descriptor_results_are_none_one_or_a_tuple():
    assert main("()", "func.return").run() is None
    assert main("(%x: !m) -> !m", RETURN).run((1, 2)) == (1, 2)
    assert main("(%a: !m, %b: !m) -> (!m, !m)", "func.return %b, %a : !m, !m").run(1, b=2) == (2, 1)


def test_a_changed_interface_outranks_the_record_of_the_capture():
    program = jit.trace(lambda a: {"result": a}, inputs={"a": jit.message()}).program
    function = program.function()
    added = function.body.block.insert_arg(function.args[0].type, 1)
    added.name_hint = "b"
    function.get_return_op().operands = function.args
    function.update_function_type()
    assert program.run(1, b=2) == (1, 2)


def test_a_damaged_record_is_an_error():
    assert errors(main("(%x: !m) -> !m", RETURN, 'ringloom.output_structure = "[]"')) == ["malformed-metadata"]
    assert errors(main('(%x: !ringloom.encrypted<{input_spec = "{}"}>)', "func.return")) == ["malformed-metadata"]


def test_audited_targets_run_on_public_values_alone():
    for target, kind in (("torch.abs", "function"), ("abs", "method"), ("aten.abs.default", "function")):
        assert torch.equal(call(target, kind).run(X), X.abs())
    for roles in ({"operand": "!e"}, {"result": "!e"}, {"operand": "!p"}, {"result": "!p"}):
        assert errors(call("torch.abs", **roles)) == ["missing-torch-handler"]
    assert call("torch.abs", operand="!vendor.t").run(3, workspace={"torch_handlers": {"torch.abs": str}}) == "3"


@pytest.mark.parametrize(
    "target",
    [
        "this.s",
        "os.getcwd",
        "builtins.print",
        "torch.load",
        "torch.abs_",
        "aten.abs.out",
        "aten.abs.__class__",
        "torch.rand_like",
    ],
)
def test_text_alone_imports_and_calls_nothing(target):
    program = call(target)
    assert errors(program) == errors(program, {"torch_handlers": {target: "not callable"}}) == ["missing-torch-handler"]
    assert "this" not in sys.modules
    assert program.run(2, workspace={"torch_handlers": {target: lambda x: x + 1}}) == 3


def test_an_audited_target_may_not_write():
    ssa, true = {"kind": "ssa", "operand": 0}, {"kind": "literal", "value": True}
    assert errors(call("torch.abs", kwargs=[["out", ssa]])) == ["missing-torch-handler"]
    assert errors(call("torch.nn.functional.relu", kwargs=[["inplace", true]])) == ["missing-torch-handler"]
    by_position = jit.trace(lambda w: w, inputs={"w": jit.message()}).program
    Builder.before(by_position.function().get_return_op()).call(
        "torch.nn.functional.relu", (*by_position.function().args, 1)
    )
    assert errors(by_position) == ["missing-torch-handler"]
    assert errors(call("torch.abs", kind="module")) == ["missing-torch-handler"]


@pytest.mark.parametrize("prefix", ["aten.{}.default", "torch.nn.functional.{}"])
def test_an_audited_target_may_not_draw_random_numbers(prefix):
    for dropout, expected in ((0.0, []), (0.5, ["missing-torch-handler"])):
        program = main("(%x: !m) -> !m", RETURN)
        arguments = (*program.function().args * 3, None, dropout)
        Builder.before(program.function().get_return_op()).call(
            prefix.format("scaled_dot_product_attention"), arguments
        )
        assert errors(program) == expected


def test_handlers_cannot_override_what_is_built_in():
    workspace = toy_workspace(handlers={"ringloom.ckks.negate": forbidden}, torch_handlers={"torch.abs": forbidden})
    result = main("(%x: !e) -> !e", NEGATE).run(X, workspace=workspace)
    torch.testing.assert_close(secret_and_keys()[0].decrypt(result), -X)
    assert torch.equal(call("torch.abs").run(X, workspace=workspace), X.abs())


def test_a_handler_gets_the_operation_its_operands_and_the_workspace():
    program = main(
        "(%x: !m) -> (!m, !m)",
        """"x.note"(%x) {tag = 7} : (!m) -> ()
        %a, %b = "x.split"(%x) : (!m) -> (!m, !m)
        %c = "x.pair"(%a, %b) : (!m, !m) -> !m
        func.return %c, %b : !m, !m""",
    )
    good = {
        "x.note": lambda op, operands, workspace: workspace.update(seen=(op.attributes["tag"].value.data, operands)),
        "x.split": lambda op, operands, workspace: divmod(operands[0], 10),
        "x.pair": lambda op, operands, workspace: operands,
    }
    workspace = {"handlers": good}
    assert program.run(42, workspace=workspace) == ((4, 2), 2)
    assert workspace["seen"] == (7, (42,))
    for name, returned in (("x.note", 0), ("x.split", [4, 2]), ("x.split", (1, 2, 3))):
        with pytest.raises(rl.RingloomError, match=f"{name} .*its handler must return"):
            program.run(42, workspace={"handlers": {**good, name: lambda *_, returned=returned: returned}})


def test_resolvers_run_only_in_a_run():
    program = main(
        "() -> (!m, !m)",
        """%a = ringloom.material.ref() {symbol = "w", kind = "tensor"} : !m
        %b = ringloom.resource.ref() {symbol = "s"} : !m
        func.return %a, %b : !m, !m""",
    )
    workspace = {"materials": {"w": 1}, "resources": {"s": 2}}
    assert program.run(workspace=workspace) == (1, 2)
    workspace.update(material_resolver=forbidden, resource_resolver=forbidden)
    assert errors(program, workspace) == []
    assert errors(program, {**workspace, "materials": {}}) == ["missing-material"]
    assert errors(program, {**workspace, "resource_resolver": 1}) == ["invalid-resolver"]
    workspace.update(material_resolver=lambda *given: given, resource_resolver=lambda *given: given[:3])
    assert program.run(workspace=workspace) == (("w", "tensor", 1, workspace), ("s", None, 2))


def test_loops_branches_and_recursive_calls_run():
    program = module("""
        func.func private @double(%x: !e, %n: index) -> !e {
          %zero = arith.constant 0 : index
          %one = arith.constant 1 : index
          %more = arith.cmpi sgt, %n, %zero : index
          %y = scf.if %more -> (!e) {
            %twice = ringloom.ckks.add(%x, %x) : !e
            %less = arith.subi %n, %one : index
            %rest = func.call @double(%twice, %less) : (!e, index) -> !e
            scf.yield %rest : !e
          } else { scf.yield %x : !e }
          func.return %y : !e }
        func.func @main(%x: !e, %count: !m) -> !e {
          %zero = arith.constant 0 : index
          %one = arith.constant 1 : index
          %n = ringloom.cast(%count) : index
          %y = scf.for %i = %zero to %n step %one iter_args(%v = %x) -> (!e) {
            %next = func.call @double(%v, %i) : (!e, index) -> !e
            scf.yield %next : !e }
          %k, %z = scf.while (%j = %n, %u = %y) : (index, !e) -> (index, !e) {
            %more = arith.cmpi sgt, %j, %zero : index
            scf.condition(%more) %j, %u : index, !e
          } do {
          ^body(%j: index, %u: !e):
            %less = arith.subi %j, %one : index
            %turned = ringloom.ckks.rotate(%u) {shift = 1} : !e
            scf.yield %less, %turned : index, !e }
          func.return %z : !e }""")
    for count, factor in ((0, 1), (3, 8)):
        result = program.run(X, torch.tensor(count), workspace=toy_workspace())
        torch.testing.assert_close(secret_and_keys()[0].decrypt(result), factor * X.roll(count), atol=1e-6, rtol=0)


def test_a_validation_pass_reports_inside_a_pipeline_and_a_run_checks_again():
    program = jit.trace(lambda x: x * x, inputs={"x": jit.encrypted()}).program
    validated = jit.default_pipeline().then(jit.ValidateExecutableGraphPass())
    result = validated.run(program)
    assert result.reports[-1].stats.matched == 4
    with pytest.raises(jit.ProgramNotReadyError, match="missing-engine"):
        result.program.run(X, workspace=result.workspace)
    with pytest.raises(jit.JitPassError, match=r"validate-executable-graph.*\n.*owes \('rescale',\)"):
        validated.replace("insert-rescale").run(program)


def test_states_are_validated_by_the_callers_function_or_by_the_equations():
    program = jit.default_pipeline().run(jit.trace(lambda x: x**128, inputs={"x": jit.encrypted()}).program).program
    seen, workspace = [], toy_workspace()
    result = jit.PassPipeline([jit.ValidateCipherStatesPass(lambda *given: seen.append(given))]).run(program, workspace)
    assert seen == [(result.program, workspace)]
    with pytest.raises(rl.StateError, match=r"test_execution.py:\d+: .*modulus has only"):
        jit.PassPipeline([jit.ValidateCipherStatesPass()]).run(program, workspace)
