"""The operations of the `distributed` dialect, in programs that real ranks run."""

import os
import signal
import time

import pytest
import torch

import ringloom as rl
from benchmarks.loopback import outcomes, results
from ringloom import compile as fc
from ringloom.ir import Program
from ringloom.support.errors import DeviceError

CONFIG = rl.CkksConfig(log_n=6, max_depth=2, scale_bits=40, security=None)


@pytest.fixture
def secret():
    return rl.SecretKey.generate(CONFIG)


def program(*lines, returns="%y"):
    body = "\n".join(
        line.replace("@", "ringloom.distributed.").replace("!E", "!ringloom.encrypted<{}>") for line in lines
    )
    return Program.parse(f"""
        func.func @main(%x: !ringloom.encrypted<{{}}>) -> !ringloom.encrypted<{{}}> {{
          %g = ringloom.resource.ref() {{symbol = "ranks"}} : !ringloom.resource<{{}}>
          {body}
          func.return {returns} : !ringloom.encrypted<{{}}>
        }}""")


def run(text, x, group):
    return text.run(x, workspace={rl.CkksConfig: CONFIG, "resources": {"ranks": group}})


def same(a, b):
    return torch.equal(a.data, b.data) and (a.state, a.key_id) == (b.state, b.key_id)


def test_values_reach_their_ranks(secret):
    xs = [secret.encrypt(torch.rand(rank + 1, 5), depth=rank) for rank in range(3)]

    def work(rank, group):
        if rank == 0:
            passed = program("%y = @receive(%g) {rank = 2} : !E")
        else:
            passed = program(*["@send(%g, %x) {rank = 0}"] * (rank == 2), returns="%x")
        broadcast = program(f"%y = @broadcast({'%g, %x' if rank else '%g'}) {{rank = 1}} : !E")
        return run(passed, xs[rank], group), run(broadcast, xs[rank], group)

    passed, broadcast = zip(*results(work, 3), strict=True)
    assert same(passed[0], xs[2])
    assert all(same(y, xs[1]) for y in broadcast)


def test_an_all_reduce_is_the_engines_sum(secret):
    xs, engine = [secret.encrypt(torch.rand(2, 5 + rank)) for rank in range(4)], rl.CkksEngine(CONFIG)
    expected = engine.add(engine.add(xs[0], xs[2]), xs[3])

    def work(rank, group):
        before = xs[rank].data.clone()
        y = run(program(f"%y = @all_reduce({'%g' if rank == 1 else '%g, %x'}) : !E"), xs[rank], group)
        assert torch.equal(xs[rank].data, before)
        return y

    assert all(same(y, expected) and y.content == expected.content for y in results(work, 4))


def test_an_all_gather_joins_uneven_batches(secret):
    xs = [secret.encrypt(torch.rand(rows, 2, 5)) for rows in (3, 1, 2)]

    def work(rank, group):
        return run(program(f"%y = @all_gather({'%g' if rank == 1 else '%g, %x'}) : !E"), xs[rank], group)

    assert all(torch.equal(y.data, torch.cat([xs[0].data, xs[2].data])) for y in results(work, 3))


def test_ranks_that_disagree_get_an_error_and_no_sum(secret):
    x, reduce = secret.encrypt([1.0]), program("%y = @all_reduce(%g, %x) : !E")
    cases = [
        (reduce, secret.encrypt([1.0], depth=1), rl.StateError, "differ in state"),
        (reduce, secret.encrypt([1.0], scale=2.0**30), rl.StateError, "differ in state"),
        (reduce, secret.encrypt([[1.0]]), rl.StateError, "differ in shape"),
        (reduce, rl.SecretKey.generate(CONFIG).encrypt([1.0]), rl.KeyMismatchError, "different secret keys"),
        (program("%y = @broadcast(%g, %x) {rank = 0} : !E"), x, rl.StateError, "out of step"),
    ]

    def work(rank, group):
        for text, other, error, message in cases:
            with pytest.raises(error, match=message):
                run(*((text, other) if rank else (reduce, x)), group)
        with pytest.raises(rl.InputError, match="with rank 2"):
            run(program("%y = @receive(%g) {rank = 2} : !E"), x, group)
        return secret.decrypt(run(reduce, x, group))[0].item()

    assert results(work) == pytest.approx([2.0, 2.0], abs=1e-6)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_a_lost_rank_is_an_error_within_the_timeout(secret, fate):
    x, reduce = secret.encrypt([1.0]), program("%y = @all_reduce(%g, %x) : !E")

    def work(rank, group):
        run(reduce, x, group)
        if rank:
            os.kill(os.getpid(), fate)
        started = time.monotonic()
        with pytest.raises(DeviceError, match="died, or has not answered"):
            run(reduce, x, group)
        return time.monotonic() - started

    waited, lost = outcomes(work, timeout=3, grace=0)
    assert lost is None
    assert waited < 5


def test_passes_neither_remove_nor_merge_communication():
    lines = ["%a = @all_reduce(%g, %x) : !E", "@send(%g, %x) {rank = 1}", "%y = @all_reduce(%g, %x) : !E"]
    text = program(*lines, "%unused = @receive(%g) {rank = 1} : !E", "%dead = ringloom.ckks.negate(%x) : !E")
    cleaned = fc.Pipeline([fc.ReuseIntermediatesPass(), fc.EliminateDeadValuesPass()]).run(fc.Compilation(text))
    names = [op.name.rpartition(".")[2] for op in cleaned.program.function().body.ops]
    assert names == ["ref", "all_reduce", "send", "all_reduce", "receive", "return"]
