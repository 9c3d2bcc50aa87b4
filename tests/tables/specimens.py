"""A table's interface with every field of a column, and results with a refused row, for a client and for parties.

`python -m tests.tables.specimens FOLDER` saves them. They stand for files that users have, so never replace one.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import torch

import ringloom as rl
from ringloom.client.columns import Column
from tests.parties.groups import form

SAMPLES = Path(__file__).parent / "samples_4"
COLUMNS = (
    Column("age", "float32", (-999,), others=True, limits=(0, math.inf), place=(0, 3)),
    Column("home", "category", ("own",), plain=False, others=True, place=(2, 3)),
)
ROWS = [[0.5, "Ada", "own"], [-0.5, "Bob", "own"], [-999, "Cy", "tent"]]
EXPECTED = [[0.5, 1.5], [math.nan, math.nan], [1, 0]]


def build(**options):
    config = rl.CkksConfig(log_n=4, max_depth=1, scale_bits=56, security=None, first_bits=72, digits=2)
    parts = torch.zeros(2, 1), torch.zeros(2, 2)
    circuit = rl.build(torch.add, parts, ranges=(-1, 1), security=None, config=config, **options)
    return replace(circuit, interface=replace(circuit.interface, columns=COLUMNS))


def save_all(folder):
    folder.mkdir()
    circuit, formed = build(), form(build(parties=2))
    client = circuit.new_client()
    result = circuit.server(client.evaluation_keys)(client.encrypt(ROWS, invalid="nan"))
    joint = formed.server(formed.group.encrypt(ROWS, invalid="nan"))
    shares = {f"{index}.share": share for index, share in enumerate(formed.shares(joint))}
    for name, value in {"client": client, "result": result, "group": formed.group, "joint": joint, **shares}.items():
        value.save(folder / name)


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
