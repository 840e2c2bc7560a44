"""The report's section on what a table model found on held-out rows."""

from functools import partial
from html import escape
from typing import Any

import numpy as np

from flatgrad.display.charts import chart, shortened
from flatgrad.display.tables import html_table
from flatgrad.metrics.results import format_number
from flatgrad.tables.answers.findings import Effect, ValidationFindings

_MOST_COLUMNS, _PANELS = 20, 2


def findings_html(found: ValidationFindings) -> str:
    rows = [[name, format_number(value), format_number(found.constant[name])] for name, value in found.figures.items()]
    rows += [[f"recall of {name}", format_number(value), ""] for name, value in found.recall.items()]
    ranked = list(found.importance.items())[:_MOST_COLUMNS][::-1]

    def importance(axes: Any) -> None:
        axes.barh(range(len(ranked)), [growth for _, growth in ranked])
        axes.set_yticks(range(len(ranked)), [shortened(name) for name, _ in ranked], parse_math=False)
        axes.set_xlabel("growth of the loss when shuffled, over a constant guess's loss")

    def calibration(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.plot(*np.transpose(found.calibration), "o-")
        axes.set(xlabel="probability given", ylabel="share that came true")

    def intervals(axes: Any) -> None:
        for errors in found.errors:
            axes.plot(np.arange(1, len(errors) + 1) / (len(errors) + 1), errors)
        axes.set(xlabel="share of the rows", ylabel="largest error", xlim=(0.5, 1))

    which = f"the latest by {escape(repr(found.later_by))}, and were" if found.later_by else "held out, and"
    parts = [
        f"<p>These {found.rows:,} rows were {which} judged by a model that had not trained on them.</p>",
        html_table([["", "model", "constant guess"], *rows], [1, 2]),
        f"<h3>Column importance</h3>{chart(importance, height=1 + 0.25 * len(ranked))}",
    ]
    if effects := list(found.effects.items()):
        parts.append(
            "<h3>Effects</h3><p>The mean answer if every row had that value, and its other columns stayed.</p>"
        )
        answers = [value for _, effect in effects for line in effect.answers.values() for value in line]
        for start in range(0, len(effects), _PANELS):
            parts.append(chart(partial(_draw_effects, effects[start : start + _PANELS], answers), panels=_PANELS))
    if found.calibration or found.errors:
        title, draw = ("Calibration", calibration) if found.calibration else ("Errors", intervals)
        parts.append(f"<h3>{title}</h3>{chart(draw)}")
    return "".join(parts)


def _draw_effects(effects: list[tuple[str, Effect]], answers: list[float], *panels: Any) -> None:
    """All on the scale of `answers`, so that a small effect looks small."""
    for axes in panels[len(effects) :]:
        axes.set_axis_off()
    for (name, effect), axes in zip(effects, panels, strict=False):
        places: Any = effect.values
        if effect.kind == "category":
            places = range(len(places))
            axes.set_xticks(places, [shortened(str(value), 14) for value in effect.values], rotation=40, ha="right")
        elif effect.kind == "date":
            places = np.datetime64("2000-01-01T00:00:00") + (np.array(places) * 86_400).astype("timedelta64[s]")
            axes.tick_params("x", labelrotation=40)
        style = "o" if effect.kind == "category" else ".-"
        lines = [axes.plot(places, means, style)[0] for means in effect.answers.values()]
        axes.update_datalim([(0, min(answers)), (0, max(answers))], updatex=False)
        axes.autoscale_view()
        labels = [shortened(label) for label in effect.answers]
        axes.set(xlabel=shortened(name), ylabel=labels[0] if len(labels) == 1 else "")
        if len(labels) > 1 and name == effects[0][0]:
            axes.legend(lines, labels, fontsize="small")
