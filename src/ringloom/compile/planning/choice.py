"""`Choice`: the plan that the search settled on, which the passes after it take over in place of solving again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ringloom.ckks import CkksConfig
from ringloom.compile.checks.accuracy import Accuracy
from ringloom.compile.packing.pack import Packing
from ringloom.compile.planning.problem import Aim, Solution
from ringloom.compile.tensor import records
from ringloom.pipeline import Compilation


class Source(NamedTuple):
    """The text of a packed program, and the materials that it had before it was packed."""

    text: str
    materials: Mapping[str, Any]

    @classmethod
    def of(cls, packed: Compilation, before: Compilation) -> "Source":
        return cls(records.without_records(packed.program).to_text(), dict(before.material_bindings))


@dataclass(frozen=True, eq=False)
class Choice:
    """The chain, the layouts, the levels and the bootstrap sites, with the accuracy that their simulation showed.

    It lies in the workspace. A compilation that was saved has none, and solves its recorded parameters to the same.
    """

    config: CkksConfig
    aim: Aim
    source: Source
    packing: Packing | None
    solution: Solution
    accuracy: Accuracy

    def is_for(self, compilation: Compilation) -> bool:
        """Whether this packed program was solved. A pass that the search did not run may have changed it."""
        bindings = compilation.material_bindings
        return (
            (records.find(compilation, CkksConfig), records.find(compilation, Aim) or Aim()) == (self.config, self.aim)
            and all(bindings.get(symbol, material) is material for symbol, material in self.source.materials.items())
            and records.without_records(compilation.program).to_text() == self.source.text
        )
