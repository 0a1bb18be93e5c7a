"""Infer two environments for training rows that have none, and check that they are of use."""

import logging
from functools import partial

import numpy as np
from datasets import Dataset
from sklearn.linear_model import Ridge

from hf_divbias import processes
from hf_divbias.data.columns import Categories
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.training.backgrounds import background_errors
from hf_divbias.training.clusters import Clusters
from hf_divbias.training.data import TrainerData
from hf_divbias.training.last_layer import LastLayer
from hf_divbias.training.xrm import Twins

logger = logging.getLogger(__name__)

NAMES = ("shortcut holds", "shortcut fails")

_MAX_ROWS = 20_000  # That the cue is learnt from, and that are in memory at once.
_MIN_GROUP_ROWS = 4
_FOLDS, _DRAWS, _RIDGE, _MAX_PROBED_ROWS = 5, 5, 0.01, 4000
_MAX_ACCURACY_GAP = 0.2


def infer_environments(data: TrainerData, rows: Dataset, seed: int) -> Categories | str:
    """Divide the training rows by a cue, on the features of the untrained model. Every process must call this.

    Unless those fall into clusters, the backgrounds of images are tried first: they find more of the exceptions.

    Returns:
        The environments, or a sentence on why there are no usable ones.
    """
    layer, labels = LastLayer.require(data, rows, "environment_column auto"), data.labels(rows, "train")
    order, failed = rare_classes_first(labels), np.zeros(len(labels), dtype=bool)
    first, *others = (np.sort(order[start : start + _MAX_ROWS]) for start in range(0, len(order), _MAX_ROWS))
    features = layer.features(rows, first, whole_head=True)
    cue = processes.on_main(partial(find_cue, features, labels[first], data.classes, seed))
    sampler = None if isinstance(cue, Clusters) else data.sampler(rows)

    def by_backgrounds() -> np.ndarray | None:
        found = background_errors(sampler, labels, data.trainer.args.device) if sampler else None
        return None if found is None or find_problem(features, labels[first], found[first], data.classes) else found

    if (found := processes.on_main(by_backgrounds)) is not None:
        failed = found
    elif isinstance(cue, str):
        return f"No usable environments could be inferred: {cue}."
    else:
        failed[first] = cue.errors(features, labels[first])
        for part in others:
            failed[part] = cue.errors(layer.features(rows, part, whole_head=True), labels[part])
        failed = processes.on_main(lambda: failed)
    logger.info(f"Inferred two environments: the simplest cue fails in {failed.sum():,} of {len(labels):,} rows.")
    return Categories(failed.astype(np.int64), NAMES)


def find_cue(features: np.ndarray, labels: np.ndarray, classes: list[str], seed: int) -> Clusters | Twins | str:
    """Return what tells the rows in which a cue fails, or else the reason why there is no usable cue.

    Clusters come first: they find a loud cue more exactly. XRM's twins also find a faint one that divides the rows
    cleanly.
    """
    twins = Twins.fit(features, labels, len(classes), seed)
    clusters = Clusters.find(features, labels, twins.answers(features), _MIN_GROUP_ROWS)
    if clusters and not find_problem(features, labels, clusters.errors(features, labels), classes):
        return clusters
    return find_problem(features, labels, twins.errors(features, labels), classes) or twins


def find_problem(features: np.ndarray, labels: np.ndarray, failed: np.ndarray, classes: list[str]) -> str | None:
    """Say why the rows in the mask `failed`, (rows,), make no useful second environment, or return None if they do.

    Every class needs rows in both environments. And if the cue is a shortcut, the true signal is still there where
    it fails, so a classifier that ignores the cue does about as well in both. If the cue is the true signal, the
    rows in which it fails are merely hard or mislabelled, and that classifier does far worse on them,
    or is at chance.
    """
    present = np.unique(labels)
    for label in present:
        own = failed[labels == label]
        if min(own.sum(), (~own).sum()) < _MIN_GROUP_ROWS:
            return (
                f"the simplest cue fails in {own.sum():,} of {len(own):,} training rows of the class "
                f"{classes[label]!r}, and every class needs {_MIN_GROUP_ROWS} rows where it fails and as many where "
                "it holds"
            )
    (holds, fails), chance = _accuracies_without_cue(features, labels, failed), 1 / len(present)
    standard_error = chance * np.sqrt(chance * (1 - chance) * np.sum(1 / np.bincount(labels[failed])[present]))
    if min(holds, fails) > chance + 2 * standard_error and holds - fails < _MAX_ACCURACY_GAP:
        return None
    return (
        f"the {failed.sum():,} training rows in which the simplest cue fails cannot be told from hard or mislabelled "
        f"ones. Without the cue, a classifier gets {fails:.0%} of them right, and {holds:.0%} of the others"
    )


def _accuracies_without_cue(features: np.ndarray, labels: np.ndarray, failed: np.ndarray) -> list[float]:
    """Return the cross-validated balanced accuracy of a ridge classifier in each of the two environments.

    The classifier is a mean of fits on subsamples in which the cue says nothing about the class. Weighting all rows
    would not do: the fit would memorise the small groups, and use the cue for the rest.
    """
    sample = rare_classes_first(2 * labels + failed)[:_MAX_PROBED_ROWS]
    rows, labels, failed, rng = features[sample], labels[sample], failed[sample], np.random.default_rng(0)
    groups, targets = 2 * labels + failed, np.eye(labels.max() + 1, dtype=np.float32)[labels]
    folds = np.argsort(np.argsort(groups, kind="stable")) % _FOLDS
    model, scores = Ridge(_RIDGE * float(rows.var(0).sum()) + 1e-9), np.zeros_like(targets)
    for fold in np.unique(folds).repeat(_DRAWS):
        used = _matched(rng.permutation(np.flatnonzero(folds != fold)), labels, failed)
        model.fit(rows[used], targets[used], _balancing_weights(labels[used]))
        scores[folds == fold] += model.predict(rows[folds == fold])
    right = scores.argmax(1) == labels
    return [float(np.average(right, weights=_balancing_weights(groups) * side)) for side in (~failed, failed)]


def _matched(indices: np.ndarray, labels: np.ndarray, failed: np.ndarray) -> np.ndarray:
    """Return the first of these indices, such that each class has equally many rows in both environments."""
    kept = []
    for label in np.unique(labels):
        sides = [indices[(labels[indices] == label) & (failed[indices] == side)] for side in (False, True)]
        kept += [side[: min(map(len, sides))] for side in sides]
    return np.concatenate(kept)


def _balancing_weights(groups: np.ndarray) -> np.ndarray:
    weights = 1 / np.bincount(groups)[groups]
    return weights / weights.sum()
