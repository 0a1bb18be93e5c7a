"""Environments from a bias that the data already has, as judged by a model that sees only the shortcut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hf_divbias.builders.base import BiasModel, Context, Options
from hf_divbias.builders.quotas import Counts, Request, plan_environments
from hf_divbias.builders.rows import (
    ALIGNED,
    MISALIGNED,
    UNBIASED,
    Rows,
    count,
    fill,
    generator,
    join_environments,
    sample,
    strings,
    take,
)
from hf_divbias.coercion import setting

AMBIGUOUS = "ambiguous"


@dataclass
class NaturalBiasOptions(Options):
    """What both natural-bias data sets can be asked for. Each has its own model and thresholds."""

    strengths: list[float] = setting(
        [0.7, 0.9], "For each training environment, the share of its biased rows that are aligned.", least=0, most=1
    )
    prevalence: float | None = setting(
        None, "The share of biased rows in every environment. Default: what the data gives.", least=0, most=1
    )
    size: int | None = setting(None, "Training rows over all environments. Default: as many as possible.")
    validation_size: int | None = setting(None, "Validation rows over all environments. Default: as many as possible.")
    max_test_rows: int | None = setting(None, "Cap on every split but `train` and `validation`.", least=1)
    unbiased_threshold: float = setting(
        0.205, "A row is unbiased if its scores are this near to uniform, in total variation.", least=0, most=1
    )
    margin_threshold: float = setting(
        0.5, "Any other row is biased if its two highest scores differ by more than this.", least=0, most=1
    )
    bias_model: str = setting(
        "ngrams", "`ngrams` for a logistic regression on the hypothesis, or a model to fine-tune on it."
    )
    bias_folds: int = setting(4, "The number of folds, and so of biased models.", least=2)
    bias_seed: int = setting(0, "Seeds the folds and their models, for every run alike.", least=0)
    bias_epochs: int | None = setting(None, "The most epochs for a biased network. Default: the study's.", least=1)
    bias_batch_size: int = setting(512, "Its batch size, over all devices.", least=1)
    bias_learning_rate: float | None = setting(None, "Its rate. Default: the study's.", least=1e-12)


def classify(scores: np.ndarray, labels: np.ndarray, unbiased_threshold: float, margin_threshold: float) -> np.ndarray:
    """Return each row's group, from the biased model's probabilities, (rows, classes)."""
    distance = np.abs(scores - 1 / scores.shape[1]).sum(axis=1) / 2
    second, first = np.sort(scores, axis=1)[:, -2:].T
    cases = [distance <= unbiased_threshold, first - second <= margin_threshold, scores.argmax(axis=1) == labels]
    return strings(np.select(cases, [UNBIASED, AMBIGUOUS, ALIGNED], MISALIGNED))


def natural_splits(
    bias: str, num_labels: int, pairs: Mapping[str, Rows], options: NaturalBiasOptions, context: Context
) -> tuple[dict[str, Rows], list[str]]:
    """Return the environments, the test subsets and the other splits of `pairs` whole, with notes on the rows."""
    classed, notes = _classed(bias, num_labels, pairs, options, context)
    pools = {name: _pools(classed[name], num_labels) for name in ("train", "validation")}
    request = Request(options.strengths, options.prevalence, options.size, options.validation_size)
    plans = plan_environments({name: _counts(members) for name, members in pools.items()}, request)
    splits = {}
    for name, plan in plans.items():
        rng = generator(context.seed, name)
        parts = [take(classed[name], index) for index in _draw(pools[name], plan, rng)]
        splits[name] = join_environments(parts, options.strengths, rng)
        spare = sum(map(len, pools[name])) - count(splits[name])
        notes.append(f"The {name} environments leave out the ambiguous rows and {spare:,} that they have no room for.")
    reported = {
        "validation_misaligned": _subset(classed["validation"], MISALIGNED),
        "validation_whole": classed["validation"],
        **{f"test_{group}": _subset(classed["test"], group) for group in (UNBIASED, ALIGNED, MISALIGNED)},
        **{name: rows for name, rows in classed.items() if name not in plans},
    }
    return splits | held_out(reported, options, context), notes


def held_out(splits: Mapping[str, Rows], options: NaturalBiasOptions, context: Context) -> dict[str, Rows]:
    """Cap splits that are only reported on, and name each one's single environment after it."""
    return {
        name: fill(sample(rows, options.max_test_rows, generator(context.seed, name)), environment=name)
        for name, rows in splits.items()
    }


def _classed(
    bias: str, num_labels: int, pairs: Mapping[str, Rows], options: NaturalBiasOptions, context: Context
) -> tuple[dict[str, Rows], list[str]]:
    """Add to every split its rows' `group`, and as `cue` the class that the biased model predicts."""
    if context.score_bias is None:
        raise TypeError("A natural-bias data set needs a Context with score_bias.")
    training = (options.bias_epochs, options.bias_batch_size, options.bias_learning_rate)
    model = BiasModel(bias, options.bias_model, num_labels, options.bias_folds, options.bias_seed, *training)
    classed, notes = {}, []
    for name, scores in context.score_bias(model, pairs).items():
        labels, cues = pairs[name]["label"], scores.argmax(axis=1)
        groups = classify(scores, labels, options.unbiased_threshold, options.margin_threshold)
        classed[name] = {**pairs[name], "group": groups, "cue": cues}
        found = ", ".join(
            f"{np.sum(groups == group):,} {group}" for group in (UNBIASED, ALIGNED, MISALIGNED, AMBIGUOUS)
        )
        notes.append(f"In the source's {name} rows the biased model is right on {np.sum(cues == labels):,}: {found}.")
    return classed, notes


def _subset(rows: Rows, group: str) -> Rows:
    return take(rows, rows["group"] == group)


def _pools(rows: Rows, num_labels: int) -> list[np.ndarray]:
    """Return the positions of the aligned rows by predicted class, then of the misaligned, then of the unbiased."""
    masks = [
        (rows["group"] == group) & (rows["cue"] == k) for group in (ALIGNED, MISALIGNED) for k in range(num_labels)
    ]
    return [np.flatnonzero(mask) for mask in (*masks, rows["group"] == UNBIASED)]


def _counts(pools: Sequence[np.ndarray]) -> Counts:
    *biased, unbiased = map(len, pools)
    return Counts(tuple(biased[: len(biased) // 2]), tuple(biased[len(biased) // 2 :]), unbiased)


def _draw(pools: Sequence[np.ndarray], plan: Sequence[Counts], rng: np.random.Generator) -> list[np.ndarray]:
    """Deal each environment its rows from the shuffled pools, without replacement."""
    ends = np.cumsum([[*counts.aligned, *counts.misaligned, counts.unbiased] for counts in plan], axis=0)
    dealt = [np.split(rng.permutation(pool), cuts)[:-1] for pool, cuts in zip(pools, ends.T, strict=True)]
    return [np.concatenate(hand) for hand in zip(*dealt, strict=True)]
