"""The heads that are fitted once the bank is trained, and need no selection label."""

import logging
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_divbias import processes
from hf_divbias.data.rows import RawRows, sample_indices, stored_rows
from hf_divbias.data.words import deal_out, find_giveaways
from hf_divbias.diagnostics.scores import Predictions
from hf_divbias.heads import refit, target
from hf_divbias.heads.kind import Candidate
from hf_divbias.heads.linear import Space, fit_logistic
from hf_divbias.heads.moments import Moments
from hf_divbias.models.values import logit_blocks
from hf_divbias.training.config import MOST_HEAD_UPDATES, head_updates
from hf_divbias.training.data import TrainerData

logger = logging.getLogger(__name__)

_DEALT_ROWS, _DEALT_STRENGTH = 4000, 0.3


def further_heads(trainer: Any) -> dict[str, Candidate]:
    """Return those that a `DiversityTrainer`'s settings ask for. Every process must call this."""
    args, data = trainer.args, trainer.data
    found = _word_head(data, trainer.train_dataset) if args.word_head else {}
    with_target = args.target_heads and trainer.target_dataset is not None
    if not args.refit and not with_target:
        return found
    features, labels = data.values(trainer.train_dataset, "train"), data.labels(trainer.train_dataset, "train")
    rows = data.values(trainer.target_dataset, "target") if with_target else None

    def fit() -> dict[str, Candidate]:
        train = Moments.of(features, labels, len(data.classes))
        refitted = _refitted(trainer, train, features, labels) if args.refit else {}
        return refitted | ({} if rows is None else _from_target(data, train, rows))

    return processes.on_main(fit) | found


def _refitted(trainer: Any, train: Moments, features: np.ndarray, labels: np.ndarray) -> dict[str, Candidate]:
    args, model = trainer.args, trainer.data.model
    fellows = [{model.head_ids[index]: index for index in indices} for _, indices in trainer.rungs]
    claims, data = refit.claims(model.bank, fellows, train), (features, labels, trainer.strata())
    steps = trainer.state.max_steps if trainer.data.cached else head_updates(len(labels), refit.BATCH)
    steps = min(steps, MOST_HEAD_UPDATES)
    return refit.refit_heads(model.bank, claims, *data, steps, args.learning_rate, args.seed, args.disable_tqdm)


def _from_target(data: TrainerData, train: Moments, rows: np.ndarray) -> dict[str, Candidate]:
    if len(data.classes) > target.MOST_CLASSES:
        logger.warning(f"The target rows give no heads: that is limited to {target.MOST_CLASSES:,} classes.")
        return {}
    rows = rows[sample_indices(len(rows), target.MOST_ROWS)]
    control = Predictions.from_logits(logit_blocks(data.model, rows), 0).heads[0]
    return target.target_heads(train, rows, torch.tensor(control.astype(np.int64)))


def _word_head(data: TrainerData, train: Any) -> dict[str, Candidate]:
    """If raw texts hold give-away phrases, encode some of them again with those dealt out at random, and fit a head."""
    source = data.rows(train)
    if not isinstance(source, RawRows) or not isinstance(train, Dataset) or data.model.config.modality != "text":
        return {}
    rng, columns = np.random.default_rng(0), source.preprocessor.columns  # One seed, so that runs share the features.
    indices = rng.permutation(sample_indices(len(train), _DEALT_ROWS))
    labels, donors = data.labels(train, "train")[indices], rng.permutation(len(indices))
    texts = dict(zip(columns, zip(*stored_rows(train, columns, indices), strict=True), strict=True))
    giveaways = {column: find_giveaways(texts[column], labels) for column in columns}
    if not any(giveaways.values()):
        return {}
    dealt = {
        column: deal_out(texts[column], own, donors) if own else texts[column] for column, own in giveaways.items()
    }
    features = data.values(Dataset.from_dict(dealt), "train with its give-aways dealt out")

    def fit() -> dict[str, Candidate]:
        space = Space.of(features)
        head = space.head(*fit_logistic(space(features), torch.tensor(labels), len(data.classes), _DEALT_STRENGTH))
        return {"words": Candidate(head, {"kind": "words", "phrases": sum(map(len, giveaways.values()))})}

    return processes.on_main(fit)
