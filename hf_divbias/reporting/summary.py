"""Tables for the terminal."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hf_divbias.auditing.survey import Survey
from hf_divbias.metrics.functions import accuracy_interval
from hf_divbias.metrics.scores import METRICS, GroupScore, Scores, SplitScores, Transfer
from hf_divbias.reporting.difference import print_difference
from hf_divbias.reporting.quality import Quality, baseline_sentences
from hf_divbias.reporting.standing import Standing
from hf_divbias.reporting.verdict import verdict
from hf_divbias.selection.rules import RULES, main_selection
from hf_divbias.storage.results import Results
from hf_divbias.training.diversity_config import TOKENS

_MOST_LINES, _MOST_COLUMNS = 30, 6


def understood(data: Survey, classes: Sequence[str]) -> str:
    """Return the columns, the counts and the findings of a survey."""
    counts = data.counts()
    across = len(classes) <= _MOST_COLUMNS
    titles, lines = (list(classes), list(counts)) if across else (list(counts), list(classes))
    table = Table("Rows" if across else "Class")
    for title in titles[:_MOST_COLUMNS]:
        table.add_column(Text(title), justify="right")
    for index, line in enumerate(lines[:_MOST_LINES]):
        cells = counts[line] if across else [column[index] for column in counts.values()]
        table.add_row(Text(line), *(f"{cell:,}" for cell in cells[:_MOST_COLUMNS]))
    if len(lines) > _MOST_LINES or len(titles) > _MOST_COLUMNS:
        table.caption = "More counts are in results.json."
    console = Console(color_system=None)
    with console.capture() as drawn:
        console.print(table)
    columns = ", ".join(f"{role} = {name!r}" for role, name in data.columns.items())
    rows = ", ".join(f"{name} {count:,}" for name, count in data.rows.items())
    opening = [f"Columns: {columns}.", f"Rows: {rows}. Classes: {len(classes):,}."]
    return "\n".join(
        [*opening, *[drawn.get().rstrip()] * bool(counts), *(f"Note: {finding}" for finding in data.findings)]
    )


def summary_table(results: Results) -> Table | None:
    """Return the verdict's figures and those of the other splits, unless only the training rows have any."""
    lines = Quality(results, main_selection(results.selections)).lines
    if not lines:
        return None
    compared = any(line.before for line in lines) and (not results.pooled or bool(results.selections))
    levels = sorted({f"{line.gain.level:.0%}" for line in lines if line.gain and line.gain.limits} or {"90%"})
    titles = ["Control", "Model", "Gain", f"{' or '.join(levels)} interval"]
    titles = titles if compared else ["Control" if results.pooled else "Model"]
    table = _table(f"{METRICS[results.metric]}, percent", "Rows", *titles)
    for line in lines:
        cells = [one.number if one else "" for one in (line.before, line.after, line.gain)]
        cells = [*cells, line.gain.limits if line.gain else ""] if compared else cells[1:2]
        table.add_row(Text(line.title), f"{line.rows:,}" + " labels" * (line.split is None), *cells)
    return table


def paper_table(results: Results) -> Table | None:
    """Return the diversity paper's accuracies, for a run that chooses its head by one of the papers' rules."""
    if results.selecting is None or results.selecting.selection_rule not in RULES:
        return None
    rows = {name: _heads(one, bool(results.selections)) for name, one in results.fair_splits.items()}
    table = _table("accuracy of the heads, percent", *rows["train"])
    table.caption = "The oracle is the best diverse head in hindsight: no model to use."
    for name, row in rows.items():
        table.add_row(Text(name), *map(_percent, row.values()))
    own_selection = [rows[name] for name in rows if name.replace("test_", "selection_", 1) in results.selections]
    if len(own_selection) > 1:
        table.add_section()
        table.add_row("mean of tests", *(_percent(fmean(row[key] for row in own_selection)) for key in rows["train"]))
    return table


def overview_table(name: str, scores: SplitScores) -> Table:
    """Return one split's scores, beside the control's and the majority-class baseline."""
    models = {"Model": scores} | ({"Control": scores.control} if scores.control else {})
    table = Table("", *(Column(title, justify="right") for title in (*models, "Commonest class")))
    table.title = Text(f"{name}: {scores.rows:,} rows (percent)")
    for metric, title in METRICS.items():
        values = [*(one.value(metric) for one in models.values()), scores.majority_baseline(metric)]
        table.add_row(title, *map(_percent, values))
    for key, title in (("auc", "AUC"), ("calibration_error", "calibration error")):
        if getattr(scores, key) is not None:
            table.add_row(title, *(_percent(getattr(one, key)) for one in models.values()))
    return table


def class_table(scores: Scores) -> Table:
    """Return the precision and recall of the weakest classes and, for a few classes, the confusion matrix."""
    names = list(scores.classes)
    confusion = scores.confusion if scores.confusion and len(names) <= _MOST_COLUMNS else [[]] * len(names)
    titles = ["Rows", "Precision", "Recall", *(f"→ {name}" for name in names if confusion[0])]
    table = Table("Class", *(Column(Text(title), justify="right") for title in titles))
    order = sorted(enumerate(scores.classes.values()), key=lambda item: (not item[1].rows, item[1].recall))
    for index, own in sorted(order[:_MOST_LINES], key=lambda item: item[0]):
        counts = (f"{count:,}" for count in confusion[index])
        recall = _percent(own.recall) if own.rows else ""
        table.add_row(Text(names[index]), f"{own.rows:,}", _percent(own.precision), recall, *counts)
    return table


def group_table(scores: SplitScores) -> Table:
    """Return one split's accuracy, overall and by group, the weakest groups first."""
    table = Table("Group")
    for title in ("Rows", "Accuracy", "90% interval"):
        table.add_column(title, justify="right")
    whole = GroupScore(rows=scores.rows, accuracy=scores.accuracy)
    for group, cell in [("all", whole), *sorted(scores.groups.items(), key=lambda item: item[1].accuracy)]:
        interval = " to ".join(map(_percent, accuracy_interval(cell.accuracy, cell.rows)))
        table.add_row(Text(group), f"{cell.rows:,}", _percent(cell.accuracy), interval, end_section=cell is whole)
    return table


def coverage_table(scores: Scores) -> Table:
    """Return the accuracy on the rows that are answered, for some values of `predict --abstain_below`."""
    titles = ("--abstain_below", "Rows answered", "Coverage", "Accuracy", "90% interval")
    table = Table(*(Column(title, justify="right") for title in titles), title="Accuracy against coverage (percent)")
    for point in scores.coverage:
        interval = " to ".join(map(_percent, accuracy_interval(point.accuracy, point.rows)))
        shares = _percent(point.coverage), _percent(point.accuracy)
        table.add_row(f"{point.abstain_below:g}", f"{point.rows:,}", *shares, interval)
    return table


def auc_table(name: str, scores: Transfer) -> Table:
    """Return the AUC of each class that a file shares with the model."""
    others = ", ".join(scores.other_classes[:20])
    caption = Text(f"Each class against all other rows.{f' The model lacks: {others}.' * bool(others)}")
    table = Table("Shared class", title=Text(f"{name} (percent)"), caption=caption)
    for title in ("Rows", "AUC"):
        table.add_column(title, justify="right")
    for own, cell in [("mean", scores), *scores.shared_classes.items()]:
        table.add_row(Text(own), f"{cell.rows:,}", _percent(cell.auc), end_section=cell is scores)
    return table


def print_summary(results: Results, folder: Path) -> None:
    """Print the tables and the verdict."""
    Console().print(*filter(None, [paper_table(results), summary_table(results)]))
    print(verdict(results, folder))
    print(f"\nThe model is in {folder / 'model'}, and the report in {folder / 'report.html'}.")
    if any(own.details.get("space") == TOKENS for own in results.candidates.values()):
        print("The report shows where the diverse heads look, and how to choose one by eye.")


def print_scores(splits: Mapping[str, SplitScores | Transfer]) -> None:
    """Print what `evaluate` found."""
    for name, scores in splits.items():
        if isinstance(scores, Transfer):
            Console().print(auc_table(name, scores))
            continue
        if scores.against:
            print_difference(name, scores, scores.against)
            continue
        Console().print(overview_table(name, scores), class_table(scores), group_table(scores), coverage_table(scores))
        print(*baseline_sentences(Standing.measured(name, scores, "balanced_accuracy")))
        if found := scores.threshold:
            flags = shlex.join(["--threshold", repr(found.probability), "--positive_class", found.positive_class])
            print(
                f"On these rows, predict {flags} gives {found.precision:.1%} precision and {found.recall:.1%} recall."
            )


def _table(title: str, *numbers: str) -> Table:
    columns = (Column(number, justify="right", no_wrap=True) for number in numbers)
    return Table(Column("Split", overflow="fold"), *columns, title=title, min_width=len(title))


def _heads(scores: SplitScores, chosen: bool) -> dict[str, float]:
    assert scores.heads is not None
    own = {"Control": scores.heads.control} | ({"Selected": scores.accuracy} if chosen else {})
    diverse = {"Ensemble": scores.heads.ensemble, "Oracle": scores.heads.oracle}
    return own | {title: value for title, value in diverse.items() if value is not None}


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"
