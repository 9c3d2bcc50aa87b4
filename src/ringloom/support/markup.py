"""Lines of text and tables, for a terminal or for a notebook. A user's names stay text in both."""

import html
import io
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """The first two columns stand to the left, and the others to the right."""

    header: tuple[str, ...]
    rows: Sequence[tuple[object, ...]]
    footer: tuple[object, ...] = ()


def as_text(parts: Sequence[str | Table]) -> str:
    return "\n".join(part if isinstance(part, str) else _text_table(part) for part in parts)


def as_html(parts: Sequence[str | Table]) -> str:
    blocks = (f"<p>{html.escape(part)}</p>" if isinstance(part, str) else _html_table(part) for part in parts)
    # The classes keep a notebook from reading what stands between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _text_table(table: Table) -> str:
    from rich import box, console, text
    from rich.table import Table as Drawn

    drawn = Drawn(box=box.SIMPLE, show_footer=bool(table.footer), show_edge=False, pad_edge=False)
    for column, title in enumerate(table.header):
        drawn.add_column(
            title, str(table.footer[column]) if table.footer else "", justify="left" if column < 2 else "right"
        )
    for row in table.rows:
        drawn.add_row(*(text.Text(str(cell)) for cell in row))
    output = io.StringIO()
    console.Console(file=output, width=240, color_system=None, force_jupyter=False).print(drawn)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _html_table(table: Table) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        styles = (f'style="text-align: {"left" if column < 2 else "right"}"' for column in range(len(cells)))
        inner = (f"<{tag} {style}>{html.escape(str(cell))}</{tag}>" for style, cell in zip(styles, cells, strict=True))
        return f"<tr>{''.join(inner)}</tr>" if cells else ""

    body = "".join(line("td", row) for row in table.rows)
    return f"<table>{line('th', table.header)}{body}{line('th', table.footer)}</table>"
