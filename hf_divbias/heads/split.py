"""Split class means into parts that vary independently on unlabelled rows.

In training, shortcuts and the true signal move together, so a class's mean feature vector is a sum, m_y = a_y + b_y.
Where they have come apart, a row lies near a_y + b_c, with classes y and c that are independent. Mean-field
expectation maximisation finds such parts, two or more. All features here are whitened, so the noise has unit variance.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product

import torch
from torch import Tensor, nn

MANY_CLASSES = 100  # Above this, swaps could reach only a few of the classes, and further parts cost too much.

_ROUNDS, _ROUNDS_AFTER_SWAP = 25, 8
_MOST_SWAPS = {2: 32, 3: 12}  # By the number of parts.
_LEAST_PROBABILITY = 1e-12  # Smaller ones multiply to subnormal numbers, on which a CPU is many times slower.
_IMAGINED_ROWS = 2.0  # They pull the parts towards zero.


@dataclass(frozen=True)
class Parts:
    """One split.

    Attributes:
        means: (parts, classes, features). They add up to the class means.
        probabilities: Each row's class by each part, (rows, parts, classes).
        offset: How far the rows as a whole lie from the training rows, (features,).
        fit: A lower bound on a row's mean log-likelihood, less a constant.
    """

    means: Tensor
    probabilities: Tensor
    offset: Tensor
    fit: float


def splits(whole: Tensor, shares: Tensor, rows: Tensor, guess: Tensor) -> Iterator[Parts]:
    """Yield the likeliest split that is found into one part, which leaves only the offset, then into two, and so on.

    Args:
        whole: The class means, (classes, features), whose mean by the classes' `shares` is zero.
        rows: (rows, features).
        guess: Each row's class by some classifier, which may follow any part.
    """
    yield _climb(whole[None], shares, rows, 0)
    nearest = (rows @ whole.T - whole.square().sum(1) / 2).argmax(1)
    starts = [nn.functional.one_hot(predicted, len(whole)).float()[:, None] for predicted in (guess, nearest)]
    swapping = 2 < len(whole) <= MANY_CLASSES
    while True:
        best = _likeliest(_climb(_with_the_rest(whole, rows, start), shares, rows, _ROUNDS) for start in starts)
        # EM tends to get stuck with the parts of some classes the wrong way round.
        swaps = list(product(combinations(range(len(best.means)), 2), range(len(whole))))
        for (first, second), label in (2 * swaps)[: _MOST_SWAPS.get(len(best.means), 0)] if swapping else ():
            means = best.means.clone()
            means[[first, second], label] = best.means[[second, first], label]
            best = _likeliest([best, _climb(means, shares, rows, _ROUNDS_AFTER_SWAP)])
        yield best
        starts = [best.probabilities]


def _likeliest(found: Iterable[Parts]) -> Parts:
    return max(found, key=lambda parts: parts.fit)


def _with_the_rest(whole: Tensor, rows: Tensor, probabilities: Tensor) -> Tensor:
    """Return the means that these classes have among the rows, and as a last part what they leave of the whole."""
    products = probabilities.flatten(1).T @ (rows - rows.mean(0))
    means = torch.linalg.solve(_pair_counts(probabilities), products).view(-1, *whole.shape)
    return torch.cat([means, (whole - means.sum(0))[None]])


def _pair_counts(probabilities: Tensor) -> Tensor:
    """Return how often each class of each part is expected together with each other, the imagined rows included."""
    flat = probabilities.flatten(1)
    return flat.T @ flat * _apart(*probabilities.shape[1:]) + (flat.sum(0) + _IMAGINED_ROWS).diag()


def _apart(parts: int, classes: int) -> Tensor:
    return 1 - torch.eye(parts).kron(torch.ones(classes, classes))


def _climb(means: Tensor, shares: Tensor, rows: Tensor, rounds: int) -> Parts:
    parts, classes, _ = means.shape
    # The directions in which the means can move while their sum stays the same.
    moves = torch.cat([-torch.ones(1, parts - 1), torch.eye(parts - 1)]).kron(torch.eye(classes))
    flat, centre, noise = means.flatten(0, 1), rows.mean(0), rows.var(0, correction=0).sum() / len(rows)
    offset, probabilities = _believed(centre, noise), shares.repeat(len(rows), parts, 1)
    order = means.square().sum((1, 2)).argsort(descending=True).tolist()
    for remaining in reversed(range(rounds + 1)):
        fits = (rows @ flat.T - flat @ offset - flat.square().sum(1) / 2).view_as(probabilities) + shares.log()
        overlaps = (flat @ flat.T * _apart(parts, classes)).view(-1, parts, classes)
        for part in 2 * order:
            own = (fits[:, part] - probabilities.flatten(1) @ overlaps[:, part]).softmax(1)
            probabilities[:, part] = nn.functional.threshold(own, _LEAST_PROBABILITY, 0)
        if not remaining:
            break
        predicted, counts = probabilities.flatten(1), _pair_counts(probabilities)
        slope = predicted.T @ rows - predicted.sum(0).outer(offset) - counts @ flat
        flat = flat + moves @ torch.linalg.solve(moves.T @ counts @ moves, moves.T @ slope)
        offset = _believed(centre - predicted.mean(0) @ flat, noise)
    fits = fits - (probabilities.flatten(1) @ overlaps.flatten(1)).view_as(probabilities) / 2
    bound = (probabilities * fits + torch.special.entr(probabilities)).sum() / len(rows) + offset @ (
        centre - offset / 2
    )
    return Parts(flat.view_as(means), probabilities, offset, float(bound))


def _believed(offset: Tensor, noise: Tensor) -> Tensor:
    """Keep of an offset only what exceeds the noise of two means (James and Stein)."""
    return offset * (1 - 1.5 * noise / offset.square().sum().clamp_min(1e-12)).clamp_min(0)
