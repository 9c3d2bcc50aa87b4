"""An operation of your own that `build` plans around: it brings its meaning, its lowering and its cost."""

import torch
from torch import Tensor, nn

import ringloom as rl
from ringloom import ir


@torch.library.custom_op("example::smoothstep", mutates_args=())
def smoothstep(x: Tensor) -> Tensor:
    return x * x * (3 - 2 * x)


smoothstep.register_fake(torch.empty_like)


def lower(op, recipe, xs):
    """A product by a whole number takes no level, so this takes two. Unused slots stay zero, as x² is zero there."""
    return [recipe.multiply(recipe.multiply(x, x), recipe.add(recipe.multiply(x, -2), 3)) for x in xs]


def cost(op, config, depth):
    """Optional: without it, the planner prices the steps of the lowering."""
    return 1e-8 * config.n * (config.max_depth - depth + 2)


# A call of example::smoothstep on encrypted data becomes the operation of the same name.
ir.define_operation(
    "example.smoothstep",
    "encrypted -> encrypted",
    "3x² − 2x³, element by element",
    evaluate=lambda op, x: x * x * (3 - 2 * x),
    lower=lower,
    cost=cost,
    elementwise=True,
)


def main():
    torch.manual_seed(0)
    first, second, samples = nn.Linear(12, 7), nn.Linear(7, 3), torch.rand(200, 12)

    def model(x):
        return second(smoothstep(first(x)))

    circuit, x = rl.build(model, samples[:4], calibration=samples), torch.rand(10, 12)
    print(circuit.report())
    client = circuit.new_client()
    result = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x)))
    torch.testing.assert_close(result, model(x), rtol=0, atol=circuit.report().allowed[0])
    print(f"Depth {circuit.report().depth}, largest error {(result - model(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
