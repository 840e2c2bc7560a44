"""Networks and histories as text and as HTML."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from flatgrad.layers.base import Layer, Vertex, Wrapper

if TYPE_CHECKING:
    from flatgrad.network.base import Network
    from flatgrad.network.callback import History

HEADINGS = ("Name", "Type", "Inputs", "Output shape", "Parameters", "Updater")


def _kind(vertex: Vertex) -> str:
    return f"{type(vertex).__name__}({_kind(vertex.layer)})" if isinstance(vertex, Wrapper) else type(vertex).__name__


def layer_rows(net: Network) -> list[tuple[str, ...]]:
    """One row of `HEADINGS` per vertex."""
    rows: list[tuple[str, ...]] = []
    for name, node in net.graph.nodes.items():
        alias = getattr(node.vertex, "name", None)
        trained = [param.spec for param in node.params if not (param.spec.frozen or param.spec.self_updating)]
        rules = {type(node.core.rule_for(spec)).__name__: None for spec in trained if isinstance(node.core, Layer)}
        title = name if alias in (None, name) else f"{name} ({alias})"
        count = sum(param.spec.size for param in node.params)
        rows.append(
            (title, _kind(node.vertex), ", ".join(node.inputs), str(net.shape_of(name)), f"{count:,}", ", ".join(rules))
        )
    return rows


def _totals(net: Network) -> str:
    frozen = sum(param.spec.size for param in net.graph.params if param.spec.frozen)
    return f"{net.n_params:,} {net.dtype} parameters" + (f", of which {frozen:,} are frozen" if frozen else "")


def summary(net: Network) -> str:
    rows = [
        HEADINGS,
        *((name, "(input)", "", str(net.shape_of(name)), "", "") for name in net.graph.inputs),
        *layer_rows(net),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [">" if heading == "Parameters" else "<" for heading in HEADINGS]
    lines = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([*lines, _totals(net)])


def network_html(net: Network) -> str:
    return f"<pre>{escape(summary(net))}</pre>"


def history_html(history: History) -> str:
    return f"<pre>{escape(repr(history))}</pre>"
