"""Public tensors, laid out in slots while the program runs."""

import json
from collections.abc import Iterator

from xdsl.ir import Operation

from ringloom.ckks.layout import Layout
from ringloom.ir.attributes import get_attribute
from ringloom.ir.descriptors import load_json
from ringloom.ir.operations import define_operation, specs_among
from ringloom.storage.fields import Fields
from ringloom.support.errors import FormatError


def layout_text(layout: Layout) -> str:
    return json.dumps(layout.to_json(), separators=(",", ":"))


def layout_of(op: Operation) -> Layout:
    return Layout.from_json(Fields(load_json(get_attribute(op, "layout")), "layout"))


def _check_layout(op: Operation) -> Iterator[str]:
    try:
        count = layout_of(op).count
    except FormatError as error:
        yield str(error)
    else:
        if count != len(op.results):
            yield f"has {len(op.results)} results, but its layout has {count} parts"


Pack = define_operation(
    "ringloom.logical.pack",
    "message -> message+",
    "The tensor, broadcast to the shape of the JSON `layout`, as one period of the slots of each of its ciphertexts.",
    attributes={"layout": str},
    check=_check_layout,
)

OPERATION_SPECS = specs_among(globals())
