"""`load` and `from_bytes`, over the saved forms of every kind of file.

The kinds of file:

- `secret key`. Fields: `config`, `key_id`. Tensors: `secret`: N coefficients as `I8`.
- `public key`. Fields: `config`, `key_id`, `depth`, `seed`. Tensors: `public`.
- `evaluation keys`. Fields: those of the public key; `keys`, a list of [name or shift, depth]. Tensors: `public`;
  `key.NAME` and `key.NAME.seeds`, a row for each digit. The relinearization key of several parties has
  `key.NAME.second` in place of seeds. From version 5 on, `from_sparse.SHIFT` names a bootstrap's small key, whose
  limbs are those of Q and the last special primes: as many as the last level uses, and one more.
- `ciphertext`. Fields: `config`, `key_id`; its state: `depth`, `scale`, `components`, `ntt`, `batch`, `seeded`, `real`,
  `length`. Tensors: `data`; `data.seeds` if seeded.
- `encrypted tensor`. Fields: `config`, `key_id`, `interface`, `role`, `position`, `steps`, `shape`; `chunks`, rows of
  states; for a guarded result `evidence`, with a `layout` and `chunks`. Tensors: `ROW.COLUMN`; `ROW.COLUMN.seeds` if
  seeded; `evidence.ROW.COLUMN`. From version 5 on, the copies of a row's evidence may differ, and their mean counts.
- `encrypted tensors`. Fields: `structure`; `tensors`, a list of the above. Tensors: as above, after `INDEX.`.
- `interface`. Fields: `config`, `keys`, `inputs`, `outputs`, `structure`, `row_inputs`, `steps`, `columns`, `guarded`.
  Tensors: ranges and units, named by the fields.
- `client`, `encryptor`. Fields: `interface`, `key`. Tensors: those of both. A client has `answered` as a party does.
- `group`. Fields: `group`, which is its name; `interface`, `key`. Tensors: those of both.
- `party`. Fields: `group`, `index`, `interface`; whether it `must_commit`; digests of the `commitments` and of the
  first messages (`transcript`) that it answered, and of its group's `public_key`; the count `answered`. Tensors:
  `seed`; `answered`, a position and a digest for each result.
- `commitment`. Fields: `group`, `index`, `digest`.
- `first message`. Fields: `group`, `index`, `interface`. Tensors: `part.public`; `part.NAME` for each key; `part.h0`
  and `part.h1` for the relinearization key.
- `second message`. Fields: `group`, `index`, `config`, `transcript`, `depths`. Tensors: `part.b`, if there is a
  relinearization key.
- `decryption share`. Fields: `group`, `index`, `config`, `key_id`, `depths`. Tensors: `names`, a digest for each
  ciphertext; `part.NUMBER`.
- `circuit`. Fields: `interface`, `report`, `program`, `materials`, `reference`, `plan`, and the layout of its `guard`.
  Tensors: program text as UTF-8, and weights, named by the fields.

Materials are the data that a program names. Each is a list of its kind and the names of its tensors:

- `tensor`: `values`.
- `linear map`: its shapes and gain, and for each block its axes, settings, weights and the factors of its rows and
  columns.
- `diagonals by formula`: first `terms`, a row for each product, and `values`, the ciphertexts and steps of each
  diagonal. Then the tensors of a linear map, its two `layouts` as text, and `runs`: the period, and how many
  neighbouring slots are equal.
- `diagonals`: `terms`, and the diagonals themselves in `values`, or in `values` and `codes`. Earlier circuits have
  these.

The tensors of a map are named by a digest of their content, and several materials may name the same one, also in
another shape (`NAME as 8 49`). So a circuit's program, plan and reference hold each weight tensor once, in the model's
own precision. The reader checks that every block fits its axes, that every index is in range and that every weight is
finite.

A reader refuses a file past these limits:

- Header: 16 MiB, about 50,000 ciphertexts.
- Switching keys in a file or an interface: 4,096.
- Keys that an interface may ask for: 64 GiB.
- Elements, and slots, of one input or result in an interface: 2^28.
- Slots on either side of a linear map: 2^28.
- Primes in one set of parameters: 2,048.
- Ciphertexts in one batch: 2^24.
- Nesting of fields; members of one list or object: 64; 2^18.

Earlier files keep working through each kind of change:

- Cost models, kernels or the planner's choice of primes. A file lists its primes, but one of version 1 lists the
  arguments of `CkksConfig`, whose derivation is frozen and reads no cost model.
- A report or an interface gains a field. A file that lacks the field reads as its default. The field states the
  version in which it came, and a file of an earlier version that has it is refused.
- The content of an interface grows. Encrypted tensors name their interface by a digest. A new field enters that digest
  only where it differs from its default.
- An operation changes. Program text states its `ringloom.dialect_version`. Reading it applies each step in
  `ir/migration.py` from that version on.

`tests/storage/samples*` hold a small sample of each kind, in each version, with and without bootstrapping. Those of
several parties are in `tests/parties/samples*`.
"""

import os
from importlib import import_module
from typing import Any

from ringloom.client.saved.warnings import with_warnings
from ringloom.storage import Format, Reader, open_bytes, open_file, read_as
from ringloom.support.errors import InputError
from ringloom.support.installation import naming_what_to_install

# From the lightest to import to the heaviest, so that a client's files never load the compiler.
_LAYERS = ("ckks", "client", "compile", "circuit")


def formats(kind: str | None = None) -> list[Format[Any]]:
    """All of them, or enough to hold that kind."""
    found: list[Format[Any]] = []
    for layer in _LAYERS:
        with naming_what_to_install("Reading this kind of file"):
            found += import_module(f"ringloom.{layer}.saved").formats()
        if any(form.kind == kind for form in found):
            break
    return found


def read_any(reader: Reader) -> Any:
    return read_as(reader, *formats(reader.kind))


def load(path: str | os.PathLike[str]) -> Any:
    """The object that `save` wrote to `path`.

    The file need not be trusted: no code in it runs. One that is damaged or of a later version raises `FormatError`.
    One with a secret key raises `SecurityError` if it is another user's, or open to other users.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load takes a path, not {type(path).__name__}. For bytes, use from_bytes.")
    with open_file(path) as reader:
        return with_warnings(read_any(reader))


def from_bytes(data: bytes | bytearray | memoryview) -> Any:
    """The object that `to_bytes` turned into `data`, with the same checks as `load`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"from_bytes takes bytes, not {type(data).__name__}. For a file, use load.")
    with open_bytes(bytes(data)) as reader:
        return with_warnings(read_any(reader))
