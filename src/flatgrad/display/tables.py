"""Rows of text as aligned columns or as HTML. The first row holds the headings."""

from collections.abc import Container, Sequence
from html import escape

TextRows = Sequence[Sequence[str]]


def text_table(rows: TextRows, numeric: Container[int] = ()) -> str:
    """The columns whose index is in `numeric` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = (text.rjust(widths[i]) if i in numeric else text.ljust(widths[i]) for i, text in enumerate(row))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def html_cells(tag: str, row: Sequence[str], numeric: Container[int] = ()) -> str:
    """One row's cells. Styles are inline and the class keeps MathJax from reading "$x$", both for notebooks."""
    return "".join(
        f'<{tag} class="tex2jax_ignore mathjax_ignore" '
        f'style="text-align:{"right" if i in numeric else "left"};white-space:nowrap">{escape(text)}</{tag}>'
        for i, text in enumerate(row)
    )


def html_table(rows: TextRows, numeric: Container[int] = ()) -> str:
    body = "".join(f"<tr>{html_cells('td', row, numeric)}</tr>" for row in rows[1:])
    return f"<table><thead><tr>{html_cells('th', rows[0], numeric)}</tr></thead><tbody>{body}</tbody></table>"
