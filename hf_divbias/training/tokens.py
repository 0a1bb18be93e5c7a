"""The parts of `DiversityTrainer` that train heads over tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn

from hf_divbias.data.rows import Batch, subset
from hf_divbias.errors import UserError
from hf_divbias.features.store import feature_statistics
from hf_divbias.features.tokens import joined_features, token_batch, token_statistics
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.models.encoder import EncoderConfig, TokenHeads
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.objectives.tokens import token_gradient_sizes, token_overlap
from hf_divbias.training.data import Batches, TrainerData

logger = logging.getLogger(__name__)

MOST_LOGITS = 10_000  # Of all heads. They join the features, so the bank grows with their square.

_JOINED_LENGTH = 1e-4  # Of all heads' logits beside the pooled features: so short that distances and fits ignore them.
_MEASURED_ROWS = 256


class TokenBatches(Batches):
    """Batches of cached tokens, with the entries of `arrays`."""

    def __init__(self, records: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(None, arrays)
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return token_batch(self.records, indices) | super().__getitems__(indices)


@dataclass(frozen=True)
class TokenRows:
    """The training rows whose tokens are cached, with their `indices` among all."""

    indices: np.ndarray
    batches: TokenBatches

    @classmethod
    def of(cls, data: TrainerData, dataset: Dataset) -> "TokenRows":
        """Take all rows or, if the cache cannot hold them, a class-balanced sample. Every process must call this."""
        labels, store = data.labels(dataset, "train"), data.token_store()
        order = rare_classes_first(labels)
        indices = np.sort(order[: store.capacity(data.rows(dataset), order)])
        if len(indices) < len(labels):
            logger.warning(
                f"The token cache holds {len(indices):,} of the {len(labels):,} training rows, so the diverse heads "
                "learn from a class-balanced sample. The other heads learn from all rows."
            )
            dataset = subset(dataset, indices)
        return cls(indices, TokenBatches(store.tokens(data.rows(dataset), "train"), {"labels": labels[indices]}))


def default_layer(config: EncoderConfig) -> int:
    """In a text model's last layers every word carries the whole text, and so any cue in it."""
    layers = getattr(config.backbone_config, "num_hidden_layers", 0)
    return (layers + 1) // 2 if config.modality == "text" and layers else -1


def token_width(model: MultiHeadModel, example: Batch, layer: int) -> int:
    """Return the width of a layer's tokens, or say why the backbone has none."""
    inputs = {name: value.to(model.device) for name, value in example.items()}
    try:
        with torch.no_grad():
            tokens, mask = model.eval()._with_tokens(inputs, layer)[1:]
    except IndexError:
        raise UserError(f"token_layer is {layer}, but the backbone has fewer layers. Its last one is -1.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError("This backbone does not give its tokens. Set diversity_space to features.") from error
    if tokens.shape[:2] != mask.shape or (model.config.modality == "image" and tokens.shape[1] < 2):
        raise UserError(f"The layer {layer} does not have a state for each word or patch. Lower token_layer.")
    return tokens.shape[2]


def ready_heads(model: MultiHeadModel, records: np.ndarray) -> None:
    """Leave only the token heads to be trained, and centre their tokens. Their ensemble stands in for the control."""
    heads = _heads(model)
    model.requires_grad_(False)
    mean, variance = token_statistics(records)
    heads.requires_grad_().centre, heads.scale = mean.to(heads.centre), variance.clamp_min(1e-12).sqrt().to(heads.scale)
    heads.gain = torch.ones_like(heads.gain)
    model.bank.set_statistics(torch.zeros(model.config.num_features), 1.0)
    _point_bank(model)


def finish_heads(model: MultiHeadModel, records: np.ndarray) -> None:
    """Shrink the trained heads' logits among the features, and let the bank's heads make up for that."""
    heads, pooled = _heads(model), model.config.pooled_features
    rows = joined_features(heads, records[:: 1 + len(records) // _MEASURED_ROWS])
    own, theirs = (feature_statistics(part)[1] * part.shape[1] for part in (rows[:, :pooled], rows[:, pooled:]))
    heads.gain = heads.gain * _JOINED_LENGTH * ((own or 1.0) / max(theirs, 1.0)) ** 0.5
    _point_bank(model)
    model.bank.requires_grad_()


@torch.no_grad()
def _point_bank(model: MultiHeadModel) -> None:
    """Make each diverse head of the bank repeat its token head's logits, and the control their mean."""
    heads, config = _heads(model), model.config
    picks = torch.eye(heads.bias.numel(), device=heads.gain.device).unflatten(0, heads.bias.shape) / heads.gain
    picks = nn.functional.pad(picks, (config.pooled_features, 0))
    for index, weight in enumerate([picks.mean(0), *picks]):
        model.bank.set_head(index, [(weight, weight.new_zeros(len(weight)))])


def token_penalties(heads: TokenHeads, output: dict[str, Tensor], sizes: Sequence[int], score: str) -> list[Tensor]:
    """Return the overlap within each set of heads, given the sets' sizes and the model's output on tokens."""
    layer = heads.query / heads.scale, heads.weight / heads.scale
    lengths = token_gradient_sizes(*layer, output["tokens"], output["attention"], output["head_logits"], score)
    return [token_overlap(own, output["token_mask"]) for own in lengths.split(list(sizes), 1)]


def _heads(model: MultiHeadModel) -> TokenHeads:
    assert model.token_heads is not None
    return model.token_heads
