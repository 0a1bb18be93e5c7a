"""Bring a head that reads tokens into the backbone's stock class, where its weights do not fit that."""

import copy
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import softmax
from transformers import PreTrainedModel

from hf_divbias.data.rows import Rows, sample_indices
from hf_divbias.features.inference import classifier_logits
from hf_divbias.heads.imitation import imitation
from hf_divbias.heads.kind import Candidate
from hf_divbias.heads.pool import Pool
from hf_divbias.models.no_bias import without_bias
from hf_divbias.models.single_head import needs_distilling, pooled_classifier
from hf_divbias.progress import Progress
from hf_divbias.training.distillation import distil

logger = logging.getLogger(__name__)

MOST_TARGET_ROWS = 1000
NOT_DISTILLED = "The chosen head reads tokens, so the model needs trust_remote_code=True unless it is distilled."

_SAME, _AGREED, _FAR_OFF = 0.99, 0.97, 0.9  # Shares of held-out rows on which a stand-in answers as the head does.
_FEWEST_TRAINING_ROWS, _MOST_IMITATED = 250, 2000
_HELD_OUT, _ROUNDS = 5, 2  # One row in so many is held out.


def lacks_stock_class(pool: Pool, head: str) -> bool:
    """Say whether a head's export has code of its own, which distillation would make needless."""
    return needs_distilling(pool.model, pool.head(head))


def most_training_rows(target_rows: int) -> int:
    """Return how many training rows are taught beside so many target rows."""
    return max(_FEWEST_TRAINING_ROWS, MOST_TARGET_ROWS - target_rows)


def drop_token_heads(pool: Pool, head: str, parts: Sequence[np.ndarray]) -> None:
    """If an adapted head hardly uses the token heads, regress their part of it on the pooled features.

    Args:
        parts: The features of the training rows and of any target rows. The result is checked on some of the last.
    """
    if (own := pool.provenance[head]).kind != "adapted" or not lacks_stock_class(pool, head):
        return
    parts = [part[sample_indices(len(part), _MOST_IMITATED)] for part in parts]
    width = pool.model.config.pooled_features
    held = np.arange(len(parts[-1])) % _HELD_OUT == 0
    rows, judged = np.vstack([*parts[:-1], parts[-1][~held]]), parts[-1][held]
    weight, bias = (one.cpu() for one in pool.head(head)[0])
    [(more, offset)] = imitation(rows[:, :width], rows[:, width:] @ weight[:, width:].numpy().T).head
    weight = torch.nn.functional.pad(weight[:, :width] + more, (0, weight.shape[1] - width))
    [(weight, bias)] = layers = without_bias([(weight, bias + offset)], pool.model.config.constant_direction)
    if np.mean((judged @ weight.numpy().T + bias.numpy()).argmax(1) == pool.answers_of(head, judged)) >= _SAME:
        pool.add("adapted", {head: Candidate(layers, own.details)}, own.fitted_on)


def distil_head(
    pool: Pool,
    head: str,
    parts: Sequence[np.ndarray],
    rows_at: Callable[[np.ndarray], Rows],
    seed: int,
    progress: Progress | None = None,
) -> tuple[PreTrainedModel, float]:
    """Fine-tune the stock classifier on a head's probabilities, starting from a new last layer.

    Args:
        parts: The features of training rows and of any target rows. A fifth of the last is held out.
        rows_at: Returns the inputs at some indices of all these rows.

    Returns:
        The round that agrees most with the head on the held-out rows, and the share of them on which it does.
    """
    logger.warning(f"No stock class has the attention of {head}, so one learns its answers. This can take minutes.")
    values, config = np.vstack(parts), pool.model.config
    held = len(values) - 1 - np.random.default_rng(0).permutation(len(parts[-1]))[::_HELD_OUT]
    wanted, taught = pool.logits_of_rows(head, values), np.setdiff1d(np.arange(len(values)), held)
    layers = imitation(values[taught, : config.pooled_features], wanted[taught]).head
    direction = config.constant_direction and config.constant_direction[: config.pooled_features]

    def judged(model: PreTrainedModel) -> tuple[PreTrainedModel, float]:
        own = classifier_logits(model, rows_at(held), "Scoring held-out rows").argmax(1)
        return model, float(np.mean(own == wanted[held].argmax(1)))

    best = judged(pooled_classifier(pool.model, without_bias(layers, direction)).to(pool.model.device))
    for number in range(_ROUNDS):
        if best[1] >= _AGREED:
            break
        model = distil(copy.deepcopy(best[0]), rows_at(taught), softmax(wanted[taught], 1), seed, 0.2**number, progress)
        best = max(best, judged(model), key=lambda own: own[1])
    if best[1] < _FAR_OFF:
        logger.warning(
            f"Warning: the distilled model answers as {head} does on only {best[1]:.0%} of held-out rows. "
            "With fine_tune set to false the head is exported as it is, and needs trust_remote_code=True."
        )
    return best
