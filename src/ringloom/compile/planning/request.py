"""What the caller asks of the planning passes, beyond the function and its tolerance."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ringloom.ckks import CkksConfig


@dataclass(frozen=True)
class PlanRequest:
    """A workspace entry. `config` is the caller's own choice of parameters, or that of an earlier interface.

    Such an interface also fixes, by position, the depth of each input, and the `bounds` and `flooding` of the results.
    """

    security: int | None = 128
    config: CkksConfig | None = None
    shareable: bool = False
    input_depths: Mapping[int, int] = field(default_factory=dict)
    bounds: tuple[float, ...] | None = None
    flooding: tuple[float, ...] | None = None
