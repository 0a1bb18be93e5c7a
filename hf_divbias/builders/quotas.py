"""How many rows of each pool go into each environment of a natural-bias experiment. Arithmetic only."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from hf_divbias.builders.rows import exact
from hf_divbias.errors import UserError

SIZE_OPTIONS = {"train": "size", "validation": "validation_size"}

Change = dict[str, Any]
"""New values for some fields of a `Request`."""


@dataclass(frozen=True)
class Counts:
    """Numbers of rows. The biased ones are listed by the class that the biased model predicts."""

    aligned: tuple[int, ...]
    misaligned: tuple[int, ...]
    unbiased: int = 0

    @property
    def biased(self) -> int:
        """The aligned and misaligned rows together."""
        return sum(self.aligned) + sum(self.misaligned)

    @property
    def total(self) -> int:
        """All the rows."""
        return self.biased + self.unbiased


@dataclass(frozen=True)
class Request:
    """The environments wanted. With no prevalence and no size, they are as large as the pools allow."""

    strengths: Sequence[float]
    prevalence: float | None = None
    size: int | None = None
    validation_size: int | None = None


class _Shortfall(Exception):
    """One split's pools cannot supply a request."""


def plan_environments(pools: Mapping[str, Counts], request: Request) -> dict[str, list[Counts]]:
    """Return each environment's counts for `train` and `validation`, or say which nearest request would work."""
    plans = {}
    for split, supply in pools.items():
        try:
            plans[split] = _plan(supply, request, split)
        except _Shortfall as shortfall:
            raise UserError(
                f"The {split} rows cannot supply these environments: {shortfall}. By predicted class they hold "
                f"{list(supply.aligned)} aligned and {list(supply.misaligned)} misaligned rows, and besides "
                f"{supply.unbiased} unbiased ones. {_advice(pools, request)}"
            ) from None
    return plans


def _plan(supply: Counts, request: Request, split: str) -> list[Counts]:
    strengths, size = [exact(strength) for strength in request.strengths], getattr(request, SIZE_OPTIONS[split])
    if request.prevalence is None and size is None:
        return _fullest(supply, strengths)
    prevalence = _prevalence(supply, request)
    largest = _largest_size(supply, strengths, prevalence)
    if size is not None and size > largest:
        raise _Shortfall(f"{SIZE_OPTIONS[split]} is {size}, but at this prevalence there are rows for {largest}")
    plan = _sized(_capacities(supply, strengths), strengths, prevalence, largest if size is None else size)
    if not all(counts.biased if prevalence else counts.total for counts in plan):
        raise _Shortfall(f"an environment would have no {'biased ' if prevalence else ''}rows")
    return plan


def _prevalence(supply: Counts, request: Request) -> Fraction:
    """Return the prevalence asked for, or else that of the fullest environments."""
    if request.prevalence is not None:
        return exact(request.prevalence)
    plan = _fullest(supply, [exact(strength) for strength in request.strengths])
    return Fraction(sum(counts.biased for counts in plan), sum(counts.total for counts in plan))


def _fullest(supply: Counts, strengths: Sequence[Fraction]) -> list[Counts]:
    """Give each environment all it can use of an equal share of the biased rows, and level up with unbiased ones."""
    parts = len(strengths)
    _require_both_kinds(supply, strengths)
    plan = []
    for strength in strengths:
        pools = zip(supply.aligned, supply.misaligned, strict=True)
        aligned, misaligned = zip(*(_trim(a // parts, b // parts, strength) for a, b in pools), strict=True)
        plan.append(Counts(aligned, misaligned))
    if not all(counts.biased for counts in plan):
        raise _Shortfall("an environment would have no biased rows")
    size = (sum(counts.biased for counts in plan) + supply.unbiased) // parts
    if size < max(counts.biased for counts in plan):
        raise _Shortfall("there are too few unbiased rows to make the environments equally large")
    return [replace(counts, unbiased=size - counts.biased) for counts in plan]


def _trim(aligned: int, misaligned: int, strength: Fraction) -> tuple[int, int]:
    """Cut down whichever kind is in excess at this strength, rounding down the number removed."""
    if strength * (aligned + misaligned) > aligned:
        return aligned, math.ceil(aligned * (1 - strength) / strength)
    return (aligned if strength == 1 else math.ceil(misaligned * strength / (1 - strength))), misaligned


def _require_both_kinds(supply: Counts, strengths: Sequence[Fraction]) -> None:
    for label, pools in enumerate(zip(supply.aligned, supply.misaligned, strict=True)):
        aligned, misaligned = (pool >= len(strengths) for pool in pools)
        if (aligned and not misaligned and min(strengths) < 1) or (misaligned and not aligned and max(strengths) > 0):
            raise _Shortfall(f"class {label} has too few {'misaligned' if aligned else 'aligned'} rows")


def _capacities(supply: Counts, strengths: Sequence[Fraction]) -> list[int]:
    """Return for each class the most biased rows that every environment can have at once."""

    def capacity(aligned: int, misaligned: int) -> int:
        def overdrawn(rows: int) -> bool:
            wanted = sum(round(strength * rows) for strength in strengths)
            return wanted > aligned or len(strengths) * rows - wanted > misaligned

        return bisect_left(range(aligned + misaligned + 1), True, key=overdrawn) - 1

    return [capacity(*pools) for pools in zip(supply.aligned, supply.misaligned, strict=True)]


def _largest_size(supply: Counts, strengths: Sequence[Fraction], prevalence: Fraction) -> int:
    if prevalence:
        _require_both_kinds(supply, strengths)
    capacity = sum(_capacities(supply, strengths))

    def overdrawn(size: int) -> bool:
        biased = [round(prevalence * rows) for rows in _apportion(size, [1] * len(strengths))]
        return max(biased) > capacity or size - sum(biased) > supply.unbiased

    return bisect_left(range(supply.total + 1), True, key=overdrawn) - 1


def _sized(capacities: Sequence[int], strengths: Sequence[Fraction], prevalence: Fraction, size: int) -> list[Counts]:
    """Give every environment the same prevalence and, at any size, the same mix of predicted classes."""
    plan = []
    for strength, rows in zip(strengths, _apportion(size, [1] * len(strengths)), strict=True):
        biased = _apportion(round(prevalence * rows), capacities)
        aligned = tuple(round(strength * part) for part in biased)
        misaligned = tuple(part - right for part, right in zip(biased, aligned, strict=True))
        plan.append(Counts(aligned, misaligned, rows - sum(biased)))
    return plan


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Split `total` in proportion to `weights`, giving the odd rows to the largest remainders."""
    shares = [divmod(total * weight, sum(weights) or 1) for weight in weights]
    odd = sorted(range(len(shares)), key=lambda part: -shares[part][1])[: total - sum(whole for whole, _ in shares)]
    return [whole + (part in odd) for part, (whole, _) in enumerate(shares)]


def _advice(pools: Mapping[str, Counts], request: Request) -> str:
    """Find the nearest sizes, prevalence or strengths that work for every split: alone, or else with new sizes."""
    train = pools["train"]
    wanted = train.biased / max(train.total, 1) if request.prevalence is None else request.prevalence
    prevalences = sorted((step / 100 for step in range(1, 101)), key=lambda value: abs(value - wanted))
    shifts = sorted((step / 100 for step in range(-100, 101)), key=abs)
    searches: list[list[Change]] = [
        [{"prevalence": value} for value in prevalences],
        [{"strengths": [round(min(1.0, max(0.0, p + shift)), 4) for p in request.strengths]} for shift in shifts],
    ]

    def resized(change: Change) -> Change:
        return change | _fitting_sizes(pools, replace(request, **change))

    found = _first_that_work([[resized({})], *searches], pools, request)
    found = found or _first_that_work([map(resized, search) for search in searches], pools, request)
    changes = [" with ".join(f"{name}={value}" for name, value in change.items()) for change in found]
    if not changes:
        return "No nearby strength, prevalence or size works. Use more rows, other thresholds or another bias_model."
    return f"The nearest values that work are: {'; or '.join(changes)}."


def _first_that_work(
    searches: Iterable[Iterable[Change]], pools: Mapping[str, Counts], request: Request
) -> list[Change]:
    firsts = [next((new for new in search if _works(pools, replace(request, **new))), None) for search in searches]
    return [change for change in firsts if change]


def _fitting_sizes(pools: Mapping[str, Counts], request: Request) -> dict[str, int]:
    sizes = {}
    strengths = [exact(strength) for strength in request.strengths]
    for split, supply in pools.items():
        try:
            largest = _largest_size(supply, strengths, _prevalence(supply, request))
        except _Shortfall:
            return {}
        if (getattr(request, SIZE_OPTIONS[split]) or 0) > largest:
            sizes[SIZE_OPTIONS[split]] = largest
    return sizes


def _works(pools: Mapping[str, Counts], request: Request) -> bool:
    try:
        for split, supply in pools.items():
            _plan(supply, request, split)
    except _Shortfall:
        return False
    return True
