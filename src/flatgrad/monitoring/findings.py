"""The report's section on what a table model found out of fold."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flatgrad.display.charts import chart, shortened
from flatgrad.display.tables import html_table
from flatgrad.metrics.results import format_number

_MOST_COLUMNS = 20


def findings_html(found: Mapping[str, Any]) -> str:
    rows = [
        [name, format_number(value), format_number(found["constant"][name])] for name, value in found["figures"].items()
    ]
    rows += [[f"recall of {name}", format_number(value), ""] for name, value in found.get("recall", {}).items()]
    ranked = list(found["importance"].items())[:_MOST_COLUMNS][::-1]

    def importance(axes: Any) -> None:
        axes.barh(range(len(ranked)), [growth for _, growth in ranked])
        axes.set_yticks(range(len(ranked)), [shortened(name) for name, _ in ranked], parse_math=False)
        axes.set_xlabel("growth of the loss when shuffled, over a constant guess's loss")

    def calibration(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.plot(*np.transpose(found["calibration"]), "o-")
        axes.set(xlabel="probability given", ylabel="share that came true")

    def intervals(axes: Any) -> None:
        for errors in found["errors"]:
            axes.plot(np.arange(1, len(errors) + 1) / (len(errors) + 1), errors)
        axes.set(xlabel="coverage", ylabel="half the interval's width", xlim=(0.5, 1))

    last = ("Calibration", calibration) if "calibration" in found else ("Prediction intervals", intervals)
    return (
        f"<p>Each of these {found['rows']:,} rows was judged by members that had not trained on it.</p>"
        + html_table([["", "model", "constant guess"], *rows], [1, 2])
        + f"<h3>Column importance</h3>{chart(importance, height=1 + 0.25 * len(ranked))}"
        + f"<h3>{last[0]}</h3>{chart(last[1])}"
    )
