"""What a Trainer's loaders read: the user's rows, or a frozen backbone's cached features of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedModel, Trainer

from hf_divbias.auditing.sample import Sample
from hf_divbias.data.columns import Categories, column_names, find_column, find_inputs, read_categories
from hf_divbias.data.labels import UNLABELLED
from hf_divbias.data.rows import Batch, Preprocessor, RawRows, Rows, stored_rows, subset
from hf_divbias.errors import UserError
from hf_divbias.features.inference import Inference
from hf_divbias.features.store import FeatureStore
from hf_divbias.features.tokens import TokenStore
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.values import values_of
from hf_divbias.training.sampler import StreamSampler

logger = logging.getLogger(__name__)


class Batches(torch.utils.data.Dataset):
    """A data set that returns a whole batch for a list of indices, which is faster than collating single rows.

    Args:
        rows: The source of the inputs, if they are not all in `arrays`.
        arrays: Further entries of the batch, each with one item for each row.

    Attributes:
        augment_by: If set, images are changed at random, by this sampler's seed and epoch.
    """

    augment_by: StreamSampler | None = None

    def __init__(self, rows: Rows | None, arrays: dict[str, np.ndarray]) -> None:
        self.rows, self.arrays = rows, arrays

    def __len__(self) -> int:
        return len(self.arrays["features"] if self.rows is None else self.rows)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        if self.augment_by is not None and isinstance(self.rows, RawRows):
            batch = self.rows.batch(indices, seeds=(self.augment_by.seed, self.augment_by.epoch, *indices))
        else:
            batch = {} if self.rows is None else self.rows.batch(indices)
        return batch | {name: torch.from_numpy(values[list(indices)]) for name, values in self.arrays.items()}


def as_it_is(batch: Batch) -> Batch:
    """Return the batch unchanged. This is the collator for `Batches`, which collates by itself."""
    return batch


@dataclass(frozen=True)
class _Collator:
    """Runs a trainer's collator, and keeps the environment and group columns (`ours`) from reaching the model.

    Workers that are spawned get a pickled copy, so it must not hold the trainer.

    Attributes:
        read: If set, the only columns that `collate` is given.
        sees_ours: Whether `collate` is given every column, so that `ours` are taken from its result.
    """

    collate: Callable[[list], Batch]
    ours: frozenset[str]
    read: frozenset[str] | None = None
    sees_ours: bool = False

    def __call__(self, rows: list) -> Batch:
        if self.sees_ours:
            return {name: value for name, value in self.collate(rows).items() if name not in self.ours}
        if isinstance(rows[0], dict):
            read = rows[0].keys() - self.ours if self.read is None else self.read
            rows = [{name: value for name, value in row.items() if name in read} for row in rows]
        return self.collate(rows)


class TrainerData:
    """Gives a trainer the labels, groups, features and batches of any data set."""

    def __init__(self, trainer: Trainer, own_collator: bool) -> None:
        self.trainer, self.own_collator = trainer, own_collator
        self.store: FeatureStore | None = None
        self._features: dict[int, tuple[Any, np.ndarray]] = {}

    @property
    def model(self) -> PreTrainedModel:
        """The trainer's model, without a PEFT wrapper."""
        model = self.trainer.model
        return model.get_base_model() if hasattr(model, "get_base_model") else model

    @property
    def cached(self) -> bool:
        """Whether the heads read cached features."""
        model = self.model
        frozen = self.trainer.args.backbone_training != "joint"
        return isinstance(model, MultiHeadModel) and (frozen or model.backbone is None)

    @property
    def classes(self) -> list[str]:
        """The model's class names. A lone logit stands for two classes."""
        names = getattr(getattr(self.model, "config", None), "id2label", None) or {}
        return [names[index] for index in sorted(names)] if len(names) > 1 else ["LABEL_0", "LABEL_1"]

    def forget_features(self) -> None:
        """Call this when the backbone's weights may have changed."""
        self.store, self._features = None, {}

    def forget_token_logits(self) -> None:
        """Call this when token heads may have changed."""
        self._features = {}

    def token_store(self) -> TokenStore:
        """Return the cache of the tokens that the model's token heads read."""
        return TokenStore(self._store())

    def rows(self, dataset: Dataset) -> Rows:
        """Wrap a data set. Raw text and images are processed batch by batch, and tokenized rows are only collated."""
        trainer = self.trainer
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
            raise UserError("The data set must have rows and a length: a stream cannot be balanced, cached or resumed.")
        if isinstance(trainer.data_collator, Preprocessor):
            return RawRows(dataset, trainer.data_collator)
        main_input = getattr(self.model, "main_input_name", None)
        if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
            if main_input and main_input not in dataset.column_names and not self.own_collator:
                return RawRows(dataset, self._preprocessor(dataset, main_input))
            return Rows(trainer._remove_unused_columns(dataset), self._collator())
        return Rows(dataset, self._collator())

    def raw_columns(self, dataset: Dataset | None) -> tuple[str, ...]:
        """Return the columns of raw text or images, if these rows have such."""
        source = self.rows(dataset) if isinstance(dataset, Dataset) else None
        return source.preprocessor.columns if isinstance(source, RawRows) else ()

    def sampler(self, dataset: Dataset) -> Callable[[np.ndarray], Sample] | None:
        """Return what gives the training rows at some indices as the audit reads them, unless they are prepared."""
        if not (columns := self.raw_columns(dataset)):
            return None
        labels = self.labels(dataset, "train")
        return lambda indices: Sample(stored_rows(dataset, columns, indices), labels[indices], columns)

    def require_augmentable(self, dataset: Dataset) -> None:
        """Refuse `augment` where it could do nothing."""
        rows = self.rows(dataset)
        if not isinstance(rows, RawRows) or rows.preprocessor.modality != "image":
            raise UserError("augment needs a column of unprocessed images. For text or prepared rows, set it to false.")
        if self.cached and self.trainer.args.backbone_training != "first":
            raise UserError(
                "augment needs a backbone that trains, since fixed features are computed only once. Set "
                "backbone_training to first or joint, or augment to false."
            )

    def labels(self, dataset: Dataset, name: str) -> np.ndarray:
        """Return each row's class index, (rows,)."""
        labels = self.rows(dataset).labels(self.classes, name)
        if (labels == UNLABELLED).any():
            raise UserError(f"{name} has rows labelled -1. Leave them out with filter(lambda row: row['label'] != -1).")
        return labels

    def labelled(self, dataset: Dataset, name: str) -> Dataset:
        """Return a `datasets.Dataset` without its rows labelled -1, and say how many there were."""
        if not isinstance(dataset, Dataset):
            return dataset
        columns = [column for column in ("labels", "label") if column in dataset.column_names]
        found = read_categories(dataset, columns[0]) if columns else None
        if found is None or str(UNLABELLED) not in found.names or str(UNLABELLED) in self.classes:
            return dataset
        kept = np.flatnonzero(found.codes != found.names.index(str(UNLABELLED)))
        logger.warning(
            f"Left out {len(dataset) - len(kept):,} of the {len(dataset):,} rows of {name}: they are labelled -1."
        )
        return subset(dataset, kept)

    def categories(self, dataset: Dataset, role: str) -> Categories | None:
        """Return the `environment` or `group` of each row, or None if these rows have no such column."""
        columns, args = column_names(dataset), self.trainer.args
        try:
            column = find_column(role, columns, getattr(args, f"{role}_column"))
            column = column or find_column("environment", columns, args.environment_column)
        except UserError:
            return None
        return None if column is None else read_categories(dataset, column)

    def groups(self, dataset: Dataset, labels: np.ndarray) -> Categories:
        """Return label × group for each row, or the label alone where there is no group column."""
        return Categories(labels, tuple(self.classes)).crossed(self.categories(dataset, "group"))

    def features(self, dataset: Dataset, name: str) -> np.ndarray:
        """Return the backbone's features, (rows, features). Every process must call this."""
        if id(dataset) not in self._features:  # The data set is kept, so that its id is not given to another.
            store = self.token_store() if self.model.config.token_heads else self._store()
            self._features[id(dataset)] = dataset, store.features(self.rows(dataset), name)
        return self._features[id(dataset)][1]

    def batches(self, dataset: Dataset, name: str, with_labels: bool = True) -> Batches:
        """Return what a loader reads. Prepared rows bring their own labels along."""
        rows = self.rows(dataset)
        own_labels = with_labels and (self.cached or isinstance(rows, RawRows))
        arrays = {"labels": self.labels(dataset, name)} if own_labels else {}
        if self.cached:
            return Batches(None, {"features": self.features(dataset, name), **arrays})
        return Batches(rows, arrays)

    def values(self, dataset: Dataset, name: str) -> np.ndarray:
        """Return a `MultiHeadModel`'s features, or else the logits: (rows, width). Every process must call this."""
        self.trainer.model.eval()
        if isinstance(self.model, MultiHeadModel):
            return self.features(dataset, name)
        return self.fresh_values(self.rows(dataset), f"Scoring {name}")

    def fresh_values(self, rows: Rows, description: str) -> np.ndarray:
        """Like `values`, but with no cache."""
        if isinstance(self.model, MultiHeadModel):
            inference = self._store().inference
        else:
            inference = self.inference(partial(values_of, self.trainer.model), len(self.classes))
        return torch.cat(list(inference.blocks(rows, description))).numpy()

    def inference(self, function: Callable[..., torch.Tensor], width: int) -> Inference:
        """Return a runner for `function`, inputs -> (batch, width), with the evaluation's device and batch size."""
        args = self.trainer.args
        how = {"quiet": args.disable_tqdm, "workers": args.dataloader_num_workers}
        return Inference(function, (width,), args.device, args.eval_batch_size, **how)

    def _store(self) -> FeatureStore:
        args = self.trainer.args
        if self.store is None:
            self.store = FeatureStore(
                self.model, args.eval_batch_size, args.feature_precision, args.disable_tqdm, args.dataloader_num_workers
            )
        return self.store

    def _collator(self) -> _Collator:
        trainer, args = self.trainer, self.trainer.args
        ours = frozenset({args.environment_column or "environment", args.group_column or "group"})
        if not args.remove_unused_columns:
            return _Collator(trainer.data_collator, ours, sees_ours=self.own_collator)
        trainer._set_signature_columns_if_needed()
        return _Collator(trainer.data_collator, ours, frozenset(trainer._signature_columns))

    def _preprocessor(self, dataset: Dataset, main_input: str) -> Preprocessor:
        processor = self.trainer.processing_class
        if processor is None:
            raise UserError(
                f"The rows have no column {main_input!r}. Prepare them as for Trainer, or give processing_class, the "
                "model's tokenizer or image processor, to have raw text or images processed."
            )
        modality, columns = find_inputs(dataset.features, "text" if main_input == "input_ids" else "image")
        return Preprocessor(processor, columns, modality)
