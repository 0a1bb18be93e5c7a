"""Three changes that were tried on the default run: a second backbone, class names as a prior, and another backbone.

    python benchmarks/shift_leads.py --data_root DATA --output_dir OUT   # the folder of shifts.py

Each draw adapts to two thirds of the target rows and is scored on the rest, so no test row is read. A default run
exports one backbone, so the teacher on two is also distilled into a head on the first.
"""

from pathlib import Path

import numpy as np
from datasets import Dataset
from runs import data_flags, print_table
from shift_draws import trained
from shift_tasks import load_task

from hf_divbias import Adapter
from hf_divbias.data.rows import Preprocessor, RawRows, as_dataset
from hf_divbias.features.affine import Affine, Scaling
from hf_divbias.features.store import FeatureStore
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.imitation import imitation
from hf_divbias.metrics.functions import balanced_accuracy
from hf_divbias.models.checkpoints import load_processor
from hf_divbias.models.multi_head import MultiHeadModel

MINI, DISTILUSE = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/distiluse-base-multilingual-cased-v2"
SECOND = {"hatecheck": MINI, "mattress": MINI, "german": DISTILUSE, "arabic": DISTILUSE}
ROUNDS, COUNTS, SEEDS = (8, 8, 8, 8, 96), (32, 128), range(102, 108)


def features(name: str, *parts: Dataset) -> list[np.ndarray]:
    """Return a backbone's features of each of some sets of texts."""
    store = FeatureStore(MultiHeadModel.from_backbone(name, labels=["a", "b"], num_heads=0), 32, "auto", True)
    prepare = Preprocessor(load_processor(name), ("text",), "text")
    return [np.array(store.features(RawRows(rows, prepare), "rows")) for rows in parts]


def scores(train: np.ndarray, known: np.ndarray, target: np.ndarray, labels: np.ndarray, **more: np.ndarray) -> str:
    """Return the mean scores at 32 and 128 labels. `more` may hold the features of the `names`, or a `student`'s."""
    control, found, heads = fit_control(train, known, known.max() + 1)[0].layers(), [], {}
    if "names" in more:
        names = more["names"] - more["names"].mean(0)
        heads = {"names": Affine(names.T, -target.mean(0) @ names.T).layers()}
    for seed in SEEDS:
        used = np.random.default_rng(seed // 3).permutation(len(labels)) % 3 != seed % 3
        adapter = Adapter().fit(train, known, target[used], control=control, candidates=heads, priors={"names": 1.0})
        for size, count in zip(ROUNDS, np.cumsum(ROUNDS), strict=True):
            asked = adapter.query(size)
            adapter.update(target[used][asked], labels[used][asked])
            if count in COUNTS:
                answers = adapter.predict(target[~used])
                if "student" in more:
                    head = imitation(more["student"][used], adapter.decision_function(target[used])).head
                    answers = Affine.of(head)(more["student"][~used]).argmax(1)
                found.append(balanced_accuracy(answers, labels[~used]))
    return ", ".join(f"{100 * mean:.1f}" for mean in np.reshape(found, (-1, len(COUNTS))).mean(0))


def main() -> None:
    """Print the table."""
    parser, table = data_flags(__doc__), []
    parser.add_argument("--output_dir", type=Path, required=True)
    given = parser.parse_args()
    for task, second in SECOND.items():
        state, labels = trained(task, given.data_root, given.output_dir / task)
        train, target = state.labelled("train"), state.rows.splits["target"]
        texts = as_dataset(state.own_target().inputs(state.own_target().positions(target.keys)), ["text"])
        names = Dataset.from_dict({"text": [name.replace("_", " ") for name in state.results.classes]})
        first, other = (
            (train.features, target.values),
            features(second, load_task(task, given.data_root)["train"], texts),
        )
        both = [np.hstack([Scaling.of(own[0])(own[part]) for own in (first, other)]) for part in (0, 1)]
        routes = {
            "Default": (first, {}),
            "With class names": (first, {"names": features(state.pool.model.config.base_model, names)[0]}),
            "The other backbone": (other, {}),
            "Both": (both, {}),
            "Both, distilled": (both, {"student": target.values}),
        }
        row = {title: scores(own[0], train.labels, own[1], labels, **more) for title, (own, more) in routes.items()}
        table.append({"Task": task} | row)
    print_table(table)


if __name__ == "__main__":
    main()
