"""The side of a circuit that holds the data: `Client` with the secret key, and `Encryptor` without."""

from __future__ import annotations

import hmac
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import Ciphertext, EvaluationKeys, PublicKey, SecretKey
from ringloom.ckks.keys.encryption import require_room
from ringloom.ckks.keys.flooding import coefficient_deviation, mask_name
from ringloom.ckks.layout import Floats
from ringloom.client import decryption, identity, row_flags, tensors, validity
from ringloom.client.admission import admit, warn
from ringloom.client.decryption import Packed
from ringloom.client.encrypted import EncryptedTensor, joined
from ringloom.client.ledger import Ledger, LedgerKeeper, entry_of
from ringloom.client.names import position_of
from ringloom.storage import Saveable
from ringloom.support.arrays import on_host
from ringloom.support.errors import InputError, KeyMismatchError, SecurityError
from ringloom.support.memory import reports_exhaustion
from ringloom.support.progress import track
from ringloom.support.trees import leaves

if TYPE_CHECKING:
    from ringloom.client.interface import Interface

# A call of so many runs gets advice, if a larger example would save at least this factor.
_MANY_RUNS = 100
_WORTH_A_BUILD = 8


def encrypt_inputs(
    interface: Interface,
    key: SecretKey | PublicKey,
    values: tuple[object, ...],
    chosen: int | str | None,
    invalid: validity.Invalid,
) -> Any:
    positions, names = interface.encrypted_positions, interface.names
    if chosen is not None:
        only = position_of(names, chosen, "input=") if isinstance(chosen, str) else chosen
        if only not in positions:
            public = "public: the server takes it in the clear" if only in range(len(interface.inputs)) else "unknown"
            raise InputError(f"Input {chosen!r} is {public}. The encrypted inputs are {list(positions)}.")
        positions = (only,)
    inputs, refused = admit(interface, values, invalid, positions)
    flags = () if refused is None else row_flags.encrypt(interface, key, refused)
    return encrypt_admitted(interface, key, inputs, flags)


def encrypt_admitted(
    interface: Interface, key: SecretKey | PublicKey, inputs: Mapping[int, Floats], flags: tuple[Ciphertext, ...] = ()
) -> Any:
    """Each input with rows gets the `flags`, as it may reach the server without the others."""
    checked = {position: tensors.to_chunks(interface, position, x) for position, x in inputs.items()}
    encrypted = []
    for position, chunks in checked.items():
        spec, slots = interface.inputs[position], interface.config.slots
        assert spec.layout is not None
        require_room(interface.config, spec.depth, len(chunks) * spec.layout.count)
        ciphertexts = tuple(
            tuple(key.encrypt(part, depth=spec.depth) for part in spec.layout.pack(chunk, slots))
            for chunk in track(chunks, "Encrypting")
        )
        shape, own = inputs[position].shape, flags if position in interface.row_inputs else ()
        encrypted.append(EncryptedTensor(shape, ciphertexts, interface.identity, "input", position, row_flags=own))
    _advise_on_rows(interface, encrypted)
    if interface.columns:
        return joined(interface, encrypted)
    return encrypted[0] if len(encrypted) == 1 else tuple(encrypted)


def _advise_on_rows(interface: Interface, encrypted: Sequence[EncryptedTensor]) -> None:
    runs = max(len(x.chunks) for x in encrypted)
    layouts = [layout.entries for x in encrypted if (layout := interface.inputs[x.position].layout)]
    filled = sum(math.prod(x.shape) for x in layouts) / (sum(x.count for x in layouts) * interface.config.slots)
    if runs >= _MANY_RUNS and (saving := min(runs, int(1 / filled))) >= _WORTH_A_BUILD:
        size = tensors.rows_of_chunk(interface)
        warn(
            f"These rows take {runs:,} runs of a circuit that was built for {size} at a time. With an example of "
            f"{size * runs:,} rows they would share ciphertexts: up to {saving:,} times less to send and to compute."
        )


def _check_parameters(interface: Interface, key: SecretKey | PublicKey) -> None:
    if key.config != interface.config:
        raise KeyMismatchError(f"This key is for {key.config}, but the interface has {interface.config}.")


@dataclass(frozen=True, eq=False)
class Encryptor(Saveable):
    """Encrypts inputs with a client's public key, for people who contribute data that only that client may read."""

    interface: Interface
    public_key: PublicKey

    def __post_init__(self) -> None:
        _check_parameters(self.interface, self.public_key)

    @property
    def fingerprint(self) -> str:
        """A digest of the interface and the public key. Encrypt only if the key's owner states the same one."""
        return identity.fingerprint(self.interface, identity.key_digest(self.public_key))

    @reports_exhaustion
    def encrypt(self, *inputs: object, input: int | str | None = None, invalid: validity.Invalid = "raise") -> Any:
        """Encrypts inputs for the client. It takes, returns and raises what `Client.encrypt` does."""
        return encrypt_inputs(self.interface, self.public_key, inputs, input, invalid)


def _mask_names(packed: Packed) -> list[bytes]:
    return [mask_name(x, coefficient_deviation(x.config, x.scale, packed.flooding)) for x in packed.ciphertexts]


class Client(LedgerKeeper, Saveable):
    """Holds the secret key: it encrypts inputs, decrypts results, and makes the keys that a server needs.

    With `shareable=True` it counts the results that it decrypts, in its file if it was saved or loaded. So keep one
    file for such a client, and never go back to an older copy. `to_bytes` gives such a copy.
    """

    _kind = "client"
    _way_out = "Make a new client, and encrypt the inputs with that."

    def __init__(
        self, interface: Interface, secret: SecretKey, ledger: Ledger | None = None, file: str | None = None
    ) -> None:
        _check_parameters(interface, secret)
        super().__init__(ledger or Ledger(), file)
        self.interface = interface
        self.secret = secret
        # At most one entry. `setdefault` is atomic, so threads that race to make the keys all get the same ones.
        self._keys: dict[None, EvaluationKeys] = {}

    @property
    def evaluation_keys(self) -> EvaluationKeys:
        """Exactly the keys that the circuit uses, made on first use. They reveal no secret: give them to the server."""
        if not self._keys:
            self._keys.setdefault(None, self.secret.keys_for(self.interface.keys))
        return self._keys[None]

    def encryptor(self) -> Encryptor:
        """An `Encryptor` with a public key, with which others can encrypt inputs for this client.

        It is the same each time, so its `fingerprint` can be stated again.
        """
        return Encryptor(self.interface, self.secret.public_key())

    @reports_exhaustion
    def encrypt(self, *inputs: object, input: int | str | None = None, invalid: validity.Invalid = "raise") -> Any:
        """Encrypts all the inputs that are not public, or just the one whose position or name is `input`.

        It takes tensors, NumPy arrays and nested lists, and returns one `EncryptedTensor`, or a tuple for several.
        A circuit with `interface.columns` takes one table, whose columns are matched by name if it has names.
        Named inputs come in one mapping, in any order; it may hold the public ones too, which are left out.
        A wrong shape, NaN, infinity or a value outside `interface.ranges` raises `InputError`.

        With `invalid="nan"`, a row that is refused costs only itself, if the rows are independent. A warning counts
        such rows, accepted ones stand in for them, and `decrypt` treats them as it does those that the guard flags.
        The server sees that the option was used, and not whether any row was refused.
        """
        return encrypt_inputs(self.interface, self.secret, inputs, input, invalid)

    @reports_exhaustion
    def decrypt(self, result: Any, invalid: validity.Invalid = "raise", *, numpy: bool = False) -> Any:
        """Decrypts what the server returned, whole or in part, into tensors of the same structure.

        Raises `KeyMismatchError` for another client's result, and `DecryptionError` for rows that `encrypt` refused,
        that the guard flags or that lie far beyond their bounds. With `invalid="nan"` those rows come as NaN, and
        whole numbers as floats.
        With `numpy`, or where PyTorch is not installed, the results are NumPy arrays. String labels always are.
        Keep the values from the server, unless the circuit was built with `shareable=True`. Always keep that error
        and those NaNs from it: flooding does not cover them. The 1,025th shareable result raises `SecurityError`.
        One that was decrypted before gives the same values, and costs nothing.
        """
        interface = self.interface
        validity.check_option(invalid)
        checked = [decryption.check_result(interface, self.secret.key_id, "this client", y) for y in leaves(result)]
        if flooded := [each for y in checked for each in decryption.values_of(interface, y) if each.flooding]:
            self._enter(Ledger(frozenset(entry_of(each.position, _mask_names(each)) for each in flooded)))
        return decryption.decrypt(interface, self._slots_of, result, invalid, numpy)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the client with mode 0600. That of a shareable circuit keeps the file up to date from then on.

        Without `force`, it replaces no file, and no file replaces it.
        """
        if self.interface.floods:
            super().save(path, force=force)
        else:
            Saveable.save(self, path, force=force)

    def _slots_of(self, packed: Packed) -> list[NDArray[np.complex128]]:
        if not packed.flooding:
            return [self.secret.slots_of(x) for x in packed.ciphertexts]
        named = zip(packed.ciphertexts, _mask_names(packed), strict=True)
        return [self.secret.slots_of(x, packed.flooding, name + packed.form) for x, name in named]

    def _has_secret_of(self, other: Self) -> bool:
        return hmac.compare_digest(*(on_host(each.secret.coefficients).tobytes() for each in (self, other)))

    def __repr__(self) -> str:
        return f"Client({self.interface!r}, key_id={self.secret.key_id.hex()})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SecurityError(
            "A Client holds a secret key, and is neither pickled nor copied. Use save() and ringloom.load()."
        )
