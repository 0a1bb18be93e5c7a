"""A head that is blind to a cue that the user names: words, or what a column marks.

The cue's directions in the features are measured, by striking the words out and putting them in, or by comparing rows
of one class that the column marks differently. The head is then fitted as the control is, with those directions
shrunk to almost nothing. A fifth of the comparisons is kept back, to measure the cue's effect before and after.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from hf_divbias.errors import UserError
from hf_divbias.features.affine import Scaling, softmax
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import Candidate, FitData, HeadKind, LabelledRows, NamedCue
from hf_divbias.heads.pool import Pool
from hf_divbias.models.multi_head import CONTROL

_SEARCHED_ROWS, _STRUCK_ROWS, _PLANTED_ROWS, _MOST_MARKS = 20_000, 1500, 1000, 100
_KEPT_BACK = 5  # One in so many.
_FIRMNESS = 1000.0  # How much more a direction costs if it holds all of the cue's variance.

Pairs = tuple[np.ndarray, np.ndarray]
"""Features that differ in the cue alone, (pairs, features) each."""


class Blind(HeadKind):
    """It is what the user asked for, so it needs no label to be taken."""

    description = (
        "fitted to ignore the cue that you named. Changing the cue moves the control's probabilities by {before:.1%} "
        "on average, and this head's by {after:.1%}"
    )
    switch, replaces_control = "ignores", True

    def fit(self, pool: Pool, data: FitData) -> dict[str, Candidate]:
        train, features, labels = data.train, [data.train.features], [data.train.labels]
        fitted: list[Pairs] = []
        checked: list[Pairs] = []
        if data.cue.words:
            indices, (before, after) = _word_pairs(data)
            back = np.arange(len(indices)) % _KEPT_BACK == 0
            fitted, checked = [(before[~back], after[~back])], [(before[back], after[back])]
            features, labels = [*features, after[~back]], [*labels, train.labels[indices[~back]]]
        if data.cue.marks is not None:
            back = np.arange(len(train.labels)) % _KEPT_BACK == 0
            fitted.append(_marked_pairs(train, data.cue.marks, ~back))
            checked.append(_marked_pairs(train, data.cue.marks, back))
        scaling = Scaling.of(train.features[:_SEARCHED_ROWS])
        shrink = _shrinking([(after - before) / scaling.length for before, after in fitted], len(scaling.centre))
        head = fit_control(
            np.vstack([scaling(part) @ shrink for part in features]), np.concatenate(labels), train.classes
        )[0]
        head = scaling.head(shrink @ head.weight, head.bias)
        pairs = [np.vstack(side) for side in zip(*checked, strict=True)]
        effects = {"before": _effect(lambda rows: _control(pool, rows), pairs), "after": _effect(head, pairs)}
        return {"blind": Candidate(head.layers(), effects)}


def check_cue(cue: NamedCue, labels: np.ndarray, has_texts: bool) -> None:
    """Refuse, before training, a cue that could not be measured."""
    if cue.marks is None and not cue.words:
        raise UserError("ignore_words holds no word.")
    if cue.words and not has_texts:
        raise UserError("ignore_words needs rows of raw text. For images, mark the cue in a column: --ignore_column.")
    if cue.marks is None:
        return
    if len(np.unique(cue.marks)) > _MOST_MARKS:
        raise UserError(f"ignore_column has over {_MOST_MARKS} different values. It must mark a cue, such as a site.")
    cells, counts = np.unique(np.stack([labels, cue.marks]), axis=1, return_counts=True)
    if np.bincount(cells[0][counts >= _KEPT_BACK], minlength=1).max() < 2:
        raise UserError(
            "ignore_column has one value for each class, so its cue cannot be told from the class. Add rows of one "
            f"class with another value ({_KEPT_BACK} or more), or label target rows with ask."
        )


def word_pattern(words: Sequence[str]) -> re.Pattern[str]:
    """Return what finds these words or phrases, whole and in any letter case."""
    forms = (r"\s*".join(map(re.escape, word.split())) for word in sorted(words, key=len, reverse=True))
    edged = (r"(?<!\w)" * bool(re.match(r"\w", form)) + form + r"(?!\w)" * form[-1].isalnum() for form in forms)
    return re.compile("|".join(edged), re.IGNORECASE)


def _word_pairs(data: FitData) -> tuple[np.ndarray, Pairs]:
    """Strike the words from training texts that have them, and put one into others. Return these texts' indices too."""
    assert data.texts is not None and data.encode is not None
    rng, words, pattern = np.random.default_rng(0), data.cue.words, word_pattern(data.cue.words)
    order = rng.permutation(len(data.train.labels))[:_SEARCHED_ROWS]
    texts = data.texts(order)
    having = np.any([[bool(pattern.search(text)) for text in column] for column in texts.values()], axis=0)
    struck, planted = np.flatnonzero(having)[:_STRUCK_ROWS], np.flatnonzero(~having)[:_PLANTED_ROWS]
    changed: dict[str, list[str]] = {}
    for side, (name, column) in enumerate(texts.items()):
        changed[name] = [" ".join(pattern.sub(" ", column[index]).split()) or " " for index in struck]
        for index in planted.tolist():
            parts = column[index].split()
            if index % len(texts) == side:
                parts.insert(rng.integers(len(parts) + 1), words[rng.integers(len(words))])
            changed[name].append(" ".join(parts))
    indices = order[np.concatenate([struck, planted])]
    return indices, (data.train.features[indices], data.encode(changed))


def _marked_pairs(train: LabelledRows, marks: np.ndarray, used: np.ndarray) -> Pairs:
    """Within each class, set the mean of each mark's rows against that of the commonest mark's."""
    usual: list[np.ndarray] = []
    others: list[np.ndarray] = []
    for label in np.unique(train.labels):
        own = used & (train.labels == label)
        values, counts = np.unique(marks[own], return_counts=True)
        means = [train.features[own & (marks == value)].mean(0) for value in values[np.argsort(-counts)]]
        usual, others = usual + means[:1] * (len(means) - 1), others + means[1:]
    return np.reshape(usual, (-1, train.features.shape[1])), np.reshape(others, (-1, train.features.shape[1]))


def _shrinking(differences: list[np.ndarray], width: int) -> np.ndarray:
    """Return the map, (features, features), that shrinks the directions in which these differences lie."""
    unit = [part / (np.linalg.norm(part) + 1e-9) for part in differences]
    values, vectors = np.linalg.eigh(sum((part.T @ part for part in unit), np.zeros((width, width))))
    return ((vectors * (1 + _FIRMNESS * values.clip(0)) ** -0.5) @ vectors.T).astype(np.float32)


def _control(pool: Pool, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([block.numpy() for block in pool.logits_of(CONTROL, rows.astype(np.float32))])


def _effect(head: Callable[[np.ndarray], np.ndarray], pairs: Sequence[np.ndarray]) -> float:
    """Return the share of the probability that moves to other classes when the cue changes."""
    if not len(pairs[0]):
        return float("nan")
    return float(np.abs(softmax(head(pairs[0])) - softmax(head(pairs[1]))).sum(1).mean() / 2)
