"""Every head's scores on one split, in the form that results.json holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hf_divbias.data.columns import Categories
from hf_divbias.diagnostics import metrics


@dataclass(frozen=True)
class Predictions:
    """Predicted class indices.

    Attributes:
        heads: (heads, rows). Where there are several, the first is the control.
        ensemble: (rows,), from the summed logits of the diverse heads.
        diverse: The indices of those.
    """

    heads: np.ndarray
    ensemble: np.ndarray
    diverse: slice

    @classmethod
    def from_logits(cls, blocks: Iterable[Tensor], num_diverse: int) -> "Predictions":
        """Reduce logits, in blocks of the shape (rows, heads, classes), without keeping them."""
        heads, ensemble, diverse = [], [], slice(1, 1 + num_diverse)
        for logits in blocks:
            small = np.min_scalar_type(logits.shape[-1])
            heads.append(logits.max(-1).indices.T.numpy().astype(small))
            ensemble.append(logits[:, diverse].sum(1).argmax(-1).numpy().astype(small))
        return cls(np.concatenate(heads, axis=1), np.concatenate(ensemble), diverse)


def score_model(predictions: np.ndarray, labels: np.ndarray, groups: Categories) -> dict[str, Any]:
    """Return one classifier's scores."""
    by_group = metrics.group_accuracies(predictions, labels, groups.codes)
    sizes = np.bincount(groups.codes)
    return {
        "accuracy": metrics.accuracy(predictions, labels),
        "balanced_accuracy": metrics.balanced_accuracy(predictions, labels),
        "macro_f1": metrics.macro_f1(predictions, labels),
        "worst_group_accuracy": min(by_group.values()),
        "groups": {groups.names[code]: {"rows": int(sizes[code]), "accuracy": by_group[code]} for code in by_group},
    }


def score_heads(predictions: Predictions, labels: np.ndarray, ids: Sequence[str]) -> dict[str, Any]:
    """Return each head's accuracy, and the mean, ensemble and oracle of the diverse heads."""
    each = [metrics.accuracy(head, labels) for head in predictions.heads]
    return {
        "each": dict(zip(ids, each, strict=True)),
        "control": each[0],
        "mean": float(np.mean(each[predictions.diverse])),
        "ensemble": metrics.accuracy(predictions.ensemble, labels),
        "oracle": max(each[predictions.diverse]),
    }


def against_control(predictions: np.ndarray, control: np.ndarray, labels: np.ndarray) -> dict[str, int]:
    """Count the rows that only this head has right, and those that only the control has."""
    own, other = predictions == labels, control == labels
    return {"gained": int((own & ~other).sum()), "lost": int((other & ~own).sum())}


def agreement_with_control(predictions: Predictions, ids: Sequence[str]) -> dict[str, float]:
    """Return the share of rows on which each head says what the control says. It needs no labels."""
    return {
        name: metrics.accuracy(head, predictions.heads[0]) for name, head in zip(ids, predictions.heads, strict=True)
    }


def only_class(predictions: np.ndarray, labels: np.ndarray) -> int | None:
    """Return the class that is predicted for every row although the labels differ, if there is one."""
    return int(predictions[0]) if np.ptp(predictions) == 0 and np.ptp(labels) > 0 else None
