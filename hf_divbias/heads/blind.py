"""A head that is blind to cues that the user names: words, an audit's findings, or what a column marks.

A cue's directions in the features are measured, by taking it out of rows and putting it into others, or by comparing
rows of one class that the column marks differently. The head is then fitted as the control is, on rows in which the
cue tells nothing, with a penalty on those directions. A fifth of the comparisons is kept back, to measure the cue's
effect before and after.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import softmax

from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.definitions import restore_cue
from hf_divbias.auditing.named import NamedWords
from hf_divbias.auditing.regions import Region, joined_regions
from hf_divbias.auditing.sample import Sample
from hf_divbias.errors import UserError
from hf_divbias.features.affine import Affine
from hf_divbias.heads.control import fit_control, rare_classes_first
from hf_divbias.heads.edits import Editor, Pairs
from hf_divbias.heads.kind import Candidate, FitData, LabelledRows, NamedCue
from hf_divbias.heads.pool import HeadKind, Pool
from hf_divbias.models.multi_head import CONTROL

BLIND = "blind"  # The head's id.

_MOST_TEXTS, _MOST_IMAGES, _CHECKED_ROWS, _MOST_MARKS = 50_000, 4000, 100, 100
_KEPT_BACK = 5  # One in so many.
_FIRMNESS = 1.0  # The cost of the squared change that the cue makes to the logits, beside a row's cross-entropy.
_FIRMNESS_FOR_PAINT = 0.1  # A backbone mixes a scene with its subject, so painting moves the class too.


class Blind(HeadKind):
    """It is what the user asked for, so it needs no label to be taken."""

    description = (
        "fitted to ignore the cue that you named. Changing the cue moves the control's probabilities by {before:.1%} "
        "on average, and this head's by {after:.1%}"
    )
    switch, replaces_control = "ignores", True

    def fit(self, pool: Pool, data: FitData) -> dict[str, Candidate]:
        train, marks = data.train, data.cue.marks
        control = Affine.of(pool.head(CONTROL), pool.model.config.negative_slope)
        indices = np.random.default_rng(0).permutation(len(train.labels))[:_MOST_TEXTS]
        penalised: list[Pairs] = []
        checked: list[Pairs] = []
        if marks is not None:
            back = np.arange(len(train.labels)) % _KEPT_BACK == 0
            penalised, checked = [_marked_pairs(train, marks, ~back)], [_marked_pairs(train, marks, back)]
        if data.cue.words or data.cue.definitions:
            assert data.sample is not None and data.encode is not None
            if pool.model.config.modality == "image":
                indices = rare_classes_first(train.labels)[:_MOST_IMAGES]
            sample = data.sample(indices)
            editor = Editor(sample, train.features[indices], _cues(data.cue, sample, pool.model.device), data.encode)
            head = _fit_edited(editor, train.classes, None if marks is None else marks[indices], penalised)
            contrasts = editor.contrasts.items()  # Those of regions are never penalised.
            checked += [one if isinstance(cue, Region) else _part(one, kept_back=True) for cue, one in contrasts]
        else:
            rows = train.features[indices], train.labels[indices], train.classes
            head = fit_control(*rows, None if marks is None else marks[indices], _sum(_costs(penalised, _FIRMNESS)))[0]
        sides = [np.vstack(side) for side in zip(*checked, strict=True)]
        return {BLIND: Candidate(head.layers(), {"before": _effect(control, sides), "after": _effect(head, sides)})}


def check_cue(cue: NamedCue, labels: np.ndarray, sample: Callable[[np.ndarray], Sample] | None) -> None:
    """Refuse, before training, a cue that could not be measured. `sample` is as in `FitData`."""
    if cue.marks is None and not cue.words and not cue.definitions:
        raise UserError("ignore_words holds no word.")
    if cue.words or cue.definitions:
        rows = sample(rare_classes_first(labels)[:_CHECKED_ROWS]) if sample else None
        if rows is None or (cue.words and rows.form == "image"):
            raise UserError(
                "ignore_words needs rows of raw text, and ignore_findings raw text or images. For a cue in images, "
                "give an audit's finding as --ignore_findings, or mark it in a column: --ignore_column."
            )
        _cues(cue, rows, None)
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


def _cues(named: NamedCue, sample: Sample, device: torch.device | None) -> list[Cue]:
    """Return the cues to ignore. Regions come first, since they are found in images that are not yet edited."""
    cues = [restore_cue(definition, sample, device) for definition in named.definitions]
    regions = joined_regions([cue for cue in cues if isinstance(cue, Region)])
    words = [NamedWords(words=named.words)] if named.words else []
    return [*regions, *words, *(cue for cue in cues if not isinstance(cue, Region))]


def _fit_edited(editor: Editor, classes: int, marks: np.ndarray | None, penalised: Sequence[Pairs]) -> Affine:
    """Fit on the rows with the cues removed, with a penalty on their directions, or with weights that undo them."""
    weighted = [present for cue, present in editor.present.items() if cue.repair == "weights"]
    if codes := [*weighted, *([] if marks is None else [marks])]:
        marks = np.unique(np.stack(codes), axis=1, return_inverse=True)[1].ravel()
    edited = (one for cue, one in editor.contrasts.items() if cue.repair != "weights" and not isinstance(cue, Region))
    costs = _costs([*penalised, *(_part(pairs, kept_back=False) for pairs in edited)], _FIRMNESS)
    kept, removed = editor.without_cues()
    for region in (cue for cue in editor.present if isinstance(cue, Region)):
        painted, directions = editor.present[region][kept], region.directions(editor.sample, editor.features)
        costs += _costs([(removed[painted], editor.features[kept[painted]])], _FIRMNESS_FOR_PAINT)
        costs.append(_FIRMNESS * directions.T @ directions)
    return fit_control(removed, editor.labels[kept], classes, None if marks is None else marks[kept], _sum(costs))[0]


def _part(pairs: Pairs, kept_back: bool) -> Pairs:
    own = (np.arange(len(pairs[0])) % _KEPT_BACK == 0) == kept_back
    return pairs[0][own], pairs[1][own]


def _costs(pairs: Sequence[Pairs], firmness: float) -> list[np.ndarray]:
    """Return penalties, (features, features) each, under which the logits are the same within each pair."""
    changes = [after - before for before, after in pairs if len(before)]
    return [firmness * one.T @ one / len(one) for one in changes]


def _sum(costs: Sequence[np.ndarray]) -> np.ndarray | None:
    return np.sum(costs, axis=0) if costs else None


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
