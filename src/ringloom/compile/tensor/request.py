"""What the caller of `build` asks for, checked once: the inputs to expect, and the accuracy and security to reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ringloom.ckks import CkksConfig
from ringloom.ckks.costs.model import DEFAULT_COSTS, CostModel
from ringloom.compile.tensor.signature import Signature


@dataclass(frozen=True, eq=False)
class Request:
    """A record of the program. `proven` says that only ranges were given, and `atol` has an entry for each result.

    `config` is the caller's own choice of parameters, or that of an interface to keep. Such an interface also gives
    the `earlier` signature, the `rotations` that its clients have keys for, and whether a key of theirs `conjugates`.
    `calibrated` are the inputs whose accepted ranges come from the samples. With several `parties`, results are always
    `shareable`.
    """

    proven: bool = False
    tolerance: float = 1e-3
    atol: tuple[Tensor | None, ...] = ()
    feedback: dict[int, int] = field(default_factory=dict)
    steps: int = 0
    security: int | None = None
    shareable: bool = False
    guard: bool = False
    config: CkksConfig | None = None
    costs: CostModel | None = None
    earlier: Signature | None = None
    rotations: tuple[int, ...] | None = None
    calibrated: tuple[int, ...] = ()
    parties: int | None = None
    conjugates: bool = False

    @property
    def is_guarded(self) -> bool:
        """Whether the guard watches ranges. Proven ones need no watch, though comparisons do."""
        return self.guard and not self.proven

    @property
    def is_loose(self) -> bool:
        """Whether the rounding of float32 is far below all that matters."""
        return self.tolerance >= 1e-3 and all(each is None for each in self.atol) and not self.shareable

    @property
    def calls(self) -> int:
        """How often the program may run in a row."""
        return self.steps + 1

    def cost_model(self, workspace: Mapping[type, CostModel]) -> CostModel:
        """The machine to plan for: that of `costs=`, or else one that a profile left in the workspace."""
        return self.costs or workspace.get(CostModel, DEFAULT_COSTS)


@dataclass(frozen=True, eq=False)
class Samples:
    """Inputs, each [samples, *shape], and the results of the user's own function, each [samples, ends, *shape].

    The ends are the first call and, with feedback, the last. NaN stands for an element that cannot be compared.
    """

    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.inputs[0])

    def take(self, numbers: Tensor) -> "Samples":
        return Samples(tuple(x[numbers] for x in self.inputs), tuple(y[numbers] for y in self.results))


@dataclass(frozen=True, eq=False)
class Calibration:
    """A record of the program. It holds the user's data, so a circuit leaves it out.

    The `typical` samples are the calibration inputs, or seeded draws from the ranges. `count` is their number as the
    user would give it, which is in rows where they were cut into batches. Under ranges alone, `extremes` are the
    corners and the inputs that a search found to be the most delicate. With calibration they are unusual inputs that
    need closer fits than the typical ones, if there are any.
    """

    typical: Samples
    count: int
    extremes: Samples | None = None
