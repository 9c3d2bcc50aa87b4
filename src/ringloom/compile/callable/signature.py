"""`CallSignature`: all about the arguments of a call that compiled code may depend on."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from ringloom.backend.running.call_structure import map_arguments
from ringloom.backend.running.interface import as_tensor
from ringloom.ckks import Ciphertext, CkksConfig, Plaintext
from ringloom.ckks.values import Value

_EXACT = frozenset((type(None), bool, int, str, bytes, range, torch.dtype, torch.device))


@dataclass(frozen=True)
class ArgumentSignature:
    """One leaf of the arguments. `shape` is a tensor's, or the batch of a ciphertext; `value` is a static one's."""

    name: str
    role: Literal["encrypted", "plaintext", "message", "static"]
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    depth: int | None = None
    scale: float | None = None
    components: int | None = None
    value: object = field(default=None, hash=False)


@dataclass(frozen=True)
class CallSignature:
    """The leaves of a call's arguments in order, and the configuration of its ciphertexts. It holds no data."""

    arguments: tuple[ArgumentSignature, ...]
    config: CkksConfig | None

    @classmethod
    def of(cls, named: Mapping[str, object]) -> "CallSignature":
        """The signature of a call whose arguments are given by name."""
        found: list[ArgumentSignature] = []
        configs: list[CkksConfig] = []

        def note(leaf: object, name: str) -> None:
            if isinstance(leaf, Value):
                configs.append(leaf.config)
                role: Any = "encrypted" if isinstance(leaf, Ciphertext) else "plaintext"
                found.append(
                    ArgumentSignature(name, role, leaf.batch_shape, None, leaf.depth, leaf.scale, leaf.components)
                )
            elif isinstance(leaf, torch.Tensor | np.ndarray):
                found.append(ArgumentSignature(name, "message", tuple(leaf.shape), as_tensor(leaf).dtype))
            else:
                found.append(ArgumentSignature(name, "static", value=leaf))

        map_arguments(note, named)
        return cls(tuple(found), configs[0] if configs else None)


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item


def guard_key(item: Any, leaves: list[object]) -> Hashable:
    """The signature in a form that is quick to make and compare. The program's arguments are appended to `leaves`."""
    kind: Any = type(item)
    if kind is Ciphertext or kind is Plaintext:
        leaves.append(item)
        return item.config, item.state, item.batch_shape
    if isinstance(item, tuple | list):
        return kind, *[guard_key(each, leaves) for each in item]
    if isinstance(item, torch.Tensor | np.ndarray):
        leaves.append(tensor := as_tensor(item))
        return tensor.shape, tensor.dtype, tensor.device
    if isinstance(item, dict):
        return kind, *[(key, guard_key(each, leaves)) for key, each in item.items()]
    if kind in _EXACT:
        return kind, item
    # The spelling tells 0.0 from -0.0, and makes NaN equal to itself.
    return (kind, repr(item)) if isinstance(item, float | complex | np.generic) else _Identity(item)
