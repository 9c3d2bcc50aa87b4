"""A toy ring with its keys, and the short ways from a function to an executable."""

from functools import cache
from types import SimpleNamespace

import torch

import ringloom as rl
from ringloom import compile as fc
from ringloom.backend import OperationBackend
from ringloom.ir import Program

SHIFTS = (1, 2, 3, 5, -1, -4)


@cache
def ring(log_n=6, max_depth=5, digits=3):
    config = rl.CkksConfig(log_n, max_depth, 40, None, digits=digits)
    secret = rl.SecretKey.generate(config)
    keys = secret.evaluation_keys(rotations=SHIFTS, conjugation=True)
    return SimpleNamespace(config=config, secret=secret, keys=keys, engine=rl.CkksEngine(config, keys=keys))


def values(seed=0, *batch, toy=None):
    slots = (toy or ring()).config.slots
    return torch.rand(*batch, slots, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def encrypted(seed=0, *batch, toy=None, **state):
    return (toy or ring()).secret.encrypt(values(seed, *batch, toy=toy), **state)


def lowered(function, *arguments, without=(), backend=None):
    pipeline = fc.default_lower_and_fuse_pipeline(backend)
    for name in without:
        pipeline = pipeline.replace(name)
    return pipeline.run(fc.capture_eager(function, *arguments))


def linked(function, *arguments, without=(), backend=None):
    backend = backend or OperationBackend()
    return backend.link(lowered(function, *arguments, without=without, backend=backend))


def parsed(text, **materials):
    """A compilation of text in which FRESH stands for the type of a fresh ciphertext, and CT for an open one."""
    config = ring().config
    fresh = f'!ringloom.encrypted<{{depth = 0, scale = {config.scale!r}, components = 2, domain = "ntt"}}>'
    program = Program.parse(text.replace("FRESH", fresh).replace("CT", "!ringloom.encrypted<{}>"))
    return fc.Compilation(program, fc.CompileWorkspace({rl.CkksConfig: config}), material_bindings=materials)


def names(subject):
    return [op.name.removeprefix("ringloom.") for op in getattr(subject, "program", subject).walk()]


def assert_same_bits(a, b):
    assert a.state == b.state
    assert torch.equal(a.data, b.data)


def assert_decrypts_to(x, expected, tolerance=1e-6, toy=None):
    torch.testing.assert_close((toy or ring()).secret.decrypt(x), expected, rtol=0, atol=tolerance)
