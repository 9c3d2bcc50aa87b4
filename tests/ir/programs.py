"""Short program texts, and a toy workspace to run them in."""

from functools import cache

import ringloom as rl
from ringloom.ir import Program, operation_name

CONFIG = rl.CkksConfig(log_n=5, max_depth=6, security=None)
ALIASES = """\
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>
!p = !ringloom.plaintext<{}>
!fresh = !ringloom.encrypted<{depth = 0, components = 2}>
"""
VERSIONS = 'ringloom.schema_version = "1", ringloom.dialect_version = "0.1"'


def module(functions, attributes=VERSIONS):
    return Program.parse(f"{ALIASES}builtin.module attributes {{{attributes}}} {{\n{functions}\n}}")


def main(signature, body, attributes=VERSIONS):
    return module(f"func.func @main{signature} {{\n{body}\n}}", attributes)


def names(program):
    """The operations' names without the prefix, in order."""
    return [operation_name(op).removeprefix("ringloom.") for op in program.walk()]


@cache
def secret_and_keys():
    secret = rl.SecretKey.generate(CONFIG)
    return secret, secret.evaluation_keys(rotations=range(1, CONFIG.slots), conjugation=True)


def toy_workspace(**entries):
    keys = secret_and_keys()[1]
    return {"engine": rl.CkksEngine(CONFIG), "evaluation_keys": keys, "public_key": keys.public, **entries}
