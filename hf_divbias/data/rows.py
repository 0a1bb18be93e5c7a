"""A data set seen as batches of model inputs."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from datasets import Dataset, Features, Value
from datasets import Image as ImageFeature
from PIL.Image import DecompressionBombError, Image
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

from hf_divbias.data.augmentation import augmented
from hf_divbias.data.columns import arrow_column, column_names, require_column
from hf_divbias.data.images import CONVERT, LostPictureError, Stored, as_pipeline_reads, is_plain, open_image, to_rgb
from hf_divbias.data.labels import label_ids
from hf_divbias.data.pixels import in_quickest_layout, pixel_inputs
from hf_divbias.errors import UserError, first_line

logger = logging.getLogger(__name__)

Batch = dict[str, Tensor]
Processor: TypeAlias = PreTrainedTokenizerBase | BaseImageProcessor
T = TypeVar("T")

_STRIDE = 256
_USUAL_TOKENS, _LONG_TEXT = 512, 4000  # The latter counts characters.
_SMALL_FILE = 16_000  # Bytes. Smaller images take less time than handing them to a thread one by one.


@dataclass(frozen=True)
class Preprocessor:
    """Turns raw text or images into a model's inputs. It can serve as a Trainer's `data_collator`."""

    processor: Processor
    columns: tuple[str, ...]
    modality: str

    def __call__(self, rows: Sequence[Mapping[str, object]]) -> Batch:
        return self.encode({name: [row[name] for row in rows] for name in self.columns})

    def encode(self, values: dict[str, list[Any]], seeds: Sequence[int] = ()) -> Batch:
        """Process a batch that is given column by column. With `seeds`, images are augmented first."""
        inputs = [values[name] for name in self.columns]
        if self.modality == "image":
            images = [self.rgb(image) for image in inputs[0]]
            return _laid_out(pixel_inputs(self.processor, augmented(images, seeds) if seeds else images))
        tokens = self.processor(*inputs, padding=True, truncation=True)
        return {name: torch.from_numpy(np.array(ids, dtype=np.int64)) for name, ids in tokens.items()}

    def needs_own_batch(self, row: Sequence[Any]) -> bool:
        """Say whether a row, given as the values of its `columns`, must go through the model alone.

        That is so if padding changes the model's answers, if a batch of such long texts might not fit in memory, or if
        a text spells out the end token, of which BART and T5 need equally many in all rows of a batch.
        """
        if self.modality == "image":
            return False
        tokenizer, text = self.processor, "".join(row)
        is_long = len(text) > _LONG_TEXT and tokenizer.model_max_length > _USUAL_TOKENS
        end = tokenizer.eos_token
        return getattr(tokenizer, "sees_padding", False) or is_long or (end is not None and end in text)

    def rgb(self, image: Image) -> Image:
        """Read an image as `pipeline` does, unless the model was trained on images that were laid on white."""
        if getattr(self.processor, "image_reading", None) != "on_white" or is_plain(image):
            return as_pipeline_reads(image)
        _warn_of_pipeline()
        return to_rgb(image)

    def describe(self) -> list[object]:
        """Return, as JSON values, all that decides the result."""
        processor = self.processor
        if self.modality == "image":
            return [type(processor).__name__, processor.to_dict()]
        if processor.is_fast:  # Padding and truncation are left-overs of the latest call.
            rules = json.loads(processor.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        else:
            rules = [processor.get_vocab(), processor.init_kwargs]
        limits = ("model_max_length", "padding_side", "truncation_side", "pad_token_id", "model_input_names")
        unpadded = ["unpadded"] if getattr(processor, "sees_padding", False) else []
        return [type(processor).__name__, rules, [getattr(processor, name) for name in limits], *unpadded]


class Rows:
    """Rows that the user has prepared as for any `Trainer`, with the collator that joins them.

    Attributes:
        thread_safe: Whether several batches may be made at once.
    """

    thread_safe = False

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return what the collator makes of these rows, with their labels if it gives any."""
        if hasattr(self.dataset, "__getitems__"):
            return dict(self.collate(self.dataset.__getitems__(list(indices))))
        return dict(self.collate([self.dataset[index] for index in indices]))

    def inputs(self, indices: Sequence[int]) -> Batch:
        """Return the batch without its labels."""
        return {name: value for name, value in self.batch(indices).items() if name != "labels"}

    def lengths(self, indices: range) -> list[int] | None:
        """Return sizes by which to sort these rows so that little is padded, or None if they need no padding."""
        if isinstance(self.dataset, Dataset) and "input_ids" in self.dataset.column_names:
            return [len(ids) for ids in self.dataset[indices.start : indices.stop]["input_ids"]]
        return None

    def unbatched(self, indices: range) -> list[int]:
        """Return the positions, within `indices`, of the rows that each need a batch of their own."""
        return []

    def labels(self, classes: Sequence[str], where: str) -> np.ndarray:
        """Return each row's class index."""
        names = [name for name in ("labels", "label") if name in column_names(self.dataset)]
        if names and isinstance(self.dataset, Dataset) and self.dataset.format["type"] != "custom":
            return label_ids(self.dataset, names[0], classes, where)
        if "labels" not in self.batch([0]):
            raise UserError(f"The rows of {where} have no labels. Give them a column called label.")
        return torch.cat([self.batch(part)["labels"].reshape(-1) for part in self._parts()]).long().numpy()

    def digest(self) -> str:
        """Return a hash of the inputs, which covers the data and any preprocessing."""
        digest = hashlib.sha256()
        for part in self._parts():
            for name, tensor in sorted(self.inputs(part).items()):
                digest.update(f"{name}{tensor.shape}".encode())
                digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def reuse_keys(self) -> tuple[object, np.ndarray] | None:
        """Return the processing and a number for each row, if a row's features do not depend on its batch."""
        return None

    def _parts(self) -> Iterator[range]:
        return (range(start, min(start + _STRIDE, len(self))) for start in range(0, len(self), _STRIDE))


class RawRows(Rows):
    """Text or images that are processed when a batch is asked for, so that no processed copy is kept."""

    def __init__(self, dataset: Dataset, preprocessor: Preprocessor) -> None:
        super().__init__(dataset, preprocessor)
        self.preprocessor = preprocessor
        self.raw = dataset.select_columns(list(preprocessor.columns)).with_format(None)
        self.thread_safe = preprocessor.modality == "image"

    def batch(self, indices: Sequence[int], seeds: Sequence[int] = ()) -> Batch:
        try:
            if self.preprocessor.modality == "image" and self._has_large_files:
                return self._image_batch(indices, seeds)
            return self.preprocessor.encode(self.raw[list(indices)], seeds)
        except (OSError, DecompressionBombError, LostPictureError) as error:
            if len(indices) > 1:
                for index in indices:
                    self.batch([index])
            raise _unusable(f"row {indices[0]} (counted from 0, of {len(self):,})", error) from error

    def lengths(self, indices: range) -> list[int] | None:
        if self.preprocessor.modality == "image":
            return None
        return [sum(map(len, texts)) for texts in zip(*self.raw[indices.start : indices.stop].values(), strict=True)]

    def unbatched(self, indices: range) -> list[int]:
        if self.preprocessor.modality == "image":
            return []
        rows = zip(*self.raw[indices.start : indices.stop].values(), strict=True)
        return [position for position, row in enumerate(rows) if self.preprocessor.needs_own_batch(row)]

    def labels(self, classes: Sequence[str], where: str) -> np.ndarray:
        columns = self.dataset.column_names
        return label_ids(
            self.dataset, "labels" if "labels" in columns else require_column("label", columns), classes, where
        )

    def digest(self) -> str:
        """Hash the raw contents, those of image files too, which is far quicker than processing them."""
        digest = hashlib.sha256(json.dumps(self.preprocessor.describe(), sort_keys=True, default=str).encode())
        if self.preprocessor.modality == "image":
            digest.update(self._image_keys.tobytes())
            return digest.hexdigest()
        for name in self.preprocessor.columns:
            column = arrow_column(self.raw, name)
            for part in self._parts():
                for value in column[part.start : part.stop].to_pylist():
                    content = value.encode()
                    digest.update(len(content).to_bytes(8, "little") + content)
        return digest.hexdigest()

    def reuse_keys(self) -> tuple[object, np.ndarray] | None:
        if self.preprocessor.modality != "image":  # Texts are padded to their batch, which moves the last digits.
            return None
        return self.preprocessor.describe(), self._image_keys

    @cached_property
    def _image_keys(self) -> np.ndarray:
        return row_keys(self.raw, self.preprocessor.columns)

    @cached_property
    def _has_large_files(self) -> bool:
        sample = stored_rows(self.raw, self.preprocessor.columns, sample_indices(len(self), 8))
        return any(_file_size(image) > _SMALL_FILE for (image,) in sample)

    def _image_batch(self, indices: Sequence[int], seeds: Sequence[int]) -> Batch:
        """Decode on all of torch's threads. Each image is processed at once, so that few are ever held at full size."""
        (column,), encode = self.preprocessor.columns, self.preprocessor.encode
        if seeds:  # Augmentation draws from one generator for the whole batch.
            return encode({column: _in_threads(lambda index: self.raw[index][column], indices)}, seeds)
        parts = _in_threads(lambda index: encode(self.raw[[index]]), indices)
        return _laid_out({name: torch.cat([part[name] for part in parts]) for name in parts[0]})


def require_usable_images(dataset: Dataset, column: str, split: str) -> None:
    """Refuse, before any long work, images that `pipeline` would not see. Of most, only the header is read."""
    stored = arrow_column(dataset, column)
    for start in range(0, len(stored), _STRIDE):
        for index, cell in enumerate(stored[start : start + _STRIDE].to_pylist(), start):
            try:
                with open_image(cell) as image:
                    if not is_plain(image):
                        as_pipeline_reads(image)
            except LostPictureError as error:
                raise _unusable(f"row {index} of {split} (counted from 0)", error) from None
            except (OSError, DecompressionBombError):  # Not local, or broken: the batch that holds it will tell which.
                continue


def row_key(inputs: Sequence[str | Stored], ignore_case: bool = False) -> int:
    """Return a row's id: a 64-bit hash of its image file, or of its texts up to spacing."""
    texts = (value.casefold() if ignore_case and isinstance(value, str) else value for value in inputs)
    parts = (" ".join(value.split()).encode() if isinstance(value, str) else _image_bytes(value) for value in texts)
    return int.from_bytes(hashlib.sha256(b"\0".join(parts)).digest()[:8], "little", signed=True)


def row_keys(dataset: Dataset, inputs: Sequence[str], ignore_case: bool = False) -> np.ndarray:
    """Return the `row_key` of each row, (rows,)."""
    columns, starts = [arrow_column(dataset, name) for name in inputs], range(0, len(dataset), _STRIDE)
    blocks = (zip(*(column[at : at + _STRIDE].to_pylist() for column in columns), strict=True) for at in starts)
    return np.fromiter((row_key(row, ignore_case) for block in blocks for row in block), np.int64, len(dataset))


def sample_indices(rows: int, most: int) -> np.ndarray:
    """Return the sorted indices of a fixed random sample."""
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, most), replace=False))


def subset(dataset: Dataset, indices: np.ndarray) -> Dataset:
    """Return some rows of a `datasets.Dataset`, with nothing written beside it, or of any data set of torch's."""
    if isinstance(dataset, Dataset):
        return dataset.select(indices, keep_in_memory=True)
    return torch.utils.data.Subset(dataset, indices.tolist())


def as_dataset(rows: Sequence[Sequence[str | Stored]], columns: Sequence[str]) -> Dataset:
    """Undo `stored_rows`."""
    kind = Value("large_string") if isinstance(rows[0][0], str) else ImageFeature()
    cells = dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))
    return Dataset.from_dict(cells, Features(dict.fromkeys(columns, kind)))


def stored_rows(dataset: Dataset, inputs: Sequence[str], indices: Sequence[int] | np.ndarray) -> list[list[Any]]:
    """Return the inputs of some rows: texts, or images that are not yet decoded."""
    columns = dataset.select_columns(list(inputs)).with_format("arrow")[[int(index) for index in indices]].to_pydict()
    return [list(row) for row in zip(*(columns[name] for name in inputs), strict=True)]


@cache
def _warn_of_pipeline() -> None:
    logger.warning(
        "Warning: this model was trained with transparent images laid on white, and reads them so here. transformers' "
        f"pipeline does not, and may answer otherwise. {CONVERT}"
    )


def _unusable(where: str, error: Exception) -> UserError:
    if isinstance(error, LostPictureError):
        return UserError(f"The image in {where} cannot be used: {error}")
    return UserError(f"The image in {where} cannot be read: {first_line(error)}. Replace it, or remove the row.")


def _laid_out(inputs: Batch) -> Batch:
    return inputs | {"pixel_values": in_quickest_layout(inputs["pixel_values"])}


def _in_threads(job: Callable[[int], T], indices: Sequence[int]) -> list[T]:
    """Run a job for each row. Pillow and torch let other threads run while they work."""
    threads = min(torch.get_num_threads(), len(indices))
    if threads == 1:
        return [job(int(index)) for index in indices]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(job, map(int, indices)))


def _file_size(image: Stored) -> int:
    return len(_image_bytes(image)) if isinstance(image, dict) else 0


def _image_bytes(image: Stored) -> bytes:
    """Return an image's content, or only its address if it is not a local file."""
    if image["bytes"] is not None:
        return image["bytes"]
    return Path(image["path"]).read_bytes() if Path(image["path"]).is_file() else image["path"].encode()
