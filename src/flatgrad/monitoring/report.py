"""One HTML page about a model, which needs no other file, no network and no script."""

import os
from collections.abc import Mapping
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.display.charts import GREY, MAX_LINES, Series, chart, draw_lines, shortened
from flatgrad.display.tables import html_table
from flatgrad.errors import ConfigurationError
from flatgrad.formats.streams import writing
from flatgrad.metrics.results import Classification, Evaluation, Regression, format_number
from flatgrad.monitoring.curves import Curve, Curves
from flatgrad.monitoring.evaluation import evaluate
from flatgrad.monitoring.findings import findings_html
from flatgrad.network.history import History, history_chart
from flatgrad.network.network import Network
from flatgrad.network.summary import network_html
from flatgrad.tables.answers.findings import FINDINGS, is_ensemble

_MAX_MATRIX_CLASSES = 30
_MAX_MISTAKES = 20
_MAX_RESIDUAL_CHARTS = 6
_MAX_DOTS = 1000
_NOT_RECORDED = "<p>None were recorded. To get them, train with the callback <code>UpdateRatios</code>.</p>"
_HELD_OUT = {
    True: "This data was held out from training.",
    False: "This is the training data. It is not held out, so the model will do worse on new data.",
    None: "These figures hold for new data only if this data was held out from training.",
}
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
<p>{subtitle}</p>
{sections}
</body>
</html>
"""


def write_report(
    net: Network,
    path: str | os.PathLike[str],
    x: Any = None,
    y: Any = None,
    *,
    evaluation: Evaluation | Mapping[str, Evaluation] | None = None,
    history: History | None = None,
    title: str = "Model report",
    held_out: bool | None = None,
    **options: Any,
) -> Path:
    """Write a page with the network, its training curves and, given data, its evaluation. Needs the extra "report".

    Args:
        x, y, options: Data for `evaluate`, with its keyword arguments.
        evaluation: A result of `evaluate` to show, in place of data.
        history: Gives the score curves if the network was trained without `UpdateRatios`.
        held_out: Whether the data was kept out of training, if that is known. The page says so.
    """
    if x is not None and evaluation is None:
        evaluation = evaluate(net, x, y, **options)
    elif x is not None or y is not None or options:
        raise ConfigurationError("Give write_report either x, with y and the options of evaluate, or an evaluation.")
    curves = Curves.of(net)
    sections = {
        "Network": network_html(net),
        "Scores": _scores(curves, history),
        "Update-to-parameter ratios": _ratios(net, curves),
    }
    found = FINDINGS.of(net)
    validation = {"Validation": findings_html(found)} if found and found.rows else {}
    sections = validation | sections
    if is_ensemble(net):  # it has no curves of its own, and hundreds of layers
        sections = validation
        sections["Network"] = f"<details><summary>An ensemble</summary>{network_html(net)}</details>"
    if isinstance(evaluation, Mapping):
        sections |= {f"Evaluation of {name}": _evaluation(result) for name, result in evaluation.items()}
    elif evaluation is not None:
        sections["Evaluation"] = _evaluation(evaluation)
    if evaluation is not None:
        first = next(name for name in sections if name.startswith("Evaluation"))
        sections[first] = f"<p>{escape(_HELD_OUT[held_out])}</p>{sections[first]}"
    page = _PAGE.format(
        title=escape(title),
        style=resources.files(__package__).joinpath("report.css").read_text("utf-8"),
        subtitle=f"{type(net).__name__} after {net.epoch:,} epochs and {net.iteration:,} iterations",
        sections="\n".join(f"<section><h2>{escape(name)}</h2>{body}</section>" for name, body in sections.items()),
    )
    with writing(path) as file:
        file.write(page.encode("utf-8", "replace"))
    return Path(path).expanduser()


def _series(curves: Mapping[str, Curve]) -> Series:
    return {label: tuple(np.array(curve).T) for label, curve in curves.items() if curve}


def _scores(curves: Curves, history: History | None) -> str:
    series = _series({"training": curves.score, "validation": curves.validation})
    if not series:
        return history_chart(history) if history and len(history.scores) else _NOT_RECORDED
    note = "The mean loss plus regularization; lower is better."
    if curves.validation:
        iteration, lowest = min(curves.validation, key=lambda point: point[1])
        note += f" The validation score was lowest near iteration {iteration:,.0f}, at {lowest:.4g}."
    return f"<p>{note}</p>" + chart(lambda axes: draw_lines(axes, series, "iteration", "score"))


def _ratios(net: Network, curves: Curves) -> str:
    labels: dict[str, str] = {}
    for name, node in net.graph.nodes.items():
        title = getattr(node.vertex, "name", None) or name
        labels |= {param.key: f"{title} {type(node.core).__name__} {param.spec.key}" for param in node.params}
    moving = {labels.get(key, key): curve for key, curve in curves.ratios.items() if any(y > 0 for _, y in curve)}
    lines = list(_series(moving).items())
    if not lines:
        return _NOT_RECORDED

    def ratio_chart(series: Series) -> str:
        def draw(axes: Any) -> None:
            axes.axhspan(1e-4, 1e-2, color=GREY, alpha=0.1, linewidth=0)
            draw_lines(axes, series, "iteration", "mean |update| / mean |parameter|", log=True)

        return chart(draw)

    note = (
        "<p>How far one update moves each layer's weights. About 0.001 is a good start. A layer far above the shaded "
        "band may need a lower learning rate, and one below it from the outset a higher one.</p>"
    )
    return note + "".join(ratio_chart(dict(lines[i : i + MAX_LINES])) for i in range(0, len(lines), MAX_LINES))


def _evaluation(result: Evaluation) -> str:
    (names, values), *others = result.tables()
    cards = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in zip(names, values, strict=True))
    parts = [f"<dl>{cards}</dl>"]
    if isinstance(result, Classification):
        parts.append(_confusion(result) if len(result.details) <= _MAX_MATRIX_CLASSES else _mistakes(result))
    elif isinstance(result, Regression) and result.targets is not None and result.predictions is not None:
        triples = zip(result.details, result.targets.T, result.predictions.T, strict=True)
        columns = [(name, y[known], said[known]) for name, y, said in triples if (known := ~np.isnan(y)).any()]
        parts += ["<h3>Residuals</h3>", *(_residuals(*column) for column in columns[:_MAX_RESIDUAL_CHARTS])]
    if others:
        parts += [f"<h3>By {result.subject}</h3>", html_table(others[0], range(1, len(others[0][0])))]
    return "".join(parts)


def _confusion(result: Classification) -> str:
    """Each cell is shaded by its share of the true class: blue if right, orange if wrong."""
    names = [escape(name) for name in result.details]
    rows = []
    for true, counts in enumerate(result.confusion_matrix.tolist()):
        cells = []
        for predicted, count in enumerate(counts):
            if count:
                colour = "47 126 216" if predicted == true else "232 113 10"
                shade = f"background:rgb({colour} / {0.12 + 0.55 * count / sum(counts):.2f})"
                hint = f"{names[true]} predicted as {names[predicted]}: {count / sum(counts):.1%}"
                cells.append(f'<td style="{shade}" title="{hint}">{format_number(count)}</td>')
            else:
                cells.append('<td class="empty">0</td>')
        rows.append(f"<tr><th>{names[true]}</th>{''.join(cells)}</tr>")
    head = "".join(f"<th><span>{name}</span></th>" for name in names)
    kind = "confusion steep" if max(map(len, result.details)) * len(names) > 60 else "confusion"
    return (
        "<h3>Confusion matrix</h3><p>A row for each true class, a column for each predicted class.</p>"
        f'<table class="{kind}"><thead><tr><th></th>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
    )


def _mistakes(result: Classification) -> str:
    """The largest entries of a confusion matrix that is too big to read."""
    names, entries = list(result.details), result.confusions
    cells = zip(entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), strict=True)
    largest = sorted((-count, true, predicted) for true, predicted, count in cells if true != predicted and count)
    rows = [
        [names[true], names[predicted], format_number(-count)] for count, true, predicted in largest[:_MAX_MISTAKES]
    ]
    return "<h3>Most frequent mistakes</h3>" + html_table([["true", "predicted", "count"], *rows], [2])


def _residuals(name: str, targets: np.ndarray, predictions: np.ndarray) -> str:
    residuals = targets - predictions
    shown = np.random.default_rng(0).permutation(len(residuals))[:_MAX_DOTS]
    subject = f"output {name}" if name.isdigit() else shortened(name)

    def draw(dots: Any, histogram: Any) -> None:
        dots.axhline(0, color=GREY, linewidth=1)
        dots.plot(predictions[shown], residuals[shown], linestyle="", marker="o", markersize=3, alpha=0.5)
        dots.set(xlabel=f"predicted {subject}", ylabel="true - predicted")
        histogram.hist(residuals, bins=min(40, 5 + len(residuals) // 10), alpha=0.8)
        histogram.set(xlabel="true - predicted", ylabel="cases")

    return chart(draw, panels=2)
