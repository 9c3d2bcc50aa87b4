"""Every file of two parties, on the smallest ring.

`python -m tests.parties.specimens FOLDER` saves them. They stand for files that users have, so never replace one.
"""

import sys
from pathlib import Path

import ringloom as rl
from ringloom.client.saved.encrypted import save_nested
from tests.parties.groups import X, Y, form, function

SAMPLES = Path(__file__).parent / "samples"
SAMPLES_3 = Path(__file__).parent / "samples_3"
# Those of format 3 are of whole numbers, so that their shares have a blur.
WHOLE = X.round().long(), Y.round().long()


def save_all(folder):
    folder.mkdir()
    config = rl.CkksConfig(log_n=4, max_depth=1, scale_bits=56, security=None, first_bits=72, digits=2)
    formed = form(rl.build(function, WHOLE, ranges=(-1, 1), security=None, config=config, parties=2))
    result = formed.run(*WHOLE)
    kinds = {"share": formed.shares(result), "party": formed.parties, "first": formed.first, "second": formed.second}
    kinds["commitment"] = [party.commitment() for party in formed.parties]
    for kind, values in kinds.items():
        for index, value in enumerate(values):
            value.save(folder / f"{index}.{kind}")
    formed.group.save(folder / "group")
    save_nested(result, folder / "result")


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
