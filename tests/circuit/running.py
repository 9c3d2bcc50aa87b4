"""Runs a circuit under real encryption."""


def run(circuit, *inputs):
    client = circuit.new_client()
    return client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(*inputs)))


def assert_within(actual, expected, tolerance=1e-3):
    """The error as a share of the largest expected magnitude."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).abs().max() <= tolerance * (expected.abs().max() or 1)
