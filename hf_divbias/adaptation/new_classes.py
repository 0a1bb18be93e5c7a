"""Classes that the training rows lack. Before any label, such a class gets the target rows that fit no other."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from hf_divbias.adaptation.graph import TargetGraph, logit_spread
from hf_divbias.adaptation.hypotheses import Posterior
from hf_divbias.adaptation.labels import Labels
from hf_divbias.adaptation.shares import log_shares
from hf_divbias.features.affine import TINY, Affine, centred, label_log_probabilities, weighted_sum
from hf_divbias.features.repeats import kth_smallest, squared_distances
from hf_divbias.heads.control import fit_logistic

_LEAST_SURE = 0.3  # The share of the target rows that a new class starts with.
_STRENGTH, _FOLDS = 0.1, 3
_SHARES = {0.0: 0.1, 0.3: 0.2, 0.6: 0.7}  # Of the refitted head, and the prior of each.
_TEMPERING = 0.5  # Held-out fits share most labels, so their errors tell less than fresh ones.
_RESTRAINT = 0.5  # Of the log of how much commoner than an average class a new one is.
_LEAST_ASKED, _MOST_ASKED = 16, 1 / 3  # Labels in all, and a new class's share of them.


def novelty(source: np.ndarray, target: TargetGraph) -> Affine:
    """Return a linear function that follows the distance from a target row to the nearest training rows.

    It has one output, with a mean of 0 and a deviation of 1 on the target. `source` is (rows, features).
    """
    unit = target.scaling(target.rows)
    distances = np.sqrt(np.maximum(kth_smallest(squared_distances(unit, target.scaling(source)), 1), 0))
    fitted = target.scaling.head(target.ridge @ (distances - distances.mean())[:, None], np.zeros(1))
    return fitted.times(1 / (fitted(target.rows).std() + TINY))


def widened(head: Affine, count: int, unlike: Affine, target: np.ndarray) -> Affine:
    """Give a head `count` more classes, which win where its own largest logit is low and `unlike` is high."""
    known = len(head.bias)
    top = centred(head(target)).max(1)
    new = np.arange(known + count) >= known
    extra = unlike.times(top.std()).plus(np.quantile(top, _LEAST_SURE)).mixed(1.0 * new[None])
    return weighted_sum([head.with_mean_classes(count), extra], [1, 1])


def with_refit(fitted: Posterior, source: Labels, labels: Labels, target: np.ndarray) -> Posterior:
    """Mix in a logistic regression on the training rows and the labels, as far as held-out labels bear it out.

    A correction sees no training row, and so cannot tell which regions a new class must leave to the old ones.
    """
    classes, current = len(fitted.to_uniform), labels.current
    earlier = labels.earlier
    known = source + earlier[(earlier.classes > source.classes.max()) | (fitted.carried > 0.5)]

    def refit(rows: Labels) -> Affine:
        return fit_logistic(rows.rows, rows.classes, classes, _STRENGTH, balanced=True)

    head = refit(known + current)
    factor = logit_spread(fitted.logits) / logit_spread(head(target))
    head, held_out = head.times(factor).plus(-fitted.to_uniform), np.empty_like(fitted.held_out)
    folds = np.argsort(np.argsort(current.classes, kind="stable")) % _FOLDS
    for fold in np.unique(folds):
        own = folds == fold
        held_out[own] = factor * refit(known + current[~own])(current.rows[own]) - fitted.to_uniform
    shares = np.array(list(_SHARES))
    mixed = fitted.held_out + shares[:, None, None] * (held_out - fitted.held_out)
    evidence = _TEMPERING * label_log_probabilities(mixed, fitted.labels).sum(1)
    share = float(softmax(evidence + np.log(list(_SHARES.values()))) @ shares)
    head = weighted_sum([fitted.head, head], [1 - share, share])
    return replace(fitted, head=head, logits=head(target), held_out=(1 - share) * fitted.held_out + share * held_out)


def restraint(fitted: Posterior, known: int) -> np.ndarray:
    """Return a bias, (classes,), against the large ones among the classes from `known` on, for balanced accuracy.

    The class-prior correction lifts rare classes with caution, so a class such as `other` would take their hard rows.
    """
    excess = np.maximum(log_shares(fitted.logits) + np.log(len(fitted.to_uniform)), 0)
    return -_RESTRAINT * excess * (np.arange(len(excess)) >= known)


def asked_enough(fitted: Posterior, known: int) -> np.ndarray:
    """Return a mask of the sample's rows, (sample,), that seem to be of a new class which has taken many questions."""
    counts = np.bincount(fitted.labels, minlength=len(fitted.to_uniform))
    full = (counts > max(_MOST_ASKED, 2 / len(counts)) * counts.sum()) & (np.arange(len(counts)) >= known)
    return full[(fitted.logits + fitted.to_uniform).argmax(1)] & (counts.sum() >= _LEAST_ASKED)
