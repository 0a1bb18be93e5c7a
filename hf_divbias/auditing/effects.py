"""Change a cue, and measure what the model does."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np
from scipy import stats
from scipy.special import softmax

from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.examples import Examples
from hf_divbias.auditing.records import Contrast, Effect
from hf_divbias.auditing.sample import Row
from hf_divbias.errors import UserError
from hf_divbias.metrics.functions import LEVEL

Function: TypeAlias = Callable[[Sequence[Row]], np.ndarray]
"""Takes up to 128 rows, and returns (rows, classes) logits or (rows, features) features."""

_BLOCK, _LEVEL, _LEAST_CHANGE = 128, 0.05, 0.02


@dataclass
class BudgetedModel:
    """Calls the model in blocks, and counts the rows against a budget."""

    logits: Function
    features: Function | None
    budget: int
    spent: int = 0

    @property
    def left(self) -> int:
        """The number of rows that the budget still allows."""
        return self.budget - self.spent

    def probabilities(self, rows: Iterable[Row]) -> np.ndarray:
        """Return (rows, classes)."""
        return softmax(self._run(self.logits, rows), axis=1)

    def describe(self, rows: Iterable[Row]) -> np.ndarray:
        """Return the features, or failing those the logits."""
        return self._run(self.features or self.logits, rows)

    def _run(self, function: Function, rows: Iterable[Row]) -> np.ndarray:
        waiting, results = iter(rows), []
        while block := list(islice(waiting, _BLOCK)):
            self.spent += len(block)
            assert self.left >= 0
            results.append(np.asarray(function(block), dtype=float))
            if not np.isfinite(results[-1]).all():
                raise UserError("The model's outputs are not all finite numbers, so it cannot be audited.")
        return np.concatenate(results)


def measure_effect(
    cue: Cue, present: np.ndarray, train: Examples, model: BudgetedModel, pairs: int, tests: int, seed: int
) -> Effect:
    """Remove the cue from some training rows, add it to as many others, and measure the change in the answers.

    Each row costs two model calls. An edit that only degrades a row has opposite effects in the two halves, so it
    cancels out.
    """
    rng = np.random.default_rng(seed)  # A cue's effect does not depend on which cues came before it.
    cued, others = rng.permutation(np.flatnonzero(present)), rng.permutation(np.flatnonzero(~present))
    taken = min(len(cued), max(pairs // 2, pairs - len(others)))
    indices, row = [*cued[:taken], *others[: pairs - taken]], train.sample.row
    contrasts = [
        cue.contrast(row(n), present[n], row(rng.choice(others if present[n] else cued)), rng) for n in indices
    ]
    answers = model.probabilities(one for pair in contrasts for one in pair).reshape(len(indices), 2, -1)
    own, chosen = answers[..., cue.label], answers.argmax(2) == cue.label
    changes = (own[:, 1] - own[:, 0]).round(6)  # Padding moves the last digits.
    margin, best = stats.t.ppf((1 + LEVEL) / 2, len(changes) - 1) * stats.sem(changes), int(changes.argmax())
    return Effect(
        change=changes.mean(),
        interval=(changes.mean() - margin, changes.mean() + margin),
        level=LEVEL,
        flipped=(chosen[:, 1] & ~chosen[:, 0]).mean(),
        rows=len(changes),
        p_value=min(1.0, tests * _signed_rank_test(changes)),
        largest=_contrast(cue, train, indices[best], contrasts[best], own[best]),
    )


def is_significant(effect: Effect) -> bool:
    """Say whether an effect is both significant and large enough to matter."""
    return effect.p_value <= _LEVEL and effect.change >= _LEAST_CHANGE


def _signed_rank_test(changes: np.ndarray) -> float:
    if np.count_nonzero(changes) < 2:
        return 1.0
    return float(stats.wilcoxon(changes[changes != 0], alternative="greater").pvalue)


def _contrast(cue: Cue, train: Examples, index: int, pair: tuple[Row, Row], probabilities: np.ndarray) -> Contrast:
    cued = pair[1][cue.column or 0]
    around = next((start for start, _ in cue.spans(cued)), None) if isinstance(cued, str) else None
    without, with_cue = (train.of(index, cue, row, around) for row in pair)
    return Contrast(without_cue=without, with_cue=with_cue, probabilities=tuple(probabilities))
