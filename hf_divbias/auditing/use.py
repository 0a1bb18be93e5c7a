"""Compare target or test rows with the training rows: do they differ, and does a cue's correlation fail in them?"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from PIL import ImageOps

from hf_divbias.auditing import content
from hf_divbias.auditing.correlations import (
    contingency_table,
    kept_with_labels,
    loss_with_labels,
    loss_without_labels,
    marks_most,
    measure_correlation,
)
from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.effects import BudgetedModel
from hf_divbias.auditing.examples import Examples
from hf_divbias.auditing.records import Correlation, Difference, InUse, Sign, Verdict
from hf_divbias.auditing.sample import Row, Sample
from hf_divbias.auditing.shift import LEAST_TESTED, two_sample_test

FAIL_LEVEL = 0.01  # For all cues together, in each of the target and the test rows.

_COMPARED_TEXTS, _DESCRIBED_IMAGES, _CROP = 3000, 600, 0.125
_NO_SIGN, _CONFIRMED, _GIVEAWAY = 0.1, 0.05, 0.4


@dataclass(frozen=True)
class Candidate:
    """A cue that is correlated with its class, with masks of the training rows that have the cue and the class."""

    cue: Cue
    present: np.ndarray
    in_class: np.ndarray
    correlation: Correlation


def compare(train: Sample, use: Examples, rng: np.random.Generator) -> Difference | None:
    """Test whether the rows differ from the training rows, unless there are too few.

    The model's features are not used: a model that was fitted to the training rows can tell them from any others.
    """
    samples = train, use.sample
    taken = [_distinct(sample, rng)[:_COMPARED_TEXTS] for sample in samples]
    if min(map(len, taken)) < LEAST_TESTED:
        return None
    if train.form == "image":
        values = content.standardised(np.concatenate([*map(content.image_features, samples, taken)]))
    else:
        values = _words(samples, taken, [])
    shift, scores = two_sample_test(values, _is_target(taken))
    unlike = taken[1][np.argsort(-scores[len(taken[0]) :])].tolist()
    examples = use.several(unlike) if shift.found else []
    signs: list[Sign] = ["overall"] if shift.found else []
    return Difference(detected=shift.found, auc=shift.auc, p_value=shift.p_value, examples=examples, signs=signs)


def judge_with_labels(found: Candidate, use: Sample, differs: bool, tests: int) -> InUse:
    """Test the correlation again in labelled rows."""
    present, in_class = found.cue.present(use), np.asarray(use.labels) == found.cue.label
    tables = contingency_table(found.present, found.in_class), contingency_table(present, in_class)
    p_value = loss_with_labels(*tables)
    holds = p_value is not None and (
        kept_with_labels(*tables) <= _CONFIRMED if differs else _seems_to_hold(found, p_value)
    )
    return _in_use_record(present, measure_correlation(present, in_class), p_value, holds, tests)


def judge_without_labels(
    candidates: Sequence[Candidate],
    train: Sample,
    use: Sample,
    differs: bool,
    model: BudgetedModel,
    rng: np.random.Generator,
) -> list[InUse]:
    """Test the correlations in unlabelled rows, using the rest of each row in place of its label.

    A simple classifier guesses the class from rows in which all these cues are hidden. A cue agrees with it in
    training, since both follow the label. If the rest of the rows is as in training and the agreement is gone, the
    correlation has failed. If the rest has changed too, the guesses cannot be trusted and nothing is concluded.
    """
    samples, cues = (train, use), [found.cue for found in candidates]
    most = min(_DESCRIBED_IMAGES, model.left // 2) if train.form == "image" else _COMPARED_TEXTS
    taken = [_distinct(sample, rng)[:most] for sample in samples]
    usable = any(cue.hidable for cue in cues) and min(map(len, taken)) >= LEAST_TESTED
    values = _features_without_cues(samples, taken, cues, model) if usable else None
    if values is not None and two_sample_test(values, _is_target(taken))[0].found:
        values = None
    scores: dict[int, list[np.ndarray]] = {}
    verdicts = []
    for found in candidates:
        present, label, p_value = found.cue.present(use), found.cue.label, None
        if values is not None and found.cue.hidable:
            if label not in scores:
                scores[label] = content.class_scores(values, found.in_class[taken[0]], rng)
            masks = [found.present[taken[0]], present[taken[1]]]
            p_value = loss_without_labels(masks, scores[label], marks_most(found.correlation))
        holds = p_value is not None and not differs and _seems_to_hold(found, p_value)
        verdicts.append(_in_use_record(present, None, p_value, holds, len(candidates)))
    return verdicts


def _seems_to_hold(found: Candidate, p_value: float) -> bool:
    """Clear a weak cue that gave no sign of failing. A strong one is never cleared by rows like the training rows."""
    return p_value > _NO_SIGN and found.correlation.strength < _GIVEAWAY


def _in_use_record(
    present: np.ndarray, tie: Correlation | None, p_value: float | None, holds: bool, tests: int
) -> InUse:
    corrected = None if p_value is None else min(1.0, tests * p_value)
    fails = corrected is not None and corrected <= FAIL_LEVEL
    verdict: Verdict = "fails" if fails else "holds" if holds else "unknown"
    return InUse(verdict=verdict, share=present.mean(), tie=tie, p_value=corrected)


def _distinct(sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled indices of rows that share no text or image, since a classifier would memorise repeats."""
    if sample.form == "image":
        keys: list[Sequence[Hashable]] = [[grid.tobytes() for grid in sample.grids]]
    else:  # A text that most pairs share, such as a fixed question, makes no repeat.
        varied = [column for column in sample.spaced if len({*column}) > len(column) // 10]
        keys = [list(zip(*sample.spaced, strict=True)), *varied]
    indices = rng.permutation(len(sample)).tolist()
    for column in keys:
        indices = list({column[index]: index for index in indices}.values())
    return rng.permutation(indices)


def _is_target(taken: Sequence[np.ndarray]) -> np.ndarray:
    return np.repeat([False, True], [*map(len, taken)])


def _features_without_cues(
    samples: Sequence[Sample], taken: Sequence[np.ndarray], cues: Sequence[Cue], model: BudgetedModel
) -> content.Matrix:
    """Return features of the rows with the cues hidden."""
    if samples[0].form != "image":
        return _words(samples, taken, sorted(cues, key=lambda cue: cue.kind == "length"))  # Words add to the length.
    rows = (
        _image_without_cues(sample, index, cues)
        for sample, indices in zip(samples, taken, strict=True)
        for index in indices
    )
    return content.standardised(model.describe(rows))


def _words(samples: Sequence[Sample], taken: Sequence[np.ndarray], hidden: Sequence[Cue]) -> content.Matrix:
    def visible(tokens: list[str], column: int) -> list[str]:
        return reduce(lambda left, cue: cue.hide_tokens(left) if cue.column == column else left, hidden, tokens)

    return content.word_matrix(
        [
            [visible(tokens[index], column) for column, tokens in enumerate(sample.tokens)]
            for sample, indices in zip(samples, taken, strict=True)
            for index in indices
        ]
    )


def _image_without_cues(sample: Sample, index: int, cues: Sequence[Cue]) -> Row:
    """Return an image without its marks, its rim, its colours and its brightness."""
    image = reduce(lambda left, cue: cue.hide_pixels(left), cues, sample.image(index))
    return (ImageOps.equalize(ImageOps.crop(image, int(_CROP * min(image.size))).convert("L")).convert("RGB"),)
