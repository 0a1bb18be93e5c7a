"""How often does the nightly check raise a false alarm, and how often does it find a month that costs 5 points?

The check is given features, as `audit RUN --target_file F` gives them to it. Its control is the linear test alone,
which `train` uses. Only the tasks on which no setting was chosen are reported.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from nightly_draws import NEW_SHARES, NO_SHIFT, SIZES, Draw
from nightly_tasks import DEVELOPMENT, TASKS, features_of
from runs import data_flags, print_table
from shift_draws import kept_draws

from hf_divbias.auditing.comparison import compare_features

_COSTLY = 0.05
_QUIET_NIGHTS = 2  # Of each of the two kinds, for each model and size.


def _nights(task: str, root: Path, folder: Path, seed: int) -> dict[str, list[dict[str, object]]]:
    """Check the files of a model that was only trained, and of one that was adapted since."""
    features, records = features_of(task, root, folder), []
    for draw in (Draw(features, seed, adapted) for adapted in (False, True)):
        labelled = draw.known, draw.known_labels
        reference = labelled if draw.target is None else (draw.target, draw.head(draw.target).argmax(1))
        for night in (night for size in SIZES for night in draw.nights(size, _QUIET_NIGHTS)):
            found = compare_features(*reference, night.features, labelled)
            grouped = night.strange[np.concatenate([*found.groups, []]).astype(int)]
            records.append(
                {"task": task, "seed": seed, "kind": night.kind, "rows": len(night.features), "loss": night.loss}
                | {"alarm": bool(found.signs), "linear": found.linear.found}
                | {"strange": int(night.strange.sum()), "grouped": len(grouped), "right": int(grouped.sum())}
            )
    return {"nights": records}


def _rate(nights: pd.DataFrame, column: str = "alarm") -> str:
    return f"{nights[column].sum()} of {len(nights)}" if len(nights) else ""


def _with_spread(nights: pd.DataFrame, column: str) -> str:
    by_draw = 100 * nights.groupby("seed")[column].mean()
    return f"{100 * nights[column].mean():.1f}% ± {by_draw.std(ddof=0):.1f} ({_rate(nights, column)})"


def report(data_root: Path, output_dir: Path, draws: int) -> None:
    """Print the alarms on quiet and on costly months, then by the kind of shift, and how good the groups are."""
    (folder := output_dir / "nightly").mkdir(parents=True, exist_ok=True)
    kept = (
        kept_draws(folder / f"{task}.json", draws, partial(_nights, task, data_root, folder))
        for task in TASKS
        if task not in DEVELOPMENT
    )
    nights = pd.DataFrame([night for task in kept for own in task.nights for night in own])
    costly = nights[nights.loss >= _COSTLY]
    parts = {kind: nights[nights.kind == kind] for kind in (NO_SHIFT, NEW_SHARES)} | {"5 points lost": costly}
    parts |= {f"5 points lost, {size} rows": costly[costly.rows == size] for size in SIZES}
    print_table(
        [
            {"Months": name, "Alarms": _with_spread(own, "alarm"), "Linear test alone": _with_spread(own, "linear")}
            for name, own in parts.items()
        ]
    )
    print_table(
        [
            {"Task": task, "Shift": kind, "Points lost": f"{100 * own.loss.mean():.1f}"}
            | {f"{size} rows": _rate(own[own.rows == size]) for size in SIZES}
            | {"Linear test alone": _rate(own, "linear")}
            for (task, kind), own in nights.groupby(["task", "kind"], sort=False)
        ]
    )
    new = nights[nights.kind.str.startswith("new class") & nights.alarm].assign(shown=lambda own: own.grouped > 0)
    print_table(
        [
            {"Rows": str(size), "Alarms on a new class that show a group": _rate(own, "shown")}
            | {"Precision": f"{own.right.sum() / max(own.grouped.sum(), 1):.0%}"}
            | {"Recall": f"{own.right.sum() / max(own.strange[own.shown].sum(), 1):.0%}"}
            for size, own in new.groupby("rows")
        ]
    )


if __name__ == "__main__":
    parser = data_flags(__doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="Finished work in it is kept.")
    parser.add_argument("--draws", type=int, default=5)
    report(**vars(parser.parse_args()))
