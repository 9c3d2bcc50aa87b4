"""ResNet-18 (He et al. 2016) on 224×224 photos: build time, simulated accuracy, time per encrypted call and memory."""

import argparse
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import ringloom as rl
from benchmarks.judging import TOLERANCE, judge, options_of

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
TESTED = 64
PHOTOS = "a folder with imagenet_160.zip, of 160 photos cropped to 224×224"


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        narrowing = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)] if inputs < outputs else []
        self.downsample = nn.Sequential(*narrowing)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.pool = (
            nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            nn.BatchNorm2d(64),
            nn.MaxPool2d(3, 2, 1),
        )
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(before, width), Block(width, width))
            for before, width in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(self.bn1(self.conv1(x)).relu())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def read_photos(data: Path) -> Tensor:
    """[photos, 3, 224, 224], from 0 to 1."""
    from PIL import Image

    with zipfile.ZipFile(data / "imagenet_160.zip") as archive:
        pixels = [np.array(Image.open(archive.open(name)).convert("RGB")) for name in sorted(archive.namelist())]
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255


def load(data: Path, calibration: int, side: int = 224) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, photos to calibrate on, and others."""
    from huggingface_hub import hf_hub_download

    model = ResNet18().eval().requires_grad_(False)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    photos = nn.functional.interpolate((read_photos(data) - MEAN) / DEVIATION, side, mode="bilinear", antialias=True)
    return model, photos[:-TESTED][:calibration], photos[-TESTED:]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks resnet18", description=__doc__)
    parser.add_argument("--side", type=int, default=224, help="the size to which the photos are scaled")
    if (options := options_of(parser, arguments, PHOTOS, calibration=96)) is None:
        return
    model, calibration, others = load(options.data, options.calibrate, options.side)

    def build() -> rl.Circuit:
        return rl.build(model, others[:1], calibration=calibration, tolerance=TOLERANCE, guard=options.guard)

    judge(build, model, others.split(1), options, TESTED, 1)
