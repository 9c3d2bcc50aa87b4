"""A bootstrap placement of your own: restore a value only when its next operation would run out of levels."""

from dataclasses import dataclass

import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom import ir

Bootstrap = ir.create_ir_context().get_op("ringloom.logical.bootstrap")


@dataclass(frozen=True)
class BootstrapLatePass(fc.RewritePass):
    """It keeps one level in hand, as a result needs room in its modulus."""

    name = "bootstrap-late"

    def apply(self, compilation, rewriter):
        most = compilation.workspace[rl.CkksConfig].max_depth - 1
        used, restored = {}, {}
        for op in list(compilation.program.function().body.block.ops):
            if (levels := ir.get_attribute(op, "ringloom.levels")) is None:
                continue
            for index, x in enumerate(op.operands):
                if used.get(x, 0) + levels > most:
                    if x not in restored:
                        restored[x] = ir.Builder.after(x).emit(Bootstrap, x, type=x.type)
                        rewriter.changed()
                    op.operands[index] = restored[x]
            used[op.results[0]] = levels + max(used.get(x, 0) for x in op.operands)


def iterate(x, y):
    for _ in range(12):
        x = x * y + 0.25
    return x


def main():
    x, y = torch.rand(8), torch.rand(8) / 2
    # A toy ring with 5 levels. Without config=, the search below would weigh secure ones.
    config = rl.CkksConfig.for_bootstrapping(8, security=None, max_depth=5)
    captured = fc.capture_model(iterate, (x, y), ranges={0: (0, 1), 1: (0, 0.5)}, config=config)

    # The search prices each set of parameters with the same stages that then run.
    stages = (fc.PackPass(), BootstrapLatePass())
    own = fc.default_circuit_pipeline().replace("pack", *stages)
    own = own.replace("select-parameters", fc.SelectParametersPass(stages))

    for title, pipeline in (("Built-in placement", fc.default_circuit_pipeline()), ("Late placement", own)):
        circuit = rl.Circuit.from_compilation(pipeline.run(captured))
        client = circuit.new_client()
        result = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(x, y)))
        torch.testing.assert_close(result, iterate(x, y), rtol=0, atol=1e-3)
        restored = [ir.get_attribute(op, "depth") for op in circuit.program.walk() if op.name.endswith("bootstrap")]
        print(f"{title}: {circuit.report().bootstraps} bootstraps, back to the depths {restored}")


if __name__ == "__main__":
    main()
