import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import jit
from ringloom.backend import Implementation, OperationBackend, ProgramDispatchTable, ProgramExecutable
from ringloom.ckks.evaluators.kernels import KernelEvaluator
from ringloom.ir import set_attribute
from ringloom.kernels.cpu.memory import pool
from tests.backend.toy import (
    assert_decrypts_to,
    assert_same_bits,
    encrypted,
    linked,
    lowered,
    names,
    parsed,
    ring,
    values,
)


def stencil(x, w, shift):
    return torch.roll(x * w, shift, -1) + x


def captured(function=stencil, **inputs):
    compilation = fc.capture(function, inputs=inputs or {"x": fc.encrypted(), "w": fc.message(), "shift": fc.static(3)})
    compilation.workspace[rl.CkksConfig] = ring().config
    return compilation


def link(compilation, backend=None, **options):
    backend = backend or OperationBackend()
    return backend.link(fc.default_lower_and_fuse_pipeline(backend, **options).run(compilation))


def test_tensor_arithmetic_links_and_takes_keywords():
    executable = link(captured(), keys=ring().keys)
    assert_decrypts_to(executable(encrypted(), values(1)), stencil(values(), values(1), 3))
    assert_decrypts_to(executable(w=values(2), x=encrypted()), stencil(values(), values(2), 3))


def test_resolution_and_linking_write_their_products():
    backend = OperationBackend()
    compilation = fc.default_lower_and_fuse_pipeline(backend, keys=ring().keys).run(captured())
    text, executable = compilation.program.to_text(), backend.link(compilation)
    table = compilation.workspace[ProgramDispatchTable]
    assert compilation.workspace[ProgramExecutable] is executable
    assert "ringloom.fusion.region" in {found.operation for found in table.values()}
    assert compilation.program.to_text() == text


def test_a_linking_pipeline_replaces_the_standard_one():
    backend, seen = OperationBackend(), []

    class Look:
        name = "look"

        def run(self, compilation):
            seen.append(len(compilation.workspace[ProgramDispatchTable]))
            return fc.PassResult.unchanged(compilation.program)

    compilation = fc.default_lower_and_fuse_pipeline(keys=ring().keys).run(captured())
    standard = backend.linking_pipeline()
    assert standard.names == ("resolve-implementations", "check-materials", "build-executable")
    backend.link(compilation, standard.before("build-executable", Look()))
    assert seen[0] > 0
    # What an earlier link left in the workspace is stale.
    with pytest.raises(fc.PassError, match="no ProgramExecutable"):
        backend.link(compilation, fc.Pipeline(()))
    with pytest.raises(fc.PassError, match="resolve-implementations"):
        backend.link(compilation, standard.replace("resolve-implementations"))


def test_missing_materials_are_listed_by_symbol_and_can_be_supplied():
    text = """func.func @main(%x: FRESH) -> CT {
      %a = ringloom.material.ref() {symbol = "gain"} : !ringloom.message<{}>
      %b = ringloom.material.ref() {symbol = "bias"} : !ringloom.message<{}>
      %y = ringloom.semantic.multiply(%x, %a) : CT
      %z = ringloom.semantic.add(%y, %b) : CT
      func.return %z : CT
    }"""
    with pytest.raises(jit.ProgramNotReadyError, match=r"(?s)'bias'.*'gain'"):
        link(parsed(text))
    executable = link(parsed(text, gain=values(1)), resources={"gain": values(3), "bias": values(2)})
    assert_decrypts_to(executable(encrypted()), values() * values(1) + values(2))


def test_missing_keys_stay_references_until_they_are_supplied():
    compilation = captured(
        lambda x: torch.roll(x, 7, -1) + torch.roll(x, 9, -1) + torch.roll(x, 1, -1), x=fc.encrypted()
    )
    compilation = fc.default_lower_and_fuse_pipeline(keys=ring().keys).run(compilation)
    with pytest.raises(rl.MissingKeyError, match=r"to key\.rotation\.7, key\.rotation\.9\. "):
        OperationBackend().link(compilation)
    more = fc.Pipeline((fc.PrepareOperandsPass(keys=ring().secret.evaluation_keys(rotations=[7, 9])),))
    x = values()
    assert_decrypts_to(OperationBackend().link(more.run(compilation))(encrypted()), x.roll(7) + x.roll(9) + x.roll(1))


def test_one_capture_serves_two_clients_and_their_mix_up_is_named():
    other, source = rl.SecretKey.generate(ring().config), captured()
    first, second = link(source, keys=ring().keys), link(source, keys=other.evaluation_keys(rotations=[3]))
    expected = stencil(values(), values(1), 3)
    assert_decrypts_to(first(encrypted(), values(1)), expected)
    torch.testing.assert_close(other.decrypt(second(other.encrypt(values()), values(1))), expected, rtol=0, atol=1e-6)
    with pytest.raises(rl.KeyMismatchError):
        second(encrypted(), values(1))


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        (lambda: encrypted(depth=1), rl.StateError),
        (lambda: encrypted(scale=2.0**30), rl.StateError),
        (lambda: ring().engine.multiply(encrypted(), encrypted()), rl.StateError),
        (lambda: encrypted(toy=ring(7)), rl.KeyMismatchError),
        (lambda: ring().engine.encode(values()), rl.InputError),
        (values, rl.InputError),
    ],
)
def test_an_argument_of_another_state_is_refused(argument, error):
    with pytest.raises(error):
        link(captured(), keys=ring().keys)(argument(), values(1))


def test_an_argument_in_the_other_domain_is_converted():
    executable, x = link(captured(), keys=ring().keys), encrypted()
    assert_same_bits(executable(ring().engine.from_ntt(x), values(1)), executable(x, values(1)))


def test_a_registered_implementation_runs_whole_beside_fused_arithmetic():
    engine, backend, shifts = ring().engine, OperationBackend(), []

    def prepare(op, context):
        return lambda x, key: shifts.append(op.get("shift")) or context.engine.rotate(x, op.get("shift"))

    backend.register(Implementation("ringloom.ckks.rotate", prepare, name="mine"))

    def function(x):
        return engine.negate(engine.add(engine.rotate(x, 1), engine.rotate(x, 2)))

    executable, x = linked(function, encrypted(), backend=backend), encrypted()
    assert_same_bits(executable(x), function(x))
    assert shifts == [1, 2]
    assert "rns.add" in names(executable)
    assert "ckks.rotate" not in names(linked(function, x))


def test_a_requested_implementation_stays_fixed_and_its_failure_reaches_the_caller():
    def prepare(op, context):
        return lambda x: 1 / 0

    engine, backend = ring().engine, OperationBackend()
    backend.register(Implementation("ringloom.ckks.negate", prepare, name="broken"))
    backend.register(Implementation("ringloom.ckks.negate", lambda op, context: context.engine.negate, name="sound"))
    source = fc.capture_eager(lambda x: engine.negate(engine.add(x, x)), encrypted())
    assert_decrypts_to(link(source, backend)(encrypted()), -2 * values())
    set_attribute(
        next(op for op in source.program.walk() if op.name.endswith("negate")), "ringloom.implementation", "broken"
    )
    with pytest.raises(ZeroDivisionError) as caught:
        link(source, backend)(encrypted())
    assert "test_linking.py" in caught.value.__notes__[0]
    with pytest.raises(jit.ProgramNotReadyError, match="named 'broken'"):
        link(source)


@pytest.fixture
def encodings(monkeypatch):
    calls, encode_at = [], KernelEvaluator.encode_at
    monkeypatch.setattr(KernelEvaluator, "encode_at", lambda *given: calls.append(1) or encode_at(*given))
    return calls


def test_weights_are_encoded_once_for_all_executables_until_they_change(encodings):
    weights, engine = values(1), ring().engine
    compilation = lowered(
        lambda x: engine.add_plaintext(engine.multiply_plaintext(x, weights * 2), weights), encrypted()
    )
    for _ in range(2):
        executable = OperationBackend().link(compilation)
        for _ in range(2):
            assert_decrypts_to(executable(encrypted()), values() * values(1) * 2 + values(1))
    assert len(encodings) == 2
    weights.mul_(3)
    assert_decrypts_to(executable(encrypted()), values() * values(1) * 6 + 3 * values(1))


def test_weights_past_the_budget_are_encoded_on_use(encodings):
    weights, engine, x = [values(1), values(2)], ring().engine, encrypted()
    backend = OperationBackend(cache_bytes=x.data.nbytes // 2)
    executable = linked(lambda x: [engine.multiply_plaintext(x, w) for w in weights], x, backend=backend)
    executable(x)
    del encodings[:]
    assert_decrypts_to(executable(x)[1], values() * values(2))
    assert len(encodings) == 1


def test_a_returned_weight_is_the_callers_own():
    weights, engine = values(1), ring().engine
    executable = linked(lambda x: (engine.multiply_plaintext(x, w := weights * 2), w), encrypted())
    executable(encrypted())[1].zero_()
    product, doubled = executable(encrypted())
    assert torch.equal(doubled, 2 * weights)
    assert_decrypts_to(product, 2 * weights * values())


def test_a_warm_call_takes_no_new_memory_and_a_chain_reuses_its_buffers(monkeypatch):
    for limit in ("_LEAST_MAPPING", "_MOST_MAPPING"):
        monkeypatch.setattr(f"ringloom.kernels.cpu.memory.{limit}", 0)
    toy = ring(12, 3, 2)
    engine, x = toy.engine, encrypted(toy=toy)

    def chain(x):
        for _ in range(30):
            x = engine.negate(engine.rotate(x, 1))
        return x

    for without in ([], ["form-fusion-regions", "lower-ckks-to-rns", "select-execution"]):
        executable = linked(chain, x, without=without)
        executable(x)
        pool.release()
        before = pool.bytes_mapped
        executable(x)
        cold = pool.bytes_mapped
        executable(x)
        assert 0 < cold - before < 10 * x.data.nbytes
        assert pool.bytes_mapped == cold


def test_a_result_that_would_show_its_values_is_hidden():
    engine = ring().engine
    result = linked(lambda x: engine.add_plaintext(engine.subtract(x, x), 0.5), encrypted())(encrypted())
    assert result.data[1].count_nonzero() > result.data[1].numel() // 2
    assert_decrypts_to(result, torch.full_like(values(), 0.5))


def test_threads_share_an_executable():
    executable, start = link(captured(), keys=ring().keys), threading.Barrier(4)
    inputs = [encrypted(seed) for seed in range(4)]

    def work(seed):
        start.wait()
        return [executable(inputs[seed], values(seed + 9)) for _ in range(20)]

    with ThreadPoolExecutor(4) as workers:
        for seed, results in enumerate(workers.map(work, range(4))):
            for result in results:
                assert_decrypts_to(result, stencil(values(seed), values(seed + 9), 3))


def test_the_servers_of_a_circuit_run_fused_code_and_share_encoded_weights(encodings):
    gain, bias, x = torch.rand(8), torch.rand(8), torch.rand(8)
    circuit = rl.build(lambda x: x * x * gain + bias, x, ranges=(0, 1), security=None)
    counts = []
    for client in (circuit.new_client(), circuit.new_client()):
        server, hidden = circuit.server(client.evaluation_keys), client.encrypt(x)
        del encodings[:]
        result = server(hidden)
        counts.append(len(encodings))
        torch.testing.assert_close(client.decrypt(result), x * x * gain + bias, rtol=0, atol=2e-3)
    assert counts[0] > 0 == counts[1]
    assert "ringloom.fusion.region" in fc.profile(server, hidden).by_operation


@pytest.mark.parametrize(
    "call",
    [
        lambda: OperationBackend(cache_bytes=-1),
        lambda: OperationBackend("abacus"),
        lambda: OperationBackend().link(captured().program),
        lambda: fc.default_lower_and_fuse_pipeline(ring().keys),
        lambda: fc.default_lower_and_fuse_pipeline(keys=ring().secret),
        lambda: fc.default_lower_and_fuse_pipeline(keys=ring(7).keys).run(captured()),
    ],
)
def test_wrong_options_are_named(call):
    with pytest.raises(rl.RingloomError):
        call()


def test_a_transform_refuses_a_ciphertext_of_another_secret():
    engine, stranger = ring().engine, rl.SecretKey.generate(ring().config)
    executable = linked(lambda x: engine.linear_transform(x, {1: 0.5}), encrypted())
    with pytest.raises(rl.KeyMismatchError, match="this engine's keys"):
        executable(stranger.encrypt(values()))
