"""Checks the structure of a module: xDSL's own rules, and that each value is defined before it is used."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, Region, SSAValue

from ringloom.ir.locations import describe
from ringloom.support.errors import FormatError


def verify_module(module: ModuleOp) -> None:
    """Raises `FormatError` with the operation at fault and the cause."""
    _verify_region(module.body, set())
    _verify_alone(module)


def _verify_region(region: Region, visible: set[SSAValue]) -> None:
    defined: list[SSAValue] = []
    if region.first_block is not region.last_block:
        # Blocks may stand in any order, so across them only the scope is checked.
        defined = [value for block in region.blocks for op in block.ops for value in op.results]
    defined += [argument for block in region.blocks for argument in block.args]
    visible.update(defined)
    for block in region.blocks:
        for op in block.ops:
            if not visible.issuperset(op.operands):
                position = next(i for i, operand in enumerate(op.operands) if operand not in visible)
                raise FormatError(f"{describe(op)}: operand {position} is not defined before its use")
            for nested in op.regions:
                _verify_region(nested, visible)
            _verify_alone(op)
            visible.update(op.results)
            defined += op.results
    visible.difference_update(defined)


def _verify_alone(op: Operation) -> None:
    try:
        for region in op.regions:
            for block in region.blocks:
                if block.is_empty:
                    block.verify()
        op.verify(verify_nested_ops=False)
    except Exception as error:  # Upstream verifiers raise many kinds on a malformed operation.
        cause = str(error).strip().partition("\n")[0] or "it breaks the rules of its dialect"
        cause = f"it lacks {cause}" if isinstance(error, KeyError) else cause
        raise FormatError(f"{describe(op)}: {cause}") from None
