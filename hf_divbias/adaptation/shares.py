"""The target's class shares, which are uncertain and may be zero."""

import numpy as np
from scipy.special import gammaln, softmax

_ALL_PRESENT = 0.5  # The prior probability that the target has every class.
_CONCENTRATION = 2.0  # Of the Dirichlet prior. Queried rows are spread over the classes more evenly than the target.
_PSEUDO_COUNT = 0.3  # In labels.
_LEAST_SUPPORT = 0.04  # Of the share of a typical row's class.


def supported(scores: np.ndarray) -> np.ndarray:
    """Return a mask of the classes, (classes,), that get the top score, (rows, classes), in enough rows."""
    shares = np.bincount(scores.argmax(1), minlength=scores.shape[1]) / len(scores)
    return shares > _LEAST_SUPPORT * np.square(shares).sum()


def presence(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return the probability that each class occurs in the target, (classes,), given some rows' labels.

    A priori, either all classes occur, or any smaller number is equally likely. The shares of those that do follow a
    symmetric Dirichlet distribution. The more labels repeat a few classes, the less likely it is that others exist.
    """
    seen = np.bincount(labels, minlength=classes) > 0
    found = int(seen.sum())
    if found in (0, classes):
        return np.ones(classes)
    counts, a = np.arange(found, classes + 1), _CONCENTRATION
    prior = np.where(counts == classes, _ALL_PRESENT, (1 - _ALL_PRESENT) / (classes - 1))
    fits = gammaln(counts + 1) - gammaln(counts - found + 1) + gammaln(a * counts) - gammaln(a * counts + len(labels))
    return np.where(seen, 1.0, softmax(np.log(prior) + fits) @ (counts - found) / (classes - found))


def log_shares(logits: np.ndarray) -> np.ndarray:
    """Return the log of the class shares, (classes,), that these logits, (rows, classes), imply."""
    return np.log(softmax(logits, 1).mean(0) + 1 / logits.size)


def uniform_prior_bias(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the class-prior correction, (classes,), for the target's logits under a head fitted to these labels.

    It is minus the log of each class's share, with two bounds, since a tiny share makes it huge. A share that few
    labels cannot tell from zero gets a pseudo-count. And a class is lifted above an average one only in proportion to
    the probability that it occurs at all.
    """
    bias = -np.log(np.exp(log_shares(logits)) + _PSEUDO_COUNT / len(labels))
    present = presence(labels, len(bias))
    return bias - (1 - present) * np.maximum(bias - np.log(present.sum()), 0)
