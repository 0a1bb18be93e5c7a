"""Would heads that reweigh a weak model's errors earn a place in the default pool?

    python benchmarks/reweighted_heads.py runs/shifts --data_root DATA

It reads the features of the runs that shifts.py left, and scores target rows that were not labelled, never `test`.
Each cell is a gain in balanced accuracy: of the head alone over the control, and then of the rule `adapt` with 32
random labels from having the head as a further start, over five draws.
"""

from pathlib import Path

import numpy as np
from runs import data_flags, print_table
from shift_tasks import SET_ASIDE, TASKS, load_task
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from hf_divbias import Run
from hf_divbias.features.affine import Affine, Scaling
from hf_divbias.heads.adapted import Start, adapt
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.neighbours import TargetGraph
from hf_divbias.heads.reweighted import fit_reweighted
from hf_divbias.heads.twins import Twins
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.selection.outlook import final_head
from hf_divbias.storage.rows import StoredRows

LABELS, DRAWS, PRIOR = 32, 5, 0.1  # The last is what a new kind of head would get.


def candidates(features: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, Affine]:
    """Return a head of each kind."""
    held, scaling = np.argsort(np.argsort(labels, kind="stable")) % 5 == 0, Scaling.of(features)
    first = dict(
        zip(("weight", "bias"), fit_control(features[~held], labels[~held], classes)[0].layers()[0], strict=True)
    )
    refit = fit_reweighted(features[held], labels[held], first, None, 1.0)[0]
    regression = LogisticRegression(class_weight="balanced")
    weak = cross_val_predict(regression, scaling(features), labels, cv=2, method="predict_proba")
    regression.fit(scaling(features), labels, 1 - weak[np.arange(len(labels)), labels])
    missing = classes - len(regression.coef_)  # Two classes have one logit.
    weight, bias = np.pad(regression.coef_.T, ((0, 0), (missing, 0))), np.pad(regression.intercept_, (missing, 0))
    failed = Twins.fit(features, labels, classes, 0).err(features, labels)
    return {
        "AFR": Affine.of([(refit["weight"], refit["bias"])]),
        "Self-debiasing": scaling.head(weight, bias),
        "XRM, balanced": fit_control(features, labels, classes, failed.astype(int))[0],
    }


def gains(train: np.ndarray, labels: np.ndarray, target: np.ndarray, truth: np.ndarray) -> dict[str, list[float]]:
    """Return each head's two gains."""
    classes = labels.max() + 1
    control, graph = fit_control(train, labels, classes)[0], TargetGraph.of(train, labels, target)

    def adapted(*starts: Start) -> float:
        scores = []
        for seed in range(100, 100 + DRAWS):
            known, rest = np.split(np.random.default_rng(seed).permutation(len(truth)), [LABELS])
            head = final_head(adapt(control, graph, target[known], truth[known], starts), "balanced_accuracy")
            scores.append(balanced_accuracy(head(target[rest]).argmax(1), truth[rest]))
        return float(np.mean(scores))

    before = np.array([balanced_accuracy(control(target).argmax(1), truth), adapted()])
    return {
        name: [balanced_accuracy(head(target).argmax(1), truth), adapted(Start(name, head, PRIOR))] - before
        for name, head in candidates(train, labels, int(classes)).items()
    }


def main() -> None:
    """Print the table."""
    parser = data_flags(__doc__)
    parser.add_argument("output_dir", type=Path)
    given, found = parser.parse_args(), {}
    for task in (name for name in TASKS if name not in SET_ASIDE):
        folder, target = given.output_dir / task / "run", load_task(task, given.data_root)["target"]
        rows, classes = StoredRows.load(folder / "rows").splits, Run.open(folder).results.classes
        truth = np.array([classes.index(name) for name in target.features["label"].int2str(list(target["label"]))])
        found[task] = gains(
            np.array(rows["train"].values), rows["train"].labels, np.array(rows["target"].values), truth
        )
    found["mean"] = {name: np.mean([own[name] for own in found.values()], 0) for name in found[task]}
    print_table(
        [
            {"Task": task} | {name: ", ".join(f"{100 * gain:+.1f}" for gain in pair) for name, pair in own.items()}
            for task, own in found.items()
        ]
    )


if __name__ == "__main__":
    main()
