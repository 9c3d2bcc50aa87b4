"""What a model's program says of itself: records that stand in its module's attributes.

A record is a frozen dataclass, such as the `Signature`, under the attribute `ringloom.signature`. Numbers stand in
the text. Any larger tensor is a material, which the text names by its symbol.

The records are:

- `ringloom.signature`: each input's range and unit, each result's allowed error, and the layouts and depths of both.
- `ringloom.request`: the options of `build`.
- `ringloom.calibration`: the samples, and the function's results on them.
- `ringloom.parameters`: the ring, its primes and its scale.
- `ringloom.aim`: the share of the tolerance that bootstraps may take.
- `ringloom.profile`, `ringloom.accuracy`: what the report shows of depth and noise.

A circuit's program has none of them.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ringloom.ckks import CkksConfig
from ringloom.ckks.layout import Layout
from ringloom.ckks.saved import read_config, write_config
from ringloom.ir import Program, get_attribute, set_attribute
from ringloom.ir.program import VERSIONS
from ringloom.pipeline import Compilation, PassError
from ringloom.storage import Fields
from ringloom.storage.records import Codec, Records
from ringloom.support.errors import FormatError

T = TypeVar("T")

PREFIX = "ringloom."
"""Starts the name of every record, and the symbol of every material that no operation names."""


class _Tensors(dict[str, Tensor]):
    """The tensors of one record, by symbol."""

    def __init__(self, stem: str) -> None:
        self.stem = stem


def _write_tensor(tensor: Tensor, tensors: Any) -> float | str:
    if tensor.dim() == 0:
        return float(tensor)
    tensors[symbol := f"{tensors.stem}.{len(tensors)}"] = tensor
    return symbol


def _read_tensor(fields: Fields, materials: Any) -> Tensor:
    if not isinstance(fields.value, str):
        return torch.tensor(fields.number(), dtype=torch.float64)
    if not isinstance(tensor := materials.get(fields.value), Tensor):
        raise FormatError(f"The program needs the tensor {fields.value!r}. Give the whole compilation, not its text.")
    return tensor


_RECORDS = Records(
    {
        Tensor: Codec(_write_tensor, _read_tensor),
        CkksConfig: Codec(lambda config, _: write_config(config), lambda fields, _: read_config(fields)),
        Layout: Codec(lambda layout, _: layout.to_json(), lambda fields, _: Layout.from_json(fields)),
        dict[int, int]: Codec(
            lambda pairs, _: list(pairs.items()),
            lambda fields, _: {
                pair.entries(2, 2)[0].integer(): pair.entries()[1].integer() for pair in fields.entries()
            },
        ),
    }
)


def _name(kind: type) -> str:
    return PREFIX + ("parameters" if kind is CkksConfig else kind.__name__.lower())


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_json(item) for name, item in value.items() if item is not None}
    return [_as_json(item) for item in value] if isinstance(value, tuple | list) else value


def write(compilation: Compilation, record: object) -> None:
    """Puts a record into the program, in place of any of its kind."""
    tensors: Any = _Tensors(_name(type(record)))
    set_attribute(compilation.program.module, tensors.stem, _as_json(_RECORDS.write(type(record), record, tensors)))
    compilation.material_bindings.update(tensors)


def find(compilation: Compilation, kind: type[T]) -> T | None:
    value = get_attribute(compilation.program.module, _name(kind))
    materials: Any = compilation.material_bindings  # `_read_tensor` takes them in place of a file's reader
    return None if value is None else _RECORDS.read(kind, Fields(_as_json(value), _name(kind)), materials)


def read(compilation: Compilation, kind: type[T]) -> T:
    """Raises `PassError` if the earlier passes have not left the record."""
    if (record := find(compilation, kind)) is None:
        raise PassError(
            f"The program has no {_name(kind)}. Start from capture_model, and run the passes of "
            "default_circuit_pipeline() in their order."
        )
    return record


def attach(compilation: Compilation, data: object) -> None:
    """Keeps with the program an object that has a saved form of its own, such as an earlier stage of it."""
    compilation.material_bindings[_name(type(data))] = data


def attached(compilation: Compilation, kind: type[T]) -> T | None:
    data: T | None = compilation.material_bindings.get(_name(kind))
    return data


def without_records(program: Program) -> Program:
    bare = program.clone()
    attributes = bare.module.attributes.items()
    bare.module.attributes = {
        name: each for name, each in attributes if name in VERSIONS or not name.startswith(PREFIX)
    }
    return bare
