"""The one comparison of a circuit with PyTorch, under real encryption."""

import torch
from torch.utils import _pytree as pytree

import ringloom as rl


def assert_matches_torch(function, *inputs, security=None, **options):
    """Builds `function`, runs it on the encrypted `inputs`, and returns the circuit.

    Each result has PyTorch's structure, shape and dtype, and is within the tolerance of its largest magnitude or
    a numeric `atol`. Without `ranges` or `calibration`, the inputs themselves calibrate.
    """
    if "ranges" not in options:
        options.setdefault("calibration", [inputs])
    circuit = rl.build(function, inputs, security=security, **options)
    client = circuit.new_client()
    public = options.get("public", ())
    given = [x if position in public else client.encrypt(x, input=position) for position, x in enumerate(inputs)]
    results, structure = pytree.tree_flatten(client.decrypt(circuit.server(client.evaluation_keys)(*given)))

    with torch.no_grad():
        expected, expected_structure = pytree.tree_flatten(function(*(x.clone() for x in inputs)))
        calibrated = [
            pytree.tree_leaves(function(*(x.clone() for x in sample))) for sample in _samples(options, inputs)
        ]
    assert structure == expected_structure
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        size = max(values[position].double().abs().max().item() for values in (expected, *calibrated))
        bound = options.get("atol") or options.get("tolerance", 1e-3) * (size or 1.0)
        error = (result.double() - wanted.double()).abs().max().item()
        assert error <= bound, f"result {position} is off by {error:.3g}, and {bound:.3g} is allowed"
    return circuit


def _samples(options, inputs):
    """Inputs like those from which `build` takes the largest magnitude."""
    calibration = options.get("calibration")
    if isinstance(calibration, torch.Tensor):
        extra = calibration.dim() > inputs[0].dim()
        return [(x,) for x in (calibration if extra else calibration.split(len(inputs[0])))]
    if calibration is not None:
        return [sample if isinstance(sample, tuple) else (sample,) for sample in calibration]
    ranges, generator = options["ranges"], torch.Generator().manual_seed(1)
    pairs = [ranges[position] if isinstance(ranges, dict) else ranges for position in range(len(inputs))]

    def draw(x, low, high):
        return (low + (high - low) * torch.rand(x.shape, generator=generator)).to(x.dtype)

    return [tuple(draw(x, *pair) for x, pair in zip(inputs, pairs, strict=True)) for _ in range(256)]
