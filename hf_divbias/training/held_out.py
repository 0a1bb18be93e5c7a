"""Keep rows out of training for IRM's last layer. On rows that a model has memorised, no environment has any risk."""

import numpy as np

from hf_divbias.errors import UserError
from hf_divbias.heads.control import ranks_in_class
from hf_divbias.training.base import BaseTrainer

_DEFAULT_SHARE = 0.2
_MEMORISING_PASSES = 2
# The default holds out at least so many rows, in all and of each class, or none: the layer would learn too little.
_MIN_ROWS, _MIN_CLASS_ROWS = 200, 10


def choose_held_out(trainer: BaseTrainer) -> np.ndarray | None:
    """Return a mask of the training rows that `penalty_held_out` asks for, or None if all rows are to be trained on."""
    args, share = trainer.args, trainer.args.penalty_held_out
    if share == 0 or (share is None and _passes(trainer) < _MEMORISING_PASSES):
        return None
    labels, environments = trainer.data.labels(trainer.train_dataset, "train"), trainer.training_environments().codes
    strata = trainer.training_groups().codes if trainer.inferred else environments
    count = min(round((share or _DEFAULT_SHARE) * len(labels)), args.penalty_rows)
    mask = even_sample(strata, labels, count, args.seed)
    fewest = min(int(mask[codes == code].sum()) for codes in (labels, environments) for code in np.unique(codes))
    if share is None:
        return mask if mask.sum() >= _MIN_ROWS and fewest >= _MIN_CLASS_ROWS else None
    if fewest < 2:
        raise UserError(
            f"penalty_held_out {share} holds out {mask.sum():,} rows, and fewer than 2 of some class or environment. "
            "Raise it, add rows, or set it to 0 to fit the last layer on the rows that were trained on."
        )
    return mask


def even_sample(strata: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a mask of up to `count` rows, as evenly from the strata as can be. All arrays are (rows,).

    Each stratum gives its classes in their own proportions, and at most half of each.
    """
    order = np.random.default_rng(seed).permutation(len(labels))
    cells = np.unique((strata * (labels.max() + 1) + labels)[order], return_inverse=True)[1]
    ranks, sizes = ranks_in_class(cells), np.bincount(cells)[cells]
    spare = ranks < sizes // 2
    order = order[spare][np.argsort((ranks / sizes)[spare], kind="stable")]
    return np.isin(np.arange(len(labels)), order[np.argsort(ranks_in_class(strata[order]), kind="stable")[:count]])


def _passes(trainer: BaseTrainer) -> float:
    """Return how often the backbone is trained on each row of the smallest stratum."""
    args, sizes = trainer.args, np.unique(trainer.strata(), return_counts=True)[1]
    if not trainer.data.cached:
        steps, epochs, batch_size = args.max_steps, args.num_train_epochs, trainer.pooled_batch_size
    elif args.backbone_training == "first":
        steps, epochs, batch_size = args.backbone_max_steps, args.backbone_epochs, args.backbone_batch_size
        batch_size *= args.world_size
    else:
        return 0
    drawn = steps * batch_size * args.gradient_accumulation_steps / len(sizes) if steps > 0 else epochs * sizes.max()
    return float(drawn / sizes.min())
