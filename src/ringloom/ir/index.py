"""Writes the operation index of the docs from the catalog: `python -m ringloom.ir.index > docs/operations.md`."""

from collections import defaultdict
from collections.abc import Iterable

from ringloom.ir.catalog import operation_catalog
from ringloom.ir.dialects import arith
from ringloom.ir.operations import OperationSpec

_HEADER = """\
# Operation index

Generated from the catalog by `python -m ringloom.ir.index`. Names in text start with `ringloom.`, but for `torch.call`.
In a signature, `?` marks an optional entry, `*` any number and `+` at least one. [The compiler](compiler.md) explains
roles, states and effects.
"""
_OWNERS = {
    "core": "`backend/operations/core.py` and `backend/operations/torch.py` run these.",
    "semantic": "`compile/passes/ckks/` lowers these for whole ciphertexts, and `compile/packing/` for tensors.",
    "logical": "`compile/passes/ckks/` lowers these, or in a circuit `compile/planning/`.",
    "ckks": "`ckks/state.py` holds their state equations, and `ckks/evaluators/` their arithmetic.",
    "rns": "`rns/` turns these into kernels.",
    "ntt": "`rns/` turns these into kernels.",
    "fusion": "`backend/operations/fusion.py` runs these.",
    "memory": "`backend/operations/memory.py` runs these.",
    "distributed": "`backend/operations/distributed.py` runs these.",
}


def _row(spec: OperationSpec) -> str:
    cells = (
        f"`{spec.name.removeprefix('ringloom.')}`",
        f"`{spec.signature}`",
        ", ".join(f"`{name}`" for name in spec.attributes),
        spec.equation,
        ", ".join(str(effect.name).lower() for effect in spec.effects),
    )
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def operation_index(specs: Iterable[OperationSpec]) -> str:
    """The Markdown page for those of the operations that are ringloom's own."""
    families: dict[str, list[OperationSpec]] = defaultdict(list)
    for spec in specs:
        prefix, _, rest = spec.name.partition(".")
        if prefix in ("ringloom", "torch"):
            family = rest.partition(".")[0]
            families[family if family in _OWNERS else "core"].append(spec)
    table = "| Operation | Signature | Attributes | Meaning | Effects |\n|---|---|---|---|---|"
    sections = [
        "\n".join((f"## {family}\n\n{owner}\n\n{table}", *map(_row, families[family]))) + "\n"
        for family, owner in _OWNERS.items()
    ]
    scalar = ", ".join(f"`{name.removeprefix('arith.')}`" for name in sorted(arith.OPERATION_NAMES))
    upstream = (
        "## Upstream\n\n`func.func`, `func.call`, `scf.for`, `scf.if` and `scf.while` run as MLIR defines them.\n"
        f"So do these of `arith`, on `index`, integers of up to 64 bits and `f64`: {scalar}.\n"
    )
    return "\n".join((_HEADER, *sections, upstream))


if __name__ == "__main__":
    print(operation_index(operation_catalog().values()), end="")
