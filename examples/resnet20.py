"""Classifies encrypted CIFAR-10 images with ResNet-20 (He et al. 2016).

python examples/resnet20.py --activation silu --weights resnet20_silu.safetensors --images cifar10_test_100.csv
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import ringloom as rl

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}
TOLERANCE = 2e-2


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=2 if self.added else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.activation(self.bn1(self.conv1(x)))))
        if self.added:
            x = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return self.activation(x + y)


class ResNet20(nn.Module):
    def __init__(self, activation: type[nn.Module]) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.activation = activation()
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(*(Block(inputs, width, activation()) for inputs in (before, width, width)))
            for before, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--activation", choices=ACTIVATIONS, default="silu")
    parser.add_argument("--weights", type=Path, help="a safetensors file with the model's state dict")
    parser.add_argument("--images", type=Path, help="a CSV file with a label and 32·32·3 bytes in each of 100 rows")
    parser.add_argument("--count", type=int, default=1, help="how many images to classify under encryption")


def load(options: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, normalised images and their labels. Whatever has no path is random."""
    torch.manual_seed(0)
    model = ResNet20(ACTIVATIONS[options.activation]).eval().requires_grad_(False)
    if options.weights:
        model.load_state_dict(load_file(options.weights))
    else:
        print("No --weights: the weights are random, so the labels mean nothing.")
    if options.images:
        rows = torch.from_numpy(np.loadtxt(options.images, delimiter=",", dtype=np.int64))
    else:
        print("No --images: the images are random.")
        rows = torch.cat([torch.randint(10, (100, 1)), torch.randint(256, (100, 3072))], 1)
    pixels = rows[:, 1:].reshape(-1, 32, 32, 3) / 255
    images = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return model, images.permute(0, 3, 1, 2).contiguous(), rows[:, 0]


def build(model: nn.Module, images: Tensor, guard: bool = True) -> rl.Circuit:
    """Calibrates on the second half of the images, which leaves the first for testing."""
    return rl.build(model, images[-1:], calibration=images[len(images) // 2 :], tolerance=TOLERANCE, guard=guard)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_options(parser)
    options = parser.parse_args()
    model, images, labels = load(options)
    circuit = build(model, images)
    print(circuit.report())

    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    for image, label in zip(images[: options.count].split(1), labels, strict=False):
        started = time.perf_counter()
        encrypted, clear = client.decrypt(server(client.encrypt(image))), model(image)
        print(
            f"class {encrypted.argmax()} (PyTorch: {clear.argmax()}, true: {label}), "
            f"largest error {(encrypted - clear).abs().max():.3f}, {time.perf_counter() - started:.0f} s"
        )


if __name__ == "__main__":
    main()
