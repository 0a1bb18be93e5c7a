"""report.html: one page with no script, which loads nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hf_divbias.auditing.records import Audit, Example, Finding
from hf_divbias.data.roles import Role
from hf_divbias.metrics.functions import accuracy_interval
from hf_divbias.reporting.quality import Quality
from hf_divbias.reporting.rendering import PAGES
from hf_divbias.reporting.steps import command_line
from hf_divbias.reporting.verdict import verdict
from hf_divbias.reporting.views import ShownEnvironment, Views
from hf_divbias.selection.rules import main_selection
from hf_divbias.storage.results import Results
from hf_divbias.training.inferred import NAMES

_MOST_LINES, _MOST_POINTS = 8, 200
_UNEXPLAINED = ("easy rows", "hard rows")  # Inferred environments that no cue was found to set apart.
# For each chart, the names of its logged values. Each also stands for its parts, such as risk/ENVIRONMENT.
_CHARTS = {
    "Risk (cross-entropy)": ("risk", "control_risk", "eval_risk"),
    "Penalty": ("penalty",),
    "Weight of the penalty": ("penalty_weight",),
    "Weights of the groups": ("weight",),
    "Validation accuracy": ("eval_accuracy", "eval_validation_accuracy"),
}


@dataclass(frozen=True)
class Chart:
    """Curves over the training steps.

    Attributes:
        lines: By name, points in a square of side 100, with the top at 0.
    """

    title: str
    lines: dict[str, list[tuple[float, float]]]
    low: float
    high: float
    steps: int


def report_page(
    results: Results,
    views: Views,
    folder: Path,
    audit: Audit | None = None,
    environments: Sequence[ShownEnvironment] = (),
) -> str:
    """Return the page. All text from users is escaped."""
    charts = [chart for title in _CHARTS if (chart := _chart(title, results.history))]
    found, quality = verdict(results, folder, audit), Quality(results, main_selection(results.selections))
    if results.inferred_cue:
        found = replace(found, example=_with_cue(environments, results.inferred_cue))
    held_out = results.tests or {name: results.splits[name] for name in Role.VALIDATION.among(results.splits)}
    return PAGES.get_template("report.html").render(
        results=results,
        views=views,
        verdict=found,
        quality=quality,
        charts=charts,
        coverage={name: scores for name, scores in held_out.items() if scores.coverage},
        audit=audit,
        environments=environments,
        renamed=dict(zip(NAMES, _UNEXPLAINED, strict=True)) if environments and not results.inferred_cue else {},
        interval=accuracy_interval,
        select_command=lambda head: command_line("select", folder, head=head),
    )


def _with_cue(environments: Sequence[ShownEnvironment], cue: Finding) -> Example | None:
    """Return a row of the cue's class from the environment in which the cue holds, if it is marked or a picture."""
    rows = [row for one in environments[:1] for row in one.examples if row.label == cue.class_name]
    return next((row for row in rows if row.picture or any(len(pieces) > 1 for pieces in row.texts)), None)


def _chart(title: str, history: Sequence[Mapping[str, float]]) -> Chart | None:
    series: dict[str, list[tuple[float, float]]] = {}
    for entry in history:
        for name, value in entry.items():
            if name.partition("/")[0] in _CHARTS[title] and math.isfinite(value):
                series.setdefault(name, []).append((entry["step"], value))
    series = {name: points[:: 1 + len(points) // _MOST_POINTS] for name, points in list(series.items())[:_MOST_LINES]}
    steps, values = [[point[axis] for points in series.values() for point in points] for axis in (0, 1)]
    if not any(values):
        return None
    low, high, last = min(0, *values), max(0, *values), max(1, *steps)
    lines = {
        name: [(round(100 * step / last, 2), round(100 * (high - value) / (high - low), 2)) for step, value in points]
        for name, points in series.items()
    }
    return Chart(title, lines, low, high, int(last))
