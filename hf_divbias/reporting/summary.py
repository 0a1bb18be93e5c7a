"""The table and the words that close a run."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.table import Table
from rich.text import Text

from hf_divbias.evaluation.selection import main_selection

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
    rows = {name: _heads(scores) if several else _single(scores) for name, scores in splits.items()}
    caption = "The oracle is the best head in hindsight: a bound, not a model to use." if several else None
    table = Table(title=f"{results['method']}, seed {results['seed']} (percent)", caption=caption)
    table.add_column("Split", overflow="fold")
    for title in ("Rows", *rows["train"], *["Head"] * several):
        table.add_column(title, justify="right", no_wrap=True)
    for name, row in rows.items():
        head = [splits[name]["heads"]["selected_head"]] if several else []
        table.add_row(Text(name), f"{splits[name]['rows']:,}", *map(_percent, row.values()), *head)
    own_selection = [rows[name] for name in rows if name.replace("test_", "selection_", 1) in results["selections"]]
    if len(own_selection) > 1:
        table.add_section()
        means = (fmean(row[title] for row in own_selection) for title in rows["train"])
        table.add_row("mean of tests", "", *map(_percent, means))
    return table


def closing_words(results: Mapping[str, Any], folder: Path) -> list[str]:
    """Say which model is where."""
    choices, model = results["selections"], folder / "model"
    if len(results["candidates"]) == 1:
        return [f"The model is in {model}."]
    lines = []
    if main := main_selection(choices):
        lines.append(f"{model} holds {choices[main]}, chosen on the {results['splits'][main]['rows']} rows of {main}.")
    elif choices:
        lines.append(f"{model} holds the plain control. Each selection_X's choice is in {model}_X.")
    else:
        lines.append(
            f"No head was selected, so {model} holds the plain control, shortcuts and all. To select one, add a split "
            "called selection: a few dozen labelled rows from where the model will be used."
        )
    if results["candidates"]["control"].get("shares_backbone"):
        lines.append("The control shared its backbone with the diverse heads. --method erm gives an independent one.")
    return lines


def _heads(scores: Mapping[str, Any]) -> dict[str, float]:
    heads = scores["heads"]
    return {
        "Control": heads["control"],
        "Selected": scores["accuracy"],
        "Ensemble": heads["ensemble"],
        "Oracle": heads["oracle"],
    }


def _single(scores: Mapping[str, Any]) -> dict[str, float]:
    return {title: scores[key] for title, key in _SINGLE.items()}


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"
