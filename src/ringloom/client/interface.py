"""All that a client has to know of a circuit. It holds no weights and no calibration sample."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ringloom.ckks import CkksConfig, KeyRequest, SecretKey, noise
from ringloom.ckks.keys.flooding import hiding_factor, shared_elements
from ringloom.ckks.layout import Floats, Layout
from ringloom.client import listing
from ringloom.client.choices import Choice
from ringloom.client.columns import Column
from ringloom.client.identity import digest
from ringloom.rns import sampling
from ringloom.storage import Saveable
from ringloom.support.arrays import Array, DType, dtype_name, for_user, on_host, showing_tensors
from ringloom.support.errors import SecurityError
from ringloom.support.markup import Table, as_html
from ringloom.support.trees import Structure

if TYPE_CHECKING:
    from ringloom.client.client import Client
    from ringloom.client.parties.party import Party


@showing_tensors
@dataclass(frozen=True, eq=False)
class Input:
    """One input, accepted when low <= x <= high. The program takes x / unit.

    `low`, `high` and `unit` are float64 and broadcast against `shape`. An encrypted input is packed by `layout` and
    encrypted at `depth`, at that depth's own scale. A public one has no layout. One from `kwargs` has a `name`.
    If it `is_mask`, the user gives zeros and very low numbers, which become ones and zeros.
    """

    shape: tuple[int, ...]
    dtype: DType
    low: Array
    high: Array
    unit: Array
    layout: Layout | None
    depth: int = 0
    name: str | None = field(default=None, metadata={"since": 2})
    is_mask: bool = field(default=False, metadata={"since": 2})

    @property
    def public(self) -> bool:
        return self.layout is None


@showing_tensors
@dataclass(frozen=True, eq=False)
class Output:
    """One returned tensor: the program's result, unpacked by `layout`, times `unit`.

    In the program's units, no slot exceeds `bound` and no slot's noise exceeds `noise`; both are powers of two.
    `decrypt`, or else each party, adds Gaussian noise of deviation `flooding`. `feeds` is the input that accepts it.
    With a `choice` the user gets indices, and the last axis of `shape` has their marks. `names` head a table's columns.
    A whole number gets uniform noise within ±`blur` in the user's units, from the server or else from the parties.
    """

    shape: tuple[int, ...]
    dtype: DType
    unit: Array
    layout: Layout
    bound: float
    noise: float
    flooding: float = 0.0
    feeds: int | None = None
    choice: Choice | None = field(default=None, metadata={"since": 2})
    names: tuple[str, ...] = field(default=(), metadata={"since": 2})
    blur: float = field(default=0.0, metadata={"since": 3})

    @property
    def slot_blur(self) -> Floats:
        """The blur of each element in the program's units."""
        return np.asarray(self.blur / on_host(self.unit))


@dataclass(frozen=True, eq=False, repr=False)
class Interface(Saveable):
    """What a client needs to make keys for a circuit, encrypt its inputs and decrypt its results.

    It shows shapes, ranges, rotations and the rough sizes of results to whoever has it, and no weights.
    """

    config: CkksConfig
    keys: KeyRequest
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    structure: Structure
    row_inputs: tuple[int, ...] = ()
    """The inputs whose first axis holds independent rows. All outputs then have those rows too."""
    steps: int = 0
    """How often an output may be fed back."""
    columns: tuple[Column, ...] = field(default=(), metadata={"since": 2})
    """The columns, if the circuit takes a table. Its `inputs` are then the parts of that table's encoding."""
    guarded: bool = field(default=False, metadata={"since": 3})
    """Whether every result has to bring the guard's evidence. Where this is not set, a result still may."""

    @property
    def ranges(self) -> dict[int, tuple[Array, Array]]:
        """The lowest and highest values that each input may hold, by position."""
        return {
            position: (for_user(on_host(spec.low).copy()), for_user(on_host(spec.high).copy()))
            for position, spec in enumerate(self.inputs)
        }

    @property
    def names(self) -> tuple[str | None, ...]:
        """The name of each input, by position. An input that was not given in `kwargs` has None."""
        return tuple(spec.name for spec in self.inputs)

    @property
    def encrypted_positions(self) -> tuple[int, ...]:
        """The positions of the inputs that the client encrypts: all but the public ones."""
        return tuple(position for position, spec in enumerate(self.inputs) if not spec.public)

    @property
    def parties(self) -> int:
        """How many hold the secret together. It is 1 for a circuit with a client."""
        return self.config.holders

    @cached_property
    def identity(self) -> bytes:
        """A digest of the content, which encrypted tensors carry."""
        return digest(self)

    @property
    def floods(self) -> bool:
        """Whether decryption adds noise to any result, and so has a budget."""
        return any(spec.flooding for spec in self.outputs)

    def floods_enough(self) -> bool:
        """Whether decrypted results may be shown to the server.

        They may if the noise that decryption adds to each drowns both the result's stated noise and the least noise
        that any ciphertext has.
        """
        config, elements = self.config, sum(math.prod(spec.shape) for spec in self.outputs)
        least = noise.fresh(config) / config.scale
        if config.parties:
            elements = shared_elements(config, sum(spec.layout.count for spec in self.outputs))
            least = max(least, noise.rounding(config) / config.scale)
        factor = hiding_factor(elements)
        # The stated noise was rounded up to a power of two.
        return all(spec.flooding >= factor * max(spec.noise / 2, least) for spec in self.outputs)

    def new_client(self, allow_insecure: bool = False) -> Client:
        """A client with a fresh secret key.

        An interface comes from the server, so one with toy parameters is refused unless `allow_insecure` is set.
        """
        from ringloom.client.client import Client

        self._check_security(allow_insecure)
        return Client(self, SecretKey.generate(self.config))

    def new_party(self, index: int, *, group: str, allow_insecure: bool = False) -> Party:
        """Party number `index`, from 0, with a fresh share of the secret. The circuit is one built with `parties`.

        All parties give the same name as `group`. `allow_insecure` is that of `new_client`.
        """
        from ringloom.client.ledger import Ledger
        from ringloom.client.parties.party import Party

        self._check_security(allow_insecure)
        return Party(self, index, group, sampling.fresh_seed(), Ledger())

    def _check_security(self, allow_insecure: bool) -> None:
        if self.config.security is None and not allow_insecure:
            raise SecurityError(
                "This interface was built with security=None, and data encrypted for it is not safe. "
                "Ask for one built with security=128, or pass allow_insecure=True for a test."
            )

    def _repr_html_(self) -> str:
        def span(spec: Input) -> str:
            return f"{on_host(spec.low).min():.4g} to {on_host(spec.high).max():.4g}"

        tensors: list[tuple[object, ...]] = [
            (x.name or f"input {at}", "public" if x.public else "encrypted", x.shape, dtype_name(x.dtype), span(x))
            for at, x in enumerate(() if self.columns else self.inputs)
        ]
        tensors += [(x.name, "encrypted", "column", x.dtype, listing.of_column(x)) for x in self.columns]
        for at, y in enumerate(self.outputs):
            shape = y.shape[:-1] if y.choice else y.shape
            tensors.append((f"result {at}", "encrypted", shape, dtype_name(y.dtype), listing.of_result(y)))
        keys = f"{len(self.keys.depths)} keys of {self.keys.saved_bytes(self.config) / 1e6:,.1f} MB in all"
        return as_html([repr(self.config), Table(("Name", "Sent", "Shape", "Type", "Values"), tensors), keys])

    def __repr__(self) -> str:
        inputs = ", ".join(f"{'public ' * x.public}{f'{x.name}=' if x.name else ''}{x.shape}" for x in self.inputs)
        return f"Interface({inputs} -> {', '.join(str(spec.shape) for spec in self.outputs)}; {self.config!r})"
