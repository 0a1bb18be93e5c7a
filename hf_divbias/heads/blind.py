"""A head that is blind to a cue that the user names: words, or what a column marks.

The cue's directions in the features are measured, by striking the words out and putting them in, or by comparing rows
of one class that the column marks differently. The head is then fitted as the control is, on rows in which the cue
tells nothing, with a penalty on those directions. A fifth of the comparisons is kept back, to measure the cue's effect
before and after.
"""

import re
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from hf_divbias.errors import UserError
from hf_divbias.features.affine import Affine
from hf_divbias.heads.control import fit_control
from hf_divbias.heads.kind import Candidate, FitData, LabelledRows, NamedCue
from hf_divbias.heads.pool import HeadKind, Pool
from hf_divbias.models.multi_head import CONTROL

BLIND = "blind"  # The head's id.

_MOST_ROWS, _STRUCK_ROWS, _PLANTED_ROWS, _MOST_MARKS = 50_000, 8000, 1000, 100
_KEPT_BACK = 5  # One in so many.
_FIRMNESS = 1.0  # The cost of the squared change that the cue makes to the logits, beside a row's cross-entropy.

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
        train, marks = data.train, data.cue.marks
        indices = np.random.default_rng(0).permutation(len(train.labels))[:_MOST_ROWS]
        features, pairs = train.features[indices], []
        if data.cue.words:
            indices, features, (before, after) = _without_words(data, indices)
            back = np.arange(len(before)) % _KEPT_BACK == 0
            pairs.append([(before[part], after[part]) for part in (~back, back)])
        if marks is not None:
            back = np.arange(len(train.labels)) % _KEPT_BACK == 0
            pairs.append([_marked_pairs(train, marks, part) for part in (~back, back)])
        fitted, checked = zip(*pairs, strict=True)
        changes = [after - before for before, after in fitted]
        cue = _FIRMNESS * np.sum([change.T @ change / max(len(change), 1) for change in changes], axis=0)
        head = fit_control(
            features, train.labels[indices], train.classes, None if marks is None else marks[indices], cue
        )[0]
        sides = [np.vstack(side) for side in zip(*checked, strict=True)]
        control = Affine.of(pool.head(CONTROL), pool.model.config.negative_slope)
        effects = {"before": _effect(control, sides), "after": _effect(head, sides)}
        return {BLIND: Candidate(head.layers(), effects)}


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


def _without_words(data: FitData, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pairs]:
    """Return training rows, by their indices, with the features that they have once the words are struck out.

    The pairs are those rows before and after, and other rows before and after one of the words is put in.
    """
    assert data.texts is not None and data.encode is not None
    rng, words, pattern = np.random.default_rng(0), data.cue.words, word_pattern(data.cue.words)
    texts = data.texts(indices)
    having = np.any([[bool(pattern.search(text)) for text in column] for column in texts.values()], axis=0)
    struck, planted = np.flatnonzero(having)[:_STRUCK_ROWS], np.flatnonzero(~having)[:_PLANTED_ROWS]
    changed: dict[str, list[str]] = {}
    for side, (name, column) in enumerate(texts.items()):
        changed[name] = [" ".join(pattern.sub(" ", column[index]).split()) or " " for index in struck.tolist()]
        for index in planted.tolist():
            parts = column[index].split()
            if index % len(texts) == side:
                parts.insert(rng.integers(len(parts) + 1), words[int(rng.integers(len(words)))])
            changed[name].append(" ".join(parts))
    before, after = data.train.features[indices[np.concatenate([struck, planted])]], data.encode(changed)
    features = np.vstack([after[: len(struck)], data.train.features[indices[~having]]])
    return np.concatenate([indices[struck], indices[~having]]), features, (before, after)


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


def _effect(head: Affine, pairs: Sequence[np.ndarray]) -> float:
    """Return the share of the probability that moves to other classes when the cue changes."""
    if not len(pairs[0]):
        return float("nan")
    return float(np.abs(softmax(head(pairs[0]), 1) - softmax(head(pairs[1]), 1)).sum(1).mean() / 2)
