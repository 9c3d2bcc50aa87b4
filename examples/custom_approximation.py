"""An approximation of your own: exp(x) as a short Taylor series of x / 2^k, squared k times."""

import json
import math
from dataclasses import dataclass

import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir

context = ir.create_ir_context()
Add, Multiply = (context.get_op(f"ringloom.semantic.{name}") for name in ("add", "multiply"))


@dataclass(frozen=True)
class ExpBySquaringPass(fc.RewritePass):
    """`reach` is the largest operand that the series gets."""

    name = "exp-by-squaring"
    reach: float = 0.25

    def apply(self, compilation, rewriter):
        for op in list(compilation.program.walk()):
            if [step[0] for step in json.loads(ir.get_attribute(op, "formula", "[]"))] != ["exp"]:
                continue
            (x,), builder = op.operands, ir.Builder.before(op)
            squarings = max(math.ceil(math.log2(ir.get_attribute(x.owner, "ringloom.magnitude") / self.reach)), 0)
            small = builder.emit(Multiply, x, builder.constant(2.0**-squarings))
            # 1 + s·(1 + s·(1/2 + s/6))
            y = builder.emit(Multiply, small, builder.constant(1 / 6))
            for coefficient in (0.5, 1.0):
                y = builder.emit(Multiply, small, builder.emit(Add, y, builder.constant(coefficient)))
            y = builder.emit(Add, y, builder.constant(1.0))
            for _ in range(squarings):
                y = builder.emit(Multiply, y, y)
            rewriter.replace(op, y)


def main():
    torch.manual_seed(0)
    centres, samples = torch.randn(5, 4) / 2, torch.randn(200, 4) / 2

    def density(x):
        return torch.exp(-(x[:, None] - centres).square().sum(-1) / 2).mean(1)

    def build(step):
        # Measuring first gives every value its `ringloom.magnitude`.
        pipeline = fc.default_circuit_pipeline().replace("approximate-functions", fc.MeasureValuesPass(), step)
        return rl.build(density, samples[:1], calibration=samples, pipeline=pipeline)

    circuit, x = build(ExpBySquaringPass()), torch.randn(1, 4) / 2
    client = circuit.new_client()
    result = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x)))
    torch.testing.assert_close(result, density(x), rtol=0, atol=1e-3)
    print(f"Depth {circuit.report().depth}, error {(result - density(x)).abs().item():.1e}")

    try:
        build(ExpBySquaringPass(reach=4))
    except rl.PlanningError as error:
        print(f"With too few squarings: {error}")


if __name__ == "__main__":
    main()
