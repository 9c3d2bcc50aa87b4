"""The partitioning pass: real ranks give one process's result, and each keeps only its share."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from xdsl.dialects import arith, builtin, scf
from xdsl.ir import Block

import ringloom as rl
from benchmarks.loopback import results
from ringloom import compile as fc
from ringloom.ckks.block_matrix import BlockMatrix
from ringloom.compile.planning.costs import Costs
from ringloom.ir import Builder, Program, state_of
from ringloom.ir.dialects import ckks
from ringloom.ir.types import ENCRYPTED

CONFIG = rl.CkksConfig(log_n=6, max_depth=6, scale_bits=40, security=None)
FREE = {"latency": 0.0, "bandwidth": math.inf}


class Writer:
    """Writes a program of CKKS operations, with each value at the usual scale of its depth."""

    def __init__(self, inputs, config=CONFIG, depth=0):
        self.config, self.materials = config, {}
        self.builder = Builder(Block(arg_types=[self.at(depth)] * inputs))
        self.inputs = list(self.builder.block.args)

    def at(self, depth):
        return ENCRYPTED.refine(depth=depth, scale=self.config.scale_at(depth), components=2)

    def together(self, xs):
        depth = max(state_of(x)["depth"] for x in xs)
        return [
            x if x.type == self.at(depth) else self.builder.emit(ckks.DropTo, x, type=self.at(depth), depth=depth)
            for x in xs
        ]

    def add(self, *xs):
        a, b = self.together(xs)
        return self.builder.emit(ckks.Add, a, b, type=a.type)

    def rotate(self, x):
        return self.builder.emit(ckks.Rotate, x, type=x.type, shift=1)

    def square(self, x):
        kind = self.at(state_of(x)["depth"] + 2)
        return self.builder.emit(ckks.Polynomial, x, type=kind, coefficients=(0.125, 0.0, 0.125))

    def bootstrap(self, x):
        return self.builder.emit(ckks.Bootstrap, x, type=self.at(0), depth=0, real=True)

    def transform(self, xs, outputs, chained=False, seed=0):
        """Blocks of 16 diagonals: four giant steps of four baby steps."""
        rows = itertools.product(range(outputs), range(0, 16, 4), range(len(xs)), range(4))
        terms = np.array([(*row, number) for number, row in enumerate(rows)])
        values = np.random.default_rng(seed).uniform(-1, 1, (len(terms), 32)) / (16 * len(xs))
        symbol, xs = f"matrix{len(self.materials)}", self.together(xs)
        self.materials[symbol] = BlockMatrix(len(xs), outputs, terms, values, chained=chained)
        types = [self.at(state_of(xs[0])["depth"] + 1)] * outputs
        return list(self.builder.create(ckks.BlockTransform, [*xs, self.builder.material(symbol)], types).results)

    def repeat(self, rounds, xs, body):
        outer, index = self.builder, builtin.IndexType()
        bounds = [outer.insert(arith.ConstantOp(builtin.IntegerAttr(n, index))).result for n in (0, rounds, 1)]
        self.builder = inner = Builder(Block(arg_types=[index, *(x.type for x in xs)]))
        inner.insert(scf.YieldOp(*body(*inner.block.args[1:])))
        self.builder = outer
        return list(outer.insert(scf.ForOp(*bounds, xs, inner.block)).results)

    def finish(self, *xs):
        self.builder.finish(*xs)
        program = Program.from_function(self.builder.block)
        return fc.Compilation(program, {rl.CkksConfig: self.config}, material_bindings=self.materials)


def partitioned(compilation, rank, ranks, **network):
    own = fc.Compilation(
        compilation.program, compilation.workspace, material_bindings=dict(compilation.material_bindings)
    )
    return fc.Pipeline([fc.PartitionPass(rank, ranks, **network)]).run(own)


def count(compilation, name):
    return sum(op.name.endswith(name) for op in compilation.program.walk())


def keys_of(compilation):
    return Costs(compilation.workspace[rl.CkksConfig], compilation.material_bindings).keys(compilation.program)


def diagonals_of(compilation):
    symbols = [op.get("symbol") for op in compilation.program.walk() if op.name == "ringloom.material.ref"]
    return sum(compilation.material_bindings[symbol].diagonal_count for symbol in symbols)


def run_alone_and_on_ranks(compilation, ranks, **network):
    """Checks that the values agree, and returns the ciphertexts of one process and those of rank 0."""
    config, arguments = compilation.workspace[rl.CkksConfig], compilation.program.function().args
    secret, generator = rl.SecretKey.generate(config), torch.Generator().manual_seed(0)
    keys = secret.keys_for(keys_of(compilation))
    xs = [secret.encrypt(torch.rand(32, generator=generator) / 8, depth=state_of(x)["depth"]) for x in arguments]

    def run(each, group=None):
        # A rank gets only the keys that its own program names.
        own = rl.EvaluationKeys(keys.public, {name: keys.switching[name] for name, _ in keys_of(each)})
        workspace = {**each.workspace, "engine": rl.CkksEngine(config, own), "materials": each.material_bindings}
        ys = each.program.run(*xs, workspace=workspace | {"resources": {"ranks": group}})
        return ys if isinstance(ys, tuple) else (ys,)

    alone, programs = run(compilation), [partitioned(compilation, rank, ranks, **network) for rank in range(ranks)]
    together = results(lambda rank, group: run(programs[rank], group), ranks)
    for ys in together:
        for y, expected in zip(ys, alone, strict=True):
            assert y.state == expected.state
            torch.testing.assert_close(secret.decrypt(y), secret.decrypt(expected), atol=1e-8, rtol=0)
    return alone, together[0]


def one_transform(inputs=1, outputs=1, **options):
    writer = Writer(inputs)
    return writer.finish(*writer.transform(writer.inputs, outputs, **options))


def test_a_transform_is_divided_by_its_diagonals_and_rescaled_once():
    whole = one_transform()
    shares = [partitioned(whole, rank, 2, **FREE) for rank in range(2)]
    assert [diagonals_of(share) for share in shares] == [8, 8]
    assert all(len(keys_of(share).depths) < len(keys_of(whole).depths) for share in shares)
    assert all(count(share, "all_reduce") == count(share, ".rescale") == 1 for share in shares)
    run_alone_and_on_ranks(whole, 2, **FREE)


@pytest.mark.parametrize(
    ("inputs", "outputs", "ranks", "chained"), [(1, 3, 2, False), (3, 1, 3, True), (2, 2, 5, False)]
)
def test_blocks_of_ciphertexts(inputs, outputs, ranks, chained):
    whole = one_transform(inputs, outputs, chained=chained)
    held = [diagonals_of(partitioned(whole, rank, ranks, **FREE)) for rank in range(ranks)]
    assert sum(held) == diagonals_of(whole) >= 1.8 * max(held)
    run_alone_and_on_ranks(whole, ranks, **FREE)


def test_a_slow_network_leaves_the_program_whole():
    whole = one_transform(2, 2)
    assert str(partitioned(whole, 1, 2, bandwidth=1e3).program) == str(whole.program)


def test_independent_bootstraps_go_to_different_ranks():
    config = rl.CkksConfig.for_bootstrapping(log_n=6, security=None, max_depth=2)
    writer = Writer(3, config, depth=2)
    a, b, c = (writer.square(writer.bootstrap(x)) for x in writer.inputs)
    whole = writer.finish(writer.add(writer.add(a, b), c))
    assert [count(partitioned(whole, rank, 3), "bootstrap") for rank in range(3)] == [1, 1, 1]
    (alone,), (together,) = run_alone_and_on_ranks(whole, 3)
    assert torch.equal(alone.data, together.data)


def test_the_body_of_a_loop_is_partitioned():
    writer = Writer(3)
    outside = writer.rotate(writer.inputs[2])
    carried = [writer.rotate(x) for x in writer.inputs[:2]]
    whole = writer.finish(
        *writer.repeat(3, carried, lambda a, b: [writer.rotate(writer.add(b, outside)), writer.rotate(a)])
    )
    assert sum(count(partitioned(whole, rank, 2, **FREE), "rotate") for rank in range(2)) == count(whole, "rotate")
    run_alone_and_on_ranks(whole, 2, **FREE)


def random_program(seed):
    rng, writer = random.Random(seed), Writer(3)
    values = list(writer.inputs)
    for step in range(24):
        shallow = [x for x in values if state_of(x)["depth"] <= CONFIG.max_depth - 2]
        a, b = rng.choice(shallow[-6:]), rng.choice(shallow)
        values += rng.choice(
            [
                lambda a, b, step: [writer.add(a, b)],
                lambda a, b, step: [writer.rotate(a)],
                lambda a, b, step: [writer.square(a)],
                lambda a, b, step: writer.transform([a, b][: 1 + step % 2], 1 + step % 3, step % 4 == 0, step),
            ]
        )(a, b, step)
    return writer.finish(*(x for x in values if not x.uses))


@pytest.mark.parametrize(
    ("seed", "ranks", "latency"),
    [(0, 2, 0.0), (1, 3, 1e-6), pytest.param(2, 4, 0.0, marks=pytest.mark.slow), (3, 3, 5e-6)],
)
def test_random_programs(seed, ranks, latency):
    whole = random_program(seed)
    assert "ringloom.distributed" in str(partitioned(whole, 0, ranks, latency=latency).program)
    run_alone_and_on_ranks(whole, ranks, latency=latency)


def test_more_ranks_are_never_forecast_to_beat_their_number():
    whole = random_program(0)
    seconds = {ranks: fc.PartitionPass(0, ranks, **FREE).schedule(whole).seconds for ranks in (1, 2, 8)}
    assert seconds[1] == pytest.approx(
        sum(Costs(CONFIG, whole.material_bindings).ckks(op).seconds for op in whole.program.walk())
    )
    assert seconds[1] / 2 < seconds[2] < seconds[1]
    assert seconds[1] / 8 < seconds[8] < seconds[2]


def test_bad_requests():
    with pytest.raises(rl.InputError, match="not 2 of 2"):
        fc.PartitionPass(2, 2)
    with pytest.raises(rl.InputError, match="bandwidth"):
        fc.PartitionPass(bandwidth=0)
    captured = fc.capture(lambda x: x * x, inputs={"x": fc.encrypted()})
    with pytest.raises(rl.PlanningError, match="CkksConfig"):
        fc.PartitionPass().run(captured)
    captured.workspace[rl.CkksConfig] = CONFIG
    with pytest.raises(rl.PlanningError, match="open state"):
        fc.PartitionPass().run(captured)
