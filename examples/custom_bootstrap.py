"""A bootstrap of your own choice: a pass names the variant of one site, and the planner chooses what it leaves open."""

from dataclasses import dataclass

import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir

Bootstrap = ir.create_ir_context().get_op("ringloom.logical.bootstrap")


@dataclass(frozen=True)
class BootstrapBeforePolynomialPass(fc.RewritePass):
    """Restores the operand of the last polynomial, with these attributes."""

    name = "bootstrap-before-polynomial"
    variant: dict

    def apply(self, compilation, rewriter):
        *_, op = (op for op in compilation.program.walk() if op.name == "ringloom.logical.polynomial")
        x = op.operands[0]
        op.operands[0] = ir.Builder.before(op).emit(Bootstrap, x, type=x.type, **self.variant)
        rewriter.changed()


def model(x):
    return torch.tanh(2 * torch.sin(3 * x))


def main():
    torch.manual_seed(0)
    *samples, x = torch.randn(200, 16)
    # A toy ring. Without config=, give the pass to SelectParametersPass too, as custom_placement.py does.
    config = rl.CkksConfig.for_bootstrapping(8, security=None, max_depth=14)
    variants = (
        {},
        {"correction": "none"},
        {"correction": "cubic", "ratio": 6.0},
        {"correction": "later", "to_slots": (3, 3, 1), "surplus": 2},
    )
    for variant in variants:
        pipeline = fc.default_circuit_pipeline().after("pack", BootstrapBeforePolynomialPass(variant))
        circuit = rl.build(model, x, calibration=samples, tolerance=1e-2, config=config, pipeline=pipeline)
        client = circuit.new_client()
        result = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x)))
        torch.testing.assert_close(result, model(x), rtol=0, atol=circuit.report().allowed[0])
        print(f"{variant}: {circuit.report().bootstrap_kinds[0]}")


if __name__ == "__main__":
    main()
