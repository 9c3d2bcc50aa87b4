"""Seeded random programs with nested loops, branches and calls, and an independent evaluator for them."""

import json
import operator
import random

import numpy as np
from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import Block, Region

from ringloom import compile as fc
from ringloom.ir import Builder, Program, get_attribute
from ringloom.ir.dialects import ckks, semantic
from ringloom.ir.locations import make_location
from ringloom.ir.types import ENCRYPTED

SLOTS = 16
SOURCE = "random.py"
INDEX = IndexType()


class _Generator:
    """Emits statements that each use recent values. `main` takes (x, y, message w, index n)."""

    def __init__(self, seed, control):
        self.random, self.control = random.Random(seed), control
        self.functions, self.lines = [], iter(range(1, 10**6))

    def pick(self, values):
        return values[-1 - min(int(self.random.expovariate(0.5)), len(values) - 1)]

    def number(self, b):
        return b.constant(self.random.choice([0, 1, -1, 2, 0.5, -0.25, 0.75, 0.125]))

    def index(self, b, number):
        return b.insert(arith.ConstantOp(IntegerAttr(number, INDEX))).result

    def operand(self, b, scope):
        return self.random.choice([lambda: self.pick(scope["x"])] * 2 + [lambda: scope["w"], lambda: self.number(b)])()

    def binary(self, b, scope, cls=None):
        operands = [self.pick(scope["x"]), self.operand(b, scope)]
        self.random.shuffle(operands)
        return b.emit(cls or self.random.choice([semantic.Add, semantic.Subtract, semantic.Multiply]), *operands)

    def negation(self, b, scope):
        return b.emit(semantic.Negate, self.pick(scope["x"]))

    def rolls(self, b, scope):
        x = self.pick(scope["x"])
        for _ in range(self.random.randint(1, 2)):
            x = b.emit(semantic.Roll, x, shift=self.random.randint(-2, 3))
        return x

    def repeated(self, b, scope):
        x, y = self.pick(scope["x"]), self.random.choice(scope["x"])
        return b.emit(semantic.Add, b.emit(semantic.Multiply, x, y), b.emit(semantic.Multiply, y, x))

    def sum_of_products(self, b, scope):
        total = self.binary(b, scope, semantic.Multiply)
        for _ in range(self.random.randint(1, 3)):
            term = self.binary(b, scope, semantic.Multiply) if self.random.random() < 0.7 else self.operand(b, scope)
            pair = (total, term) if self.random.random() < 0.7 else (term, total)
            total = b.emit(self.random.choice([semantic.Add, semantic.Subtract]), *pair)
        return total

    def chain(self, b, scope):
        product = self.random.choice(scope["x"][:2])
        for _ in range(self.random.randint(2, 5)):
            product = b.emit(semantic.Multiply, product, self.random.choice([*scope["x"][:2] * 2, scope["w"]]))
        return product

    def horner(self, b, scope):
        x, total = self.random.choice(scope["x"][:3]), self.number(b)
        for _ in range(self.random.randint(2, 5)):
            total = b.emit(semantic.Add, b.emit(semantic.Multiply, total, x), self.number(b))
        return total

    def coefficient_domain(self, b, scope):
        return b.emit(semantic.Multiply, b.emit(ckks.FromNtt, self.pick(scope["x"])), self.operand(b, scope))

    def integer(self, b, scope):
        left, right = self.index(b, self.random.randint(0, 3)), self.random.choice([*scope["n"], None])
        return b.insert(arith.AddiOp(left, right or self.index(b, self.random.randint(-1, 1)))).result

    def body(self, block, scope, depth, carried=(), counters=()):
        inner = {**scope, "x": [*scope["x"], *carried], "n": [*scope["n"], *counters]}
        builder = Builder(block)
        self.statements(builder, inner, self.random.randint(1, 3), depth + 1)
        return builder, inner["x"]

    def loop(self, b, scope, depth):
        count = self.random.randint(1, 2)
        block = Block(arg_types=[INDEX] + [ENCRYPTED] * count)
        inner, values = self.body(block, scope, depth, block.args[1:], block.args[:1])
        inner.insert(scf.YieldOp(values[-1], *(self.pick(values) for _ in range(count - 1))))
        upper = scope["n"][0] if self.random.random() < 0.3 else self.index(b, self.random.randint(0, 3))
        bounds = self.index(b, 0), upper, self.index(b, self.random.randint(1, 2))
        return self.random.choice(
            b.insert(scf.ForOp(*bounds, [self.pick(scope["x"]) for _ in range(count)], block)).results
        )

    def branch(self, b, scope, depth):
        condition = b.insert(arith.CmpiOp(self.integer(b, scope), self.index(b, 2), self.random.choice(["slt", "eq"])))
        blocks = Block(), Block()
        for block in blocks:
            inner, values = self.body(block, scope, depth)
            inner.insert(scf.YieldOp(values[-1], self.pick(values)))
        return self.random.choice(b.insert(scf.IfOp(condition, [ENCRYPTED] * 2, *map(Region, blocks))).results)

    def while_loop(self, b, scope, depth):
        before, after = Block(arg_types=[INDEX, ENCRYPTED]), Block(arg_types=[INDEX, ENCRYPTED])
        test = Builder(before, location=b.location)
        condition = test.insert(arith.CmpiOp(before.args[0], self.index(test, self.random.randint(0, 2)), "slt"))
        test.insert(scf.ConditionOp(condition, *before.args))
        inner, values = self.body(after, scope, depth, after.args[1:], after.args[:1])
        inner.insert(scf.YieldOp(inner.insert(arith.AddiOp(after.args[0], self.index(inner, 1))), values[-1]))
        loop = scf.WhileOp([self.index(b, 0), self.pick(scope["x"])], [INDEX, ENCRYPTED], Region(before), Region(after))
        return b.insert(loop).results[1]

    def call(self, b, scope, depth):
        if not self.functions or self.random.random() < 0.5:
            block = Block(arg_types=[ENCRYPTED, scope["w"].type, INDEX])
            inner, values = self.body(block, {"x": [block.args[0]], "w": block.args[1], "n": [block.args[2]]}, depth)
            inner.finish(values[-1])
            name = f"f{len(self.functions)}"
            self.functions.append(func.FuncOp(name, (block.arg_types, [ENCRYPTED]), Region(block), "private"))
            self.functions[-1].location = b.location
        arguments = [self.pick(scope["x"]), scope["w"], self.random.choice([scope["n"][0], self.index(b, 1)])]
        return b.insert(func.CallOp(self.random.choice(self.functions).sym_name, arguments, [ENCRYPTED])).results[0]

    def statements(self, b, scope, count, depth):
        plain = [self.binary] * 3 + [
            self.negation,
            self.rolls,
            self.repeated,
            self.sum_of_products,
            self.sum_of_products,
        ]
        plain += [self.rolls, self.chain, self.horner, self.coefficient_domain]
        for _ in range(count):
            b.location = make_location(SOURCE, next(self.lines))
            if self.control and self.random.random() < 0.45 - 0.2 * depth:
                kind = self.random.choice([self.loop, self.loop, self.branch, self.while_loop, self.call])
                scope["x"].append(kind(b, scope, depth))
            else:
                scope["x"].append(self.random.choice(plain)(b, scope))


def random_program(seed, *, control=True):
    generator = _Generator(seed, control)
    block = Block(arg_types=[fc.encrypted().argument_type()] * 2 + [fc.message().argument_type(), INDEX])
    builder = Builder(block, location=make_location(SOURCE, 1))
    inputs = [builder.cast(x, ENCRYPTED) for x in block.args[:2]]
    scope = {"x": inputs, "w": block.args[2], "n": [block.args[3]]}
    generator.statements(builder, scope, 7, 0)
    builder.finish(*scope["x"][-2:], generator.pick(scope["x"]))
    main = func.FuncOp("main", (block.arg_types, block.last_op.operand_types), Region(block))
    main.location = builder.location
    program = Program.empty()
    program.module.body.block.add_ops([main, *generator.functions])
    program.verify()
    return program


def random_arguments(seed):
    return (*np.random.default_rng(seed).uniform(-0.9, 0.9, (3, SLOTS)), seed % 4)


_MEANINGS = {
    **dict.fromkeys(("add", "add_plaintext", "addi"), operator.add),
    **dict.fromkeys(("multiply", "multiply_plaintext"), operator.mul),
    "subtract": operator.sub,
    "negate": operator.neg,
    **dict.fromkeys(
        ("cast", "to_ntt", "from_ntt", "relinearize", "rescale", "message", "static", "encode"), lambda x, *others: x
    ),
}
_PREDICATES = {0: operator.eq, 2: operator.lt}


class PlainEvaluator:
    """Runs a program of any level on NumPy vectors, and notes the largest magnitude on the way."""

    def __init__(self, program):
        self.program, self.peak = program, 0.0

    def __call__(self, *arguments, name="main"):
        return self._block(self.program.function(name).body.block, arguments, {})

    def _block(self, block, arguments, values):
        values.update(zip(block.args, arguments, strict=True))
        *body, end = block.ops
        for op in body:
            results = self._operation(op, [values[operand] for operand in op.operands], values)
            values.update(zip(op.results, results, strict=True))
            self.peak = max([self.peak, *(np.abs(result).max() for result in results)])
        return [values[operand] for operand in end.operands]

    def _operation(self, op, operands, values):
        kind = op.name.rpartition(".")[2]
        if kind == "for":
            carried = operands[3:]
            for index in range(*operands[:3]):
                carried = self._block(op.body.block, [index, *carried], values)
            return carried
        if kind == "if":
            return self._block(op.regions[0 if operands[0] else 1].block, [], values)
        if kind == "while":
            while (tested := self._block(op.before_region.block, operands, values))[0]:
                operands = self._block(op.after_region.block, tested[1:], values)
            return tested[1:]
        if kind == "call":
            return self(*operands, name=op.callee.string_value())
        if kind == "constant":
            return [
                get_attribute(op, "value") if op.name == "arith.constant" else json.loads(op.get("ringloom.literal"))
            ]
        if kind == "cmpi":
            return [_PREDICATES[get_attribute(op, "predicate")](*operands)]
        return [np.roll(operands[0], op.get("shift")) if kind in ("roll", "rotate") else _MEANINGS[kind](*operands)]
