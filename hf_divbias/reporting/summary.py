"""The table and the words that close a run."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_divbias.diagnostics.intervals import accuracy_interval
from hf_divbias.reporting.verdict import verdict

_SINGLE = {
    "Accuracy": "accuracy",
    "Balanced": "balanced_accuracy",
    "Macro-F1": "macro_f1",
    "Worst group": "worst_group_accuracy",
}


def summary_table(results: Mapping[str, Any]) -> Table:
    """Return the scores of every split but the selection ones, which flatter the head that they chose."""
    splits = {name: scores for name, scores in results["splits"].items() if not name.startswith("selection")}
    several = len(results["candidates"]) > 1
    chosen = several and bool(results["selections"])
    rows = {name: _heads(scores, chosen) if several else _single(scores) for name, scores in splits.items()}
    caption = (
        "Ensemble and oracle cover only the heads diverse-N. The oracle is their best in hindsight: no model to use."
        if several
        else None
    )
    table = Table(title=f"{results['method']}, seed {results['seed']} (percent)", caption=caption)
    table.add_column("Split", overflow="fold")
    for title in ("Rows", *rows["train"], *["Head"] * chosen):
        table.add_column(title, justify="right", no_wrap=True)
    for name, row in rows.items():
        head = [splits[name]["heads"]["selected_head"]] if chosen else []
        table.add_row(Text(name), f"{splits[name]['rows']:,}", *map(_percent, row.values()), *head)
    own_selection = [rows[name] for name in rows if name.replace("test_", "selection_", 1) in results["selections"]]
    if len(own_selection) > 1:
        table.add_section()
        means = (fmean(row[title] for row in own_selection) for title in rows["train"])
        table.add_row("mean of tests", "", *map(_percent, means))
    return table


def group_table(name: str, scores: Mapping[str, Any]) -> Table:
    """Return one split's accuracy, overall and by group, the weakest groups first."""
    others = ", ".join(f"{title.lower()} {_percent(value)}" for title, value in list(_single(scores).items())[1:])
    table = Table("Group", title=Text(f"{name} (percent)"), caption=others.capitalize())
    for title in ("Rows", "Accuracy", "95% interval"):
        table.add_column(title, justify="right")
    for group, cell in [("all", scores), *sorted(scores["groups"].items(), key=lambda item: item[1]["accuracy"])]:
        interval = " to ".join(map(_percent, accuracy_interval(cell["accuracy"], cell["rows"])))
        table.add_row(
            Text(group), f"{cell['rows']:,}", _percent(cell["accuracy"]), interval, end_section=cell is scores
        )
    return table


def auc_table(name: str, scores: Mapping[str, Any]) -> Table:
    """Return the AUC of each class that a file shares with the model."""
    others = ", ".join(scores["other_classes"][:20])
    caption = Text(f"Each class against all other rows.{f' The model lacks: {others}.' * bool(others)}")
    table = Table("Shared class", title=Text(f"{name} (percent)"), caption=caption)
    for title in ("Rows", "AUC"):
        table.add_column(title, justify="right")
    for own, cell in [("mean", scores), *scores["shared_classes"].items()]:
        table.add_row(Text(own), f"{cell['rows']:,}", _percent(cell["auc"]), end_section=cell is scores)
    return table


def print_summary(results: Mapping[str, Any], folder: Path) -> None:
    """Print the table and the verdict."""
    Console().print(summary_table(results))
    found = verdict(results, folder)
    print(found.headline, *found.sentences, *(f"  {command}" for command in found.commands), sep="\n")
    print(f"The model is in {folder / 'model'}, and the report in {folder / 'report.html'}.")


def _heads(scores: Mapping[str, Any], chosen: bool) -> dict[str, float]:
    heads = scores["heads"]
    return {
        "Control": heads["control"],
        **({"Selected": scores["accuracy"]} if chosen else {}),
        "Ensemble": heads["ensemble"],
        "Oracle": heads["oracle"],
    }


def _single(scores: Mapping[str, Any]) -> dict[str, float]:
    return {title: scores[key] for title, key in _SINGLE.items()}


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"
