"""Pretrained transformers from Hugging Face: build time, simulated accuracy, time per encrypted call and memory."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

import ringloom as rl
from benchmarks.judging import TOLERANCE, judge, options_of

Tokens = dict[str, Tensor]


class Case(NamedTuple):
    """`result` takes the model and its keyword arguments. With `pairs`, an input is two sentences."""

    name: str
    kind: str
    tokens: int
    result: Callable[..., Tensor]
    simulated: int
    encrypted: int
    pairs: bool = False


def _logits(model: Any, **tokens: Tensor) -> Tensor:
    return model(**tokens).logits


def _mean(model: Any, **tokens: Tensor) -> Tensor:
    mask = tokens["attention_mask"][..., None].float()
    return (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)


def _pooled(model: Any, **tokens: Tensor) -> Tensor:
    return model(**tokens).pooler_output


_CLASSIFIER = "AutoModelForSequenceClassification"
CASES = {
    "tinybert": Case("cross-encoder/ms-marco-TinyBERT-L2-v2", _CLASSIFIER, 128, _logits, 200, 5, pairs=True),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 64, _mean, 200, 2),
    "distilbert": Case("distilbert/distilbert-base-uncased-finetuned-sst-2-english", _CLASSIFIER, 64, _logits, 872, 2),
    "bert": Case("google-bert/bert-base-uncased", "AutoModel", 128, _pooled, 0, 0),
}


def load(case: Case, data: Path, calibration: int) -> tuple[Callable[..., Tensor], Tokens, Tokens]:
    """The function, and the tokens of training and of other sentences."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(case.name)
    model = getattr(transformers, case.kind).from_pretrained(case.name).eval().requires_grad_(False)

    def tokens(name: str, count: int | None) -> Tokens:
        texts = [line.split("\t")[0] for line in (data / name).read_text(encoding="utf-8").splitlines()]
        texts = texts[:: len(texts) // count][:count] if count else texts
        # Every other query is the start of its own passage, so that the scores span their whole range.
        queries = [" ".join(texts[at - at % 2].split()[:8]) for at in range(len(texts))]
        options = {"padding": "max_length", "max_length": case.tokens, "truncation": True, "return_tensors": "pt"}
        return dict(tokenizer(*[queries] * case.pairs, texts, **options))

    def function(**tokens: Tensor) -> Tensor:
        return case.result(model, **tokens)

    return function, tokens("sst2_train.tsv", calibration), tokens("sst2_dev.tsv", None)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks pretrained", description=__doc__)
    parser.add_argument("--model", choices=CASES, default="tinybert")
    data = "a folder with sst2_train.tsv and sst2_dev.tsv: text, tab, label"
    if (options := options_of(parser, arguments, data, calibration=256)) is None:
        return
    case = CASES[options.model]
    function, calibration, others = load(case, options.data, options.calibrate)
    first, *_ = inputs = [
        {name: x[at : at + 1] for name, x in others.items()} for at in range(len(others["input_ids"]))
    ]

    def build() -> rl.Circuit:
        return rl.build(function, kwargs=first, calibration=calibration, tolerance=TOLERANCE, guard=options.guard)

    judge(build, lambda tokens: function(**tokens), inputs, options, case.simulated, case.encrypted)
