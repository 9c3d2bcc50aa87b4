"""Boosted trees on a table, and decisions on the server: argmax and the best few."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import ringloom as rl


def measure(title: str, build: Callable[[], rl.Circuit], x: Any, is_right: Callable[[Any], bool]) -> None:
    started = time.perf_counter()
    circuit = build()
    built, client = time.perf_counter() - started, circuit.new_client()
    server, request, times = circuit.server(client.evaluation_keys), client.encrypt(x), []
    for _ in range(3):
        started = time.perf_counter()
        result = server(request)
        times.append(time.perf_counter() - started)
    if not is_right(client.decrypt(result, numpy=True)):
        raise SystemExit(f"{title}: the result is wrong.")
    report = circuit.report()
    print(
        f"{title:28}build {built:5.1f} s, call {min(times):6.2f} s, upload {len(request.to_bytes()) / 1e6:6.1f} MB, "
        f"keys {report.key_bytes / 1e6:5.0f} MB; {report.choices[0]}",
        flush=True,
    )


def trees(rows: int) -> None:
    from sklearn.datasets import load_breast_cancer
    from xgboost import XGBClassifier

    table, labels = load_breast_cancer(return_X_y=True, as_frame=True)
    # A small step and no least leaf weight keep the trees from stopping short of their depth.
    model = XGBClassifier(n_estimators=100, max_depth=4, learning_rate=0.03, min_child_weight=0, n_jobs=1)
    model.fit(table[:400], labels[:400])
    x = table[400:].sample(rows, replace=True, random_state=0)
    measure(
        f"100 trees, {rows:,} rows",
        lambda: rl.build(model.predict_proba, x, calibration=table[:400]),
        x,
        lambda found: np.abs(found - model.predict_proba(x)).max() <= 1e-3,
    )


def best(count: int, length: int) -> None:
    """Scores lie in [-1, 1], and the best are further apart than the tolerance."""
    x = torch.rand(length, generator=torch.Generator().manual_seed(0)) * 1.5 - 1
    places = torch.arange(count) * (length // count) + 1
    x[places] = 0.95 - 0.08 * torch.arange(count)
    function = torch.argmax if count == 1 else lambda scores: scores.topk(count).indices
    measure(
        f"The best {count} of {length:,}",
        lambda: rl.build(function, x, ranges=(-1, 1), tolerance=1e-2),
        x,
        lambda found: found.ravel().tolist() == places.tolist(),
    )


CASES = {
    "row": lambda: trees(1),
    "rows": lambda: trees(1000),
    "argmax10": lambda: best(1, 10),
    "argmax128": lambda: best(1, 128),
    "top5": lambda: best(5, 10_000),
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tables", description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    torch.set_num_threads(1)
    for name in parser.parse_args(arguments).case or CASES:
        CASES[name]()
