"""The saved forms of ciphertexts and keys. All that is read is checked before a kernel can see it."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringloom.ckks import state
from ringloom.ckks.keys import encryption
from ringloom.ckks.keys.evaluation import (
    KEY_ID_BYTES,
    EvaluationKeys,
    KeyName,
    KeyRequest,
    PublicKey,
    SwitchingKey,
    UnseededKey,
    is_key,
    switching_for,
)
from ringloom.ckks.keys.secret import SecretKey
from ringloom.ckks.parameters.chain import MAX_PRIMES, Chain, Level
from ringloom.ckks.parameters.config import MAX_DEPTH, CkksConfig, with_chain
from ringloom.ckks.values import Ciphertext, Content
from ringloom.rns import Residues
from ringloom.rns.sampling import SEED_BYTES, fill_uniform
from ringloom.storage import Fields, Format, Reader, Stream, Tensors, Unsuitable, open_file, read_as
from ringloom.support.arrays import Array, on_host, shown
from ringloom.support.errors import FormatError, InputError, StateError
from ringloom.support.progress import track

# These bound what a damaged file can make its reader allocate.
MAX_KEYS = 4096
MAX_BATCH = 1 << 24


def write_config(config: CkksConfig) -> dict[str, object]:
    options = {name: value for name, value in asdict(config).items() if value is not None}
    chain = {**asdict(config.chain), "levels": [level._asdict() for level in config.chain.levels]}
    return {**options, "security": config.security or "none", "chain": chain}


def read_config(fields: Fields) -> CkksConfig:
    """Holds the parameters to the security table again, whatever their writer believed."""
    options: dict[str, Any] = {name: fields[name].integer() for name in ("log_n", "max_depth", "scale_bits")}
    optional = ("first_bits", "digits", "precision_bits", "parties")
    options |= {name: fields[name].integer() for name in optional if fields[name]}
    widths = ("level_bits", "upper_bits", "lower_bits")
    options |= {name: fields[name].integers(most=MAX_DEPTH) if fields[name] else None for name in widths}
    options["security"] = None if fields["security"].value == "none" else fields["security"].integer()
    try:
        if not isinstance(fields["chain"].value, str):
            return _with_chain(_read_chain(fields["chain"]), **options)
        config = _with_derived_chain(**options)
    except InputError as error:
        raise FormatError(f"its parameters are invalid ({str(error).rstrip('.')})") from None
    if fields["chain"].hexadecimal(8) != _chain_digest(config):
        raise FormatError("it was written for other primes than its parameters give")
    return config


# Objects that are read together share one configuration, and with it its tables.
_with_chain = lru_cache(maxsize=16)(with_chain)
_with_derived_chain = lru_cache(maxsize=16)(CkksConfig)


def _read_chain(fields: Fields) -> Chain:
    levels = tuple(
        Level(level["primes"].integers(most=MAX_PRIMES), level["scale"].number(), level["specials"].integer())
        for level in fields["levels"].entries(most=MAX_PRIMES)
    )
    return Chain(fields["special_primes"].integers(most=MAX_PRIMES), levels, fields["digits"].integers(most=MAX_PRIMES))


def _chain_digest(config: CkksConfig) -> bytes:
    """What a file of format 1 holds in place of the chain."""
    digits = [digit.stop for digit in config.switching(config.depths[0]).digits]
    limbs = [len(config.basis(depth)) for depth in config.depths]
    return hashlib.sha256(repr([list(config.ring.moduli), digits, limbs]).encode()).digest()[:8]


def _primes(config: CkksConfig, basis: range) -> tuple[int, ...]:
    return config.ring.moduli[basis.start : basis.stop]


def write_polynomials(config: CkksConfig, basis: range, data: Array) -> Stream:
    """`data` is [..., limbs, N], on any device."""

    def polynomials() -> Iterator[NDArray[np.int64]]:
        return (on_host(data[index]) for index in np.ndindex(*data.shape[:-2]))

    return Stream.of_residues(math.prod(data.shape[:-2]), config.n, _primes(config, basis), polynomials)


def read_polynomials(reader: Reader, name: str, config: CkksConfig, basis: range, count: int) -> NDArray[np.int64]:
    """[count, limbs, N]. The size is held to the file's before anything is allocated."""
    polynomials = reader.residues(name, count, config.n, _primes(config, basis))
    data = np.empty((count, len(basis), config.n), np.int64)
    for target, limbs in zip(data, polynomials, strict=True):
        target[:] = limbs
    return data


def _expand(seed: bytes, config: CkksConfig, basis: range) -> NDArray[np.int64]:
    """As `Runner.uniform`, but without kernels: a file must not make its reader compile for a ring of its choice."""
    limbs = np.empty((len(basis), config.n), np.uint64)
    for limb, q in zip(limbs, _primes(config, basis), strict=True):
        fill_uniform(limb, seed, q)
        limb -= limb // np.uint64(q) * np.uint64(q)
    return limbs.view(np.int64)


def _seeds_hold(x: Ciphertext) -> bool:
    """`data` is public and mutable, so seeds replace the second component only if they still give it."""
    if x.seeds is None or x.components != 2 or len(x.seeds) != math.prod(x.batch_shape):
        return False
    pairs = zip(x.seeds, np.ndindex(*x.batch_shape), strict=True)
    return all(np.array_equal(_expand(s, x.config, x.residues.basis), on_host(x.residues.data[i][1])) for s, i in pairs)


def write_values(x: Ciphertext, tensors: Tensors, name: str) -> dict[str, object]:
    """All of a ciphertext but its parameters and key."""
    seeds = x.seeds if _seeds_hold(x) else None
    data = x.residues.data
    tensors[name] = write_polynomials(x.config, x.residues.basis, data if seeds is None else data[..., 0, :, :])
    if seeds is not None:
        tensors[f"{name}.seeds"] = Stream.of_seeds(seeds, SEED_BYTES)
    return {**asdict(x.state), "batch": x.batch_shape, "seeded": seeds is not None, **x.content._asdict()}


def read_values(fields: Fields, reader: Reader, name: str, config: CkksConfig, key_id: bytes) -> Ciphertext:
    depth = fields["depth"].integer(0, config.max_depth)
    scale = fields["scale"].number(1)
    seeded, batch = fields["seeded"].boolean(), fields["batch"].shape(MAX_BATCH)
    components = fields["components"].integer(2, 2 if seeded else 3)
    try:
        state.fresh(config, depth, scale)
    except StateError:
        fields["scale"].refuse("a scale that fits the modulus")
    content = Content(fields["real"].boolean(), fields["length"].integer(0, config.slots) if fields["length"] else None)
    basis, count, seeds = config.basis(depth), math.prod(batch), None
    data = read_polynomials(reader, name, config, basis, count * (1 if seeded else components))
    if seeded:
        seeds = reader.seeds(f"{name}.seeds", count, SEED_BYTES)
        stored, data = data, np.empty((count, 2, *data.shape[1:]), np.int64)
        for pair, first, seed in zip(data, stored, seeds, strict=True):
            pair[0], pair[1] = first, _expand(seed, config, basis)
    residues = Residues(data.reshape(*batch, components, len(basis), config.n), basis)
    found = state.State(depth, scale, components, fields["ntt"].boolean())
    return Ciphertext(config, found, residues, key_id, seeds, content=content)


def write_owner(value: Ciphertext | PublicKey | SecretKey) -> dict[str, object]:
    return {"config": write_config(value.config), "key_id": value.key_id.hex()}


def read_owner(fields: Fields) -> tuple[CkksConfig, bytes]:
    return read_config(fields["config"]), fields["key_id"].hexadecimal(KEY_ID_BYTES)


def _write_ciphertext(x: Ciphertext, tensors: Tensors) -> dict[str, object]:
    return {**write_owner(x), **write_values(x, tensors, "data")}


def _read_ciphertext(fields: Fields, reader: Reader) -> Ciphertext:
    return read_values(fields, reader, "data", *read_owner(fields))


def _write_secret(secret: SecretKey, tensors: Tensors) -> dict[str, object]:
    tensors["secret"] = Stream.of_array(on_host(secret.coefficients))
    return write_owner(secret)


def _read_secret(fields: Fields, reader: Reader) -> SecretKey:
    config, key_id = read_owner(fields)
    coefficients = reader.array("secret", "I8", (config.n,))
    if not np.isin(coefficients, (-1, 0, 1)).all():
        raise FormatError("its secret is not ternary")
    return SecretKey(config, key_id, coefficients)


def _write_public(key: PublicKey, tensors: Tensors) -> dict[str, object]:
    tensors["public"] = write_polynomials(key.config, key.basis, key.data)
    return {**write_owner(key), "depth": key.depth, "seed": key.seed.hex()}


def _read_public(fields: Fields, reader: Reader) -> PublicKey:
    config, key_id = read_owner(fields)
    depth = fields["depth"].integer(0, config.max_depth)
    data = read_polynomials(reader, "public", config, encryption.public_basis(config, depth), 1)
    return PublicKey(config, key_id, depth, data, fields["seed"].hexadecimal(SEED_BYTES))


def read_request(fields: Fields, config: CkksConfig) -> KeyRequest:
    """A list of [name, depth]."""
    depths: dict[KeyName, int] = {}
    for entry in fields.entries(most=MAX_KEYS):
        label, depth = entry.entries(2, 2)
        name = label.value if isinstance(label.value, str) else label.integer(1, config.slots - 1)
        if name in depths or not is_key(config, name):
            label.refuse("the name of a key that is not listed before")
        depths[name] = depth.integer(config.depths[0], config.depths[-1])
    request = KeyRequest.of(depths)
    request.check(config)
    return request


def _write_keys(keys: EvaluationKeys, tensors: Tensors) -> dict[str, object]:
    if len(keys.switching) > MAX_KEYS:
        raise FormatError(f"A file holds at most {MAX_KEYS} switching keys. Compose rotations from fewer.")
    fields = _write_public(keys.public, tensors)
    for name, key in keys.switching.items():
        basis = switching_for(keys.config, name, key.depth).basis
        tensors[f"key.{name}"] = write_polynomials(keys.config, basis, key.data)
        if isinstance(key, UnseededKey):
            tensors[f"key.{name}.second"] = write_polynomials(keys.config, basis, key.second)
        else:
            tensors[f"key.{name}.seeds"] = Stream.of_seeds(key.seeds, SEED_BYTES)
    return {**fields, "keys": keys.request.depths}


def _read_digits(reader: Reader, config: CkksConfig, name: KeyName, depth: int) -> Array:
    switching = switching_for(config, name, depth)
    return shown(read_polynomials(reader, f"key.{name}", config, switching.basis, len(switching.digits)))


class _DeferredKey(SwitchingKey):
    """Reads its data on first use."""

    def __init__(self, depth: int, read: Callable[[], Array], seeds: tuple[bytes, ...]) -> None:
        self.__dict__.update(depth=depth, seeds=seeds, _read=read)

    @cached_property
    def data(self) -> Array:
        data: Array = self.__dict__["_read"]()
        return data


def _reread_digits(path: str, checksum: bytes, config: CkksConfig, name: KeyName, depth: int) -> Array:
    with open_file(path) as reader:
        if reader.checksum != checksum:
            raise Unsuitable("was replaced while its keys were in use. Run again")
        return _read_digits(reader, config, name, depth)


def _read_keys(fields: Fields, reader: Reader, deferred_path: str | None = None) -> EvaluationKeys:
    public, switching = _read_public(fields, reader), dict[KeyName, SwitchingKey]()
    config = public.config
    for name, depth in track(read_request(fields["keys"], config).depths, "Reading keys"):
        if name == "relinearization" and config.parties:
            data, second = (_read_digits(reader, config, each, depth) for each in (name, f"{name}.second"))
            switching[name] = UnseededKey(depth, data, (), second)
            continue
        layout = switching_for(config, name, depth)
        seeds = reader.seeds(f"key.{name}.seeds", len(layout.digits), SEED_BYTES)
        if deferred_path is None:
            switching[name] = SwitchingKey(depth, _read_digits(reader, config, name, depth), seeds)
        else:
            # Checks the tensor's size, and reads none of it.
            reader.residues(f"key.{name}", len(layout.digits), config.n, _primes(config, layout.basis))
            read = partial(_reread_digits, deferred_path, reader.checksum, config, name, depth)
            switching[name] = _DeferredKey(depth, read, seeds)
    return EvaluationKeys(public, switching)


def load_keys_lazily(path: str | os.PathLike[str]) -> EvaluationKeys:
    """Checks the whole file, but holds a key in memory only once it is used. The file has to stay in place."""
    deferred = partial(_read_keys, deferred_path=os.path.abspath(path) if os.path.isfile(path) else None)
    with open_file(path) as reader:
        return read_as(reader, replace(EVALUATION_KEYS, read=deferred))


SECRET_KEY = Format("secret key", "SecretKey", _write_secret, _read_secret)
PUBLIC_KEY = Format("public key", "PublicKey", _write_public, _read_public)
EVALUATION_KEYS = Format("evaluation keys", "EvaluationKeys", _write_keys, _read_keys)
CIPHERTEXT = Format("ciphertext", "Ciphertext", _write_ciphertext, _read_ciphertext)


def formats() -> tuple[Format[Any], ...]:
    return SECRET_KEY, PUBLIC_KEY, EVALUATION_KEYS, CIPHERTEXT
