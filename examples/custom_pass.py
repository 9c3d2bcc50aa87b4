"""A pass of your own: it rewrites each rotation as rotations by powers of two, so that few keys serve every shift."""

from dataclasses import dataclass

import torch
from xdsl.rewriter import Rewriter

import ringloom as rl
from ringloom import ir, jit


@dataclass(frozen=True)
class PowerOfTwoRotationsPass:
    name: str = "power-of-two-rotations"

    def run(self, program, workspace):
        rotations = [op for op in program.walk() if ir.operation_name(op) == "ringloom.ckks.rotate"]
        transformed = inserted = 0
        for op in rotations:
            shift = ir.get_attribute(op, "shift") % workspace[rl.CkksConfig].slots
            steps = [1 << bit for bit in range(shift.bit_length()) if shift >> bit & 1]
            if len(steps) < 2:
                continue
            builder, value = ir.Builder.before(op), op.operands[0]
            for step in steps:
                value = builder.emit(type(op), value, type=op.results[0].type, shift=step)
            Rewriter.replace_op(op, [], [value])
            transformed, inserted = transformed + 1, inserted + len(steps) - 1
        return jit.PassResult(
            program, jit.PassStats(matched=len(rotations), transformed=transformed, inserted=inserted)
        )


def moving_sum(x):
    return sum((torch.roll(x, shift, -1) for shift in range(1, 8)), x)


def main():
    config = rl.CkksConfig(log_n=13, max_depth=1)
    captured = jit.trace(moving_sum, inputs={"x": jit.encrypted()})
    captured.workspace[rl.CkksConfig] = config
    plain = jit.default_pipeline().run(captured.program, captured.workspace)
    lowered = jit.default_pipeline().then(PowerOfTwoRotationsPass()).run(captured.program, captured.workspace)
    before, after = (jit.analyze_requirements(result.program, config=config).rotations for result in (plain, lowered))
    print(f"Rotation keys: {before} without the pass, {after} with it")
    print(lowered.reports[-1].stats)

    secret = rl.SecretKey.generate(config)
    lowered.workspace["engine"] = rl.CkksEngine(config, keys=secret.evaluation_keys(rotations=after))
    x = torch.rand(config.slots, dtype=torch.float64)
    result = secret.decrypt(lowered.program.run(secret.encrypt(x), workspace=lowered.workspace))
    torch.testing.assert_close(result, captured.reference(x), rtol=0, atol=1e-5)
    print(f"Largest error: {(result - captured.reference(x)).abs().max():.1e}")


if __name__ == "__main__":
    main()
