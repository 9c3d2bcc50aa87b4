"""What an interface tells of the model, and what a loaded file tells of its own protection."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import ringloom as rl
from ringloom.cli.description import describe_file
from tests.circuit.running import assert_within, run


def weighted(w):
    layer = nn.Linear(4, 4, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.diag(w) + w[:, None] / 8)
    return {"product": lambda x: x * w, "square": lambda x: (x * w) ** 2 + 1, "layer": layer}


@pytest.mark.parametrize("kind", ["product", "square", "layer"])
@pytest.mark.parametrize("w", [[8, 1, 2, 0.25], [7, 0.9, -2.2, 0.6]])
def test_the_units_do_not_follow_the_weights(w, kind):
    w = torch.tensor(w).abs().sqrt() if kind == "square" else torch.tensor(w)
    function, x = weighted(w)[kind], torch.rand(4)
    circuit = rl.build(function, torch.rand(4), ranges=(0, 1), security=None)
    assert [spec.unit.unique().numel() for spec in (*circuit.interface.inputs, *circuit.interface.outputs)] == [1, 1]
    assert_within(run(circuit, x), function(x))


def test_weights_that_lie_far_apart_show_in_steps_of_256_only():
    w, x = torch.tensor([2.0**20, 2.0**15, 2.0**11, 2.0**6, 8, 1], dtype=torch.float64), torch.rand(6).double()
    circuit = rl.build(lambda x: x * w, x.flip(0), ranges=(0, 1), atol=1e-3 * w, security=None)
    unit = circuit.interface.outputs[0].unit
    assert (unit.max() / unit).tolist() == [1, 1, 256, 256, 256**2, 256**2]
    assert ((run(circuit, x) - x * w).abs() <= 1e-3 * w).all()


@pytest.fixture(scope="module")
def toy():
    return rl.build(lambda x: x * x, torch.rand(4), ranges=(0, 1), security=None)


@pytest.mark.parametrize("filter_", ["default", "ignore"])
def test_toy_parameters_are_announced_at_every_load(toy, filter_, tmp_path):
    client = toy.new_client()
    for thing in (toy, toy.interface, client, client.encryptor(), client.secret.public_key()):
        thing.save(tmp_path / "file", force=True)
        with warnings.catch_warnings(record=True, action=filter_) as seen:
            for _ in range(2):
                rl.load(tmp_path / "file"), rl.from_bytes(thing.to_bytes())
        told = [each for each in seen if f"{type(thing).__name__} has toy parameters" in str(each.message)]
        assert [each.filename for each in told] == [__file__] * 4


def test_only_a_filter_that_names_the_warning_silences_it(toy):
    with warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings("ignore", "INSECURE")
        rl.from_bytes(toy.interface.to_bytes())
    assert not seen


@pytest.fixture(scope="module")
def shareable():
    return rl.build(lambda x: x * x, torch.rand(4), ranges=(0, 1), shareable=True)


def is_called_shareable(interface, path):
    interface.save(path)
    return describe_file(path)["results"][0]["shareable"]


@pytest.mark.filterwarnings("error")
def test_a_sound_interface_is_shareable_and_loads_silently(shareable, tmp_path):
    assert is_called_shareable(rl.from_bytes(shareable.interface.to_bytes()), tmp_path / "file")


@pytest.mark.parametrize("forged", [{"flooding": 1e-300}, {"flooding": 1e-300, "noise": 0.0}, {"noise": 1e-6}])
def test_flooding_that_hides_nothing_is_not_called_shareable(shareable, forged, tmp_path):
    interface = replace(shareable.interface, outputs=(replace(shareable.interface.outputs[0], **forged),))
    assert not is_called_shareable(interface, tmp_path / "file")
    with pytest.warns(UserWarning, match="NOT SHAREABLE"):
        rl.load(tmp_path / "file")
    with pytest.raises(rl.PlanningError, match="shareable"):
        rl.build(lambda x: x * x, torch.rand(4), interface=interface, shareable=True)


def test_a_failed_decryption_is_not_to_be_shared_even_under_flooding(shareable):
    client = shareable.new_client()
    result = shareable.server(client.evaluation_keys)(client.encrypt(torch.rand(4)))
    broken = rl.CkksEngine(shareable.config).add_plaintext(result.chunks[0][0], 100.0)
    with pytest.raises(rl.DecryptionError, match=r"Do not tell the server.* even if results are shareable"):
        client.decrypt(replace(result, chunks=((broken,),)))
