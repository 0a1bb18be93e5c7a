"""What `evaluate --against` prints."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hf_divbias.metrics.difference import TOLERATED_LOSS, is_worse
from hf_divbias.metrics.functions import Interval
from hf_divbias.metrics.scores import METRICS, Comparison, Difference, SplitScores

_MOST_LINES, _MOST_NAMES = 30, 10


def print_difference(name: str, scores: SplitScores, found: Difference) -> None:
    """Print both models' scores on one file, overall and by class, and what follows from them."""
    overall = _table(f"{name}: {scores.rows:,} rows (percent)", "")
    for metric, title in METRICS.items():
        overall.add_row(title, *_cells(found.old.value(metric), scores.value(metric), found.gain_intervals[metric]))
    by_class = _table("Recall by class, the largest losses first", "Class", "Rows")
    for own, gain in sorted(found.classes.items(), key=lambda item: item[1].new - item[1].old)[:_MOST_LINES]:
        by_class.add_row(Text(own), f"{gain.rows:,}", *_cells(gain.old, gain.new, gain.interval))
    if len(found.classes) > _MOST_LINES:
        by_class.caption = f"--output_file holds all {len(found.classes):,} classes."
    Console().print(overall, by_class)
    print(*_sentences(name, scores, found), "", sep="\n")


def _sentences(name: str, scores: SplitScores, found: Difference) -> Iterator[str]:
    metric, (low, high) = found.metric, found.gain_intervals[found.metric]
    if not found.changed:
        yield f"On {name}, the new model gives the same answers as {found.model}."
    else:
        standing = "is worse than" if found.worse else "is better than" if low > 0 else "is not clearly different from"
        yield f"On {name}, the new model {standing} {found.model}: {_gain(found, metric)}."
        yield f"It changes {found.changed:,} answers: {found.gained:,} are fixed, and {found.lost:,} broken."
    if found.fitted_rows:
        yield f"{found.fitted_rows:,} rows are left out for both models, since one of them was fitted on those."
    if found.worse and high >= 0:
        yield "The loss may be chance, but it is a point or more. More test rows would tell."
    elif not found.worse and low <= -TOLERATED_LOSS:
        yield f"Warning: these rows cannot rule out a loss of up to {-100 * low:.1f} points. More test rows would tell."
    if untested := [own for own in scores.classes if own not in found.classes]:
        yield f"Warning: no row tests {_listed(untested)}."
    if not found.worse:
        yield from _partial_losses(found)


def _partial_losses(found: Difference) -> Iterator[str]:
    """Name the losses that the overall score hides."""
    for metric in METRICS:
        if found.gain_intervals[metric][1] < 0:
            yield f"Warning: it loses by another measure: {_gain(found, metric)}."
    if found.shared_classes and is_worse(found.shared_classes, found.metric):
        yield f"Warning: it loses on the classes that both models know: {_gain(found.shared_classes, found.metric)}."
    if lost := [own for own, gain in found.classes.items() if gain.interval[1] < 0]:
        yield f"Warning: it loses recall on {_listed(lost)}."


def _gain(found: Comparison, metric: str) -> str:
    interval = _points(found.gain_intervals[metric])
    return f"{METRICS[metric]} {_points([found.gains[metric]])} points (90% interval {interval})"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more


def _table(title: str, first: str, *counts: str) -> Table:
    numbers = (Column(name, justify="right", no_wrap=True) for name in (*counts, "Old", "New", "Gain", "90% interval"))
    return Table(Column(first, overflow="fold"), *numbers, title=Text(title))


def _cells(old: float, new: float, interval: Interval) -> list[str]:
    return [f"{100 * old:.1f}", f"{100 * new:.1f}", _points([new - old]), _points(interval)]


def _points(fractions: Iterable[float]) -> str:
    return " to ".join(f"{100 * fraction:+z.1f}" for fraction in fractions)
