"""ViT-base (Dosovitskiy et al. 2021) on 224×224 photos: build time, simulated accuracy, and the report's estimates."""

import argparse

from torch import Tensor

import ringloom as rl
from benchmarks.judging import TOLERANCE, judge, options_of
from benchmarks.resnet18 import PHOTOS, read_photos

SIMULATED = 32


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks vit", description=__doc__)
    if (options := options_of(parser, arguments, PHOTOS, calibration=32)) is None:
        return
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval().requires_grad_(False)
    photos = 2 * read_photos(options.data) - 1
    calibration, others = photos[:-SIMULATED][: options.calibrate], photos[-SIMULATED:]

    def logits(pixels: Tensor) -> Tensor:
        return model(pixels).logits

    def build() -> rl.Circuit:
        return rl.build(logits, others[:1], calibration=calibration, tolerance=TOLERANCE, guard=options.guard)

    judge(build, logits, others.split(1), options, SIMULATED, 0)
