"""An operation of your own, with its schema, its state equation, and the handler that runs it."""

import torch

import ringloom as rl
from ringloom import ir, jit

ir.define_operation(
    "example.window_sum",
    "encrypted -> encrypted",
    "z[i] = x[i] + x[i + 1] + … + x[i + 2^steps − 1]",
    attributes={"steps": int},
    state=lambda op, operands, config: operands,
)

TEXT = """
!e = !ringloom.encrypted<{}>
builtin.module attributes {ringloom.schema_version = "1", ringloom.dialect_version = "0.1"} {
  func.func @main(%x: !e, %y: !e) -> !e {
    %products = ringloom.semantic.multiply(%x, %y) : !e
    %unused = example.window_sum(%x) {steps = 9} : !e
    %dots = example.window_sum(%products) {steps = 3} : !e
    func.return %dots : !e
  }
}
"""


def window_sum(op, operands, workspace):
    engine, (x,) = workspace["engine"], operands
    for step in range(ir.get_attribute(op, "steps")):
        x = engine.add(x, engine.rotate(x, -(1 << step)))
    return x


def main():
    # The operation declares no effect, so the pipeline removes the unused one.
    lowered = jit.default_pipeline().run(jit.parse(TEXT))
    print(lowered.program)

    config = rl.CkksConfig(log_n=13, max_depth=1)
    secret = rl.SecretKey.generate(config)
    workspace = lowered.workspace
    workspace["engine"] = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=[-1, -2, -4]))
    print(jit.check_readiness(lowered.program, workspace))
    workspace["handlers"] = {"example.window_sum": window_sum}

    x, y = torch.rand(2, 8, dtype=torch.float64)
    dot = secret.decrypt(lowered.program.run(secret.encrypt(x), secret.encrypt(y), workspace=workspace))[0]
    torch.testing.assert_close(dot, x @ y, rtol=0, atol=1e-5)
    print(f"Encrypted dot product {dot:.6f}, in the clear {x @ y:.6f}")


if __name__ == "__main__":
    main()
