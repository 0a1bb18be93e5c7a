"""Whether the training environments differ in a way that IRM can use.

IRM can drop a feature only if its correlation with the label changes between environments. For simple features (words,
or the colours of coarse patches), we take the gap between a class's mean and the other classes' mean, and compare it
over the environments with Cochran's Q test, corrected for the number of tests.
"""

import numpy as np
from scipy.special import chdtrc

from hf_divbias.data.columns import Categories
from hf_divbias.data.images import fault_of, thumbnail
from hf_divbias.data.rows import sample_indices, stored_rows
from hf_divbias.data.task import Task
from hf_divbias.data.words import word_table

_LEVEL = 0.01
_SAMPLE = {"text": 4000, "image": 1000}
_MAX_COMPARED = 20  # Classes, and environments.
_MIN_ROWS = 5


def compare_environments(task: Task, labels: np.ndarray, environments: Categories) -> list[str]:
    """Return what a user of IRM should know, in sentences."""
    known = environments.codes >= 0
    if len(environments.names) < 2:
        return ["Training has one environment only, which gives IRM nothing to work with."]
    cells = np.unique(environments.codes[known] * len(task.classes) + labels[known]) // len(task.classes)
    lone = [environments.names[code] for code in np.flatnonzero(np.bincount(cells) == 1)]
    findings = [f"These environments hold one class only, so IRM learns little from them: {', '.join(lone[:10])}."]
    indices = np.flatnonzero(known)[sample_indices(int(known.sum()), _SAMPLE[task.modality])]
    names, features = _simple_features(task, indices)
    strongest = _strongest_change(features, labels[indices], environments.codes[indices])
    if strongest is None:
        verdict = (
            f"No {'word' if task.modality == 'text' else 'coarse colour'} is clearly tied to the label more in one "
            "environment than in another. Unless they differ in something finer, IRM has little to work with."
        )
    else:
        feature, label, high, low = strongest
        verdict = (
            f"The environments differ in a way that IRM can use: {names[feature]} goes with {task.classes[label]!r} "
            f"more in {environments.names[high]!r} than in {environments.names[low]!r}."
        )
    return [*findings * bool(lone), verdict]


def _simple_features(task: Task, indices: np.ndarray) -> tuple[list[str], np.ndarray]:
    rows = stored_rows(task.splits["train"], task.inputs, indices)
    if task.modality == "text":
        words, table = word_table(rows, most=1000, least_rows=20)
        return [f"the word {word!r}" for word in words], table
    spots = [f"{row} {column}" for row in ("top", "middle", "bottom") for column in ("left", "centre", "right")]
    names = [f"{colour} at the {spot}" for spot in spots for colour in ("red", "green", "blue")]
    blank = np.zeros(len(names))  # A broken image is named when it is read for training.
    patches = [blank if fault_of(one) else np.array(thumbnail(one, 24).resize((3, 3))).ravel() for (one,) in rows]
    return names, np.array(patches, dtype=np.float32)


def _strongest_change(features: np.ndarray, labels: np.ndarray, codes: np.ndarray) -> tuple[int, int, int, int] | None:
    """Return the feature, the class, and the two environments where their correlation differs most, if it does."""
    if not features.size:
        return None
    classes, best, least = _commonest(labels), None, 1.0
    for label in classes:
        gaps, weights, used = [], [], []
        sides = [side for side in (labels == label, labels != label) if side.any()]
        variances = sum(side.mean() * features[side].var(0) for side in sides) + 1e-9
        for code in _commonest(codes):
            inside, outside = (features[(codes == code) & side] for side in (labels == label, labels != label))
            if min(len(inside), len(outside)) >= _MIN_ROWS:
                gaps.append(inside.mean(0) - outside.mean(0))
                # A rare word's variance may be 0 by chance, so the pooled variance is a lower bound.
                spread = [np.maximum(part.var(0), variances) / len(part) for part in (inside, outside)]
                weights.append(1 / sum(spread))
                used.append(int(code))
        if len(used) > 1:
            table = np.array(gaps)
            statistic = (np.array(weights) * (table - np.average(table, 0, weights)) ** 2).sum(0)
            feature = int(statistic.argmax())
            probability = chdtrc(len(used) - 1, statistic[feature]) * features.shape[1] * len(classes)
            if probability < min(least, _LEVEL):
                least, best = (
                    probability,
                    (feature, int(label), used[table[:, feature].argmax()], used[table[:, feature].argmin()]),
                )
    return best


def _commonest(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")[:_MAX_COMPARED]]
