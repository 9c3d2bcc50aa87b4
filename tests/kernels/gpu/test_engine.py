"""The layers above the kernels on device="cuda": each gives the CPU's very bits."""

import pytest
import torch

import ringloom as rl

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_INTERPRET")


def test_engine(cuda):
    config = rl.CkksConfig(log_n=6, max_depth=5, scale_bits=40, security=None)
    secret, values = rl.SecretKey.generate(config), torch.linspace(-0.9, 0.9, config.slots, dtype=torch.float64)
    keys, x = secret.evaluation_keys(rotations=[1, 3], conjugation=True), secret.encrypt(values)

    def compute(engine):
        y = engine.rescale(engine.relinearize(engine.multiply(x, engine.conjugate(x))))
        y = engine.linear_transform(engine.add_plaintext(y, -values), {0: 0.25, 1: values / 4, 3: -0.125})
        return engine.polynomial(engine.subtract(y, engine.rotate(y, 1)), [0.5, 0, 0, 1], basis="power")

    engine = rl.CkksEngine(config, keys=keys, device=cuda)
    result = compute(engine)
    assert result.data.device == engine.device
    assert torch.equal(result.data.cpu(), compute(rl.CkksEngine(config, keys=keys)).data)
    y = values**2 - values
    y = 0.25 * y + values / 4 * y.roll(1) - 0.125 * y.roll(3)
    torch.testing.assert_close(secret.decrypt(result), 0.5 + (y - y.roll(1)) ** 3, atol=1e-6, rtol=0)
    assert torch.equal(rl.from_bytes(result.to_bytes()).data, result.data.cpu())


def test_bootstrap(cuda):
    config = rl.CkksConfig.for_bootstrapping(log_n=6, precision_bits=16, security=None, max_depth=1)
    secret, values = rl.SecretKey.generate(config), torch.linspace(-0.9, 0.9, config.slots, dtype=torch.float64)
    keys, spent = secret.evaluation_keys(bootstrap=True), secret.encrypt(values, depth=1)
    fresh = rl.CkksEngine(config, keys=keys, device=cuda).bootstrap(spent)
    assert fresh.depth == 0
    torch.testing.assert_close(secret.decrypt(fresh), values, atol=2**-15, rtol=0)
    assert torch.equal(fresh.data.cpu(), rl.CkksEngine(config, keys=keys).bootstrap(spent).data)
