"""Each diverse head trained again, without the penalty, on the features that it has claimed.

The penalty finds separate patterns but holds every head back from learning its own well.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.kind import Candidate, FitData, Schedule
from hf_divbias.heads.linear import Moments
from hf_divbias.heads.pool import HeadKind, Pool
from hf_divbias.models.bank import HeadBank, apply_head

BATCH = 128

_SLOPE_ROWS = 512
_STRONG, _CORRELATED = 0.3, 0.1
_SAME = 0.85  # Claims that share this much of their union count as one.


class Refit(HeadKind):
    """One for each distinct claim."""

    description = "trained without the penalty on {features:,} of the features, which {of} claimed"
    switch = "refit"

    def fit(self, pool: Pool, data: FitData) -> dict[str, Candidate]:
        assert data.schedule is not None
        bank, train = pool.model.bank, data.train
        head_sets = [{pool.ids[index]: index for index in indices} for indices in data.schedule.head_sets]
        return refit_heads(bank, claims(bank, head_sets, train.moments), train.features, train.labels, data.schedule)


@dataclass(frozen=True)
class Claim:
    """The features, (features,), that one head is refitted on.

    Attributes:
        kind: `strongest` for those on which its gradient is the largest in its set of heads; `related` for those on
            which its own is large, and all that correlate with them within a class.
    """

    source: str
    kind: str
    mask: Tensor


def claims(bank: HeadBank, head_sets: Sequence[Mapping[str, int]], train: Moments) -> list[Claim]:
    """Return the distinct claims. `head_sets` holds, for each set of heads pushed apart, their indices by id."""
    kept: list[Claim] = []
    masks = torch.ones(1, train.rows.shape[1], dtype=torch.bool)  # The control has claimed everything.
    for claim in _all_claims(bank, head_sets, train):
        if claim.mask.any() and ((masks & claim.mask).sum(1) / (masks | claim.mask).sum(1)).max() < _SAME:
            kept.append(claim)
            masks = torch.cat([masks, claim.mask[None]])
    return kept


@torch.enable_grad()
def refit_heads(
    bank: HeadBank, claimed: Sequence[Claim], features: np.ndarray, labels: np.ndarray, schedule: Schedule
) -> dict[str, Candidate]:
    """Train a fresh head of the bank's shape on each claim, all side by side, with Adam at a falling rate.

    Rows are drawn so that all strata are equally likely.
    """
    if not claimed:
        return {}
    strata, steps, rate = schedule.strata, schedule.steps, schedule.learning_rate
    device, rng = bank.centre.device, np.random.default_rng(schedule.seed)
    fresh = HeadBank(len(claimed), [features.shape[1], *(bias.shape[1] for bias in bank.biases)], bank.negative_slope)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(schedule.seed)
        fresh.reset_parameters()
    fresh.to(device).set_statistics(bank.centre, bank.scale**2)
    masks = torch.stack([claim.mask for claim in claimed])[:, None].float().to(device)
    fresh.weights[0].data *= masks
    optimizer = torch.optim.Adam(fresh.parameters(), rate, fused=True)
    probabilities = 1 / np.bincount(strata)[strata]
    batches = rng.choice(len(labels), (steps, BATCH), p=probabilities / probabilities.sum())
    for step, indices in enumerate(tqdm(batches, "Refitting", disable=schedule.quiet)):
        logits = fresh(torch.from_numpy(features[indices]).to(device))[-1]
        truth = torch.from_numpy(labels[indices]).to(device).expand(len(claimed), -1)
        optimizer.zero_grad()
        # CUDA has no deterministic kernel for this loss with a reduction of its own.
        nn.functional.cross_entropy(logits.mT, truth, reduction="none").mean(1).sum().backward()
        fresh.weights[0].grad *= masks
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.step()
    fresh.cpu()
    return {
        f"refit-{index + 1}": Candidate(
            fresh.head(index), {"of": one.source, "claim": one.kind, "features": int(one.mask.sum())}
        )
        for index, one in enumerate(claimed)
    }


def _all_claims(bank: HeadBank, head_sets: Sequence[Mapping[str, int]], train: Moments) -> Iterator[Claim]:
    rows = train.rows[sample_indices(len(train.rows), _SLOPE_ROWS)]
    rows = rows * train.scaling.length + torch.from_numpy(train.scaling.centre)
    names = [name for heads in head_sets for name in heads]
    slopes = [torch.stack([_mean_slopes(bank, index, rows) for index in heads.values()]) for heads in head_sets]
    strongest = torch.cat([own.argmax(0) == torch.arange(len(own))[:, None] for own in slopes])
    related = _with_correlated(torch.cat([own > _STRONG * own.amax(1, keepdim=True) for own in slopes]), train)
    for name, first, second in zip(names, strongest, related, strict=True):
        yield from (Claim(name, "strongest", first), Claim(name, "related", second))


def _with_correlated(masks: Tensor, train: Moments) -> Tensor:
    """Add to masks, (heads, features), the features that correlate with theirs within a class."""
    residuals = train.residuals[:: 1 + len(train.rows) // 4096]
    residuals = residuals / residuals.norm(dim=0).clamp_min(1e-4)
    least = max(_CORRELATED, 4 / len(residuals) ** 0.5)  # Chance alone gives correlations of 1 / √rows.
    parts = (masks.float() @ ((residuals.T @ part).abs() > least).float() for part in residuals.split(512, dim=1))
    return masks | torch.cat([part > 0 for part in parts], dim=1)


@torch.enable_grad()
def _mean_slopes(bank: HeadBank, index: int, rows: Tensor) -> Tensor:
    """Return the mean size of the gradient of a head's margin, (features,)."""
    rows = rows.to(bank.centre.device).clone().requires_grad_()
    logits = apply_head(bank.head(index), rows, bank.negative_slope)
    return torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), rows)[0].abs().mean(0).cpu()
