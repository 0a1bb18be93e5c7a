"""A frozen backbone's features: extracted once, kept on disk, and mapped from there."""

import hashlib
import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.disk import cache_folder, cache_key, lock, require_shared
from hf_divbias.errors import UserError
from hf_divbias.features.image_index import ImageIndex
from hf_divbias.features.inference import Inference, Source
from hf_divbias.models.encoder import EncoderModel
from hf_divbias.processes import on_main

logger = logging.getLogger(__name__)

PRECISIONS = ("auto", "float32", "bfloat16")

_FORMAT = 2
_SMALLEST_GAINING_BACKBONE = 8_000_000  # Below this many weights, the casts to bfloat16 cost what it saves.
_SLICE = 2**20  # Values in memory at once.


class FeatureStore:
    """Gives the features of rows under one fixed state of a model's backbone.

    A cache entry is a file of float32 rows. It grows under the name `KEY.partial`, where a later run goes on with it,
    and becomes `KEY.f32` only when it is whole.

    Attributes:
        seconds: The time spent on extraction so far.
        rows_extracted: How many rows went through the backbone, rather than coming from the cache.
    """

    def __init__(self, model: EncoderModel, batch_size: int, precision: str, quiet: bool, workers: int = 0) -> None:
        self.model, self.width = model, model.config.num_features
        dtype = feature_dtype(precision, model)
        self.inference = Inference(model.encode, (self.width,), model.device, batch_size, dtype, quiet, workers)
        self.backbone = [_FORMAT, *_backbone_alone(model), str(dtype)]
        self.precision, self.seconds, self.rows_extracted = str(dtype).removeprefix("torch."), 0.0, 0

    @property
    def identity(self) -> list[object]:
        """All that decides the features. Token heads may have been trained since the store was made."""
        return self.backbone + _token_heads(self.model)

    def features(self, source: Source, name: str) -> np.ndarray:
        """Return the features, (rows, features), mapped from disk. Every process must call this."""
        path = on_main(lambda: cache_folder("features") / f"{cache_key(self.identity, source.digest())}.f32")
        size = 4 * self.width * len(source)
        with ExitStack() as held:
            on_main(lambda: held.enter_context(lock(path)) and None)
            if not on_main(lambda: path.exists() and path.stat().st_size == size):
                self._extract(source, path, name)
        return np.asarray(np.memmap(require_shared(path), dtype=np.float32, mode="r", shape=(len(source), self.width)))

    def _extract(self, source: Source, path: Path, name: str) -> None:
        began, partial = time.perf_counter(), path.with_suffix(".partial")
        start = on_main(lambda: self._keep_whole_blocks(partial))
        if start:
            logger.info(f"Going on with the features of {name} from row {start:,}.")
        self.model.eval()
        image_index = None if self.model.backbone is None else ImageIndex.of(self.identity, source, self.width)
        for block in self.inference.blocks(
            source, f"Features of {name}", start, image_index.known if image_index else None
        ):
            if not block.isfinite().all():
                raise UserError(f"The backbone gives non-finite features for {name}. Its weights may be broken.")
            on_main(lambda block=block: _append(partial, block))  # type: ignore[misc]
        on_main(lambda: partial.replace(path))
        if image_index:
            on_main(lambda: image_index.add(path))
        self.seconds += time.perf_counter() - began
        self.rows_extracted += len(source) - start - (image_index.rows_reused if image_index else 0)

    def _keep_whole_blocks(self, partial: Path) -> int:
        """Cut off what a killed run left of its last block, and return the number of rows that remain."""
        partial.touch()
        rows = partial.stat().st_size // (4 * self.width)
        rows -= rows % self.inference.block_size
        os.truncate(partial, 4 * self.width * rows)
        return rows


def feature_statistics(features: np.ndarray) -> tuple[Tensor, float]:
    """Return the mean, (features,), and the variance averaged over features, without reading all rows in at once."""
    parts = np.array_split(features, 1 + features.size // _SLICE)
    mean = np.sum([part.sum(0, dtype=np.float64) for part in parts], axis=0) / len(features)
    variance = sum(np.square(part - mean).sum() for part in parts) / features.size
    return torch.from_numpy(mean), float(variance)


def _append(path: Path, block: Tensor) -> None:
    with path.open("ab") as file:
        file.write(block.numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())


def feature_dtype(precision: str, model: EncoderModel) -> torch.dtype:
    """Return the type to compute features in, for one of `PRECISIONS`."""
    if precision != "auto":
        return getattr(torch, precision)
    if model.backbone is None or sum(p.numel() for p in model.backbone.parameters()) < _SMALLEST_GAINING_BACKBONE:
        return torch.float32
    if model.device.type == "cuda":
        gains = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        gains = model.device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if gains else torch.float32


def backbone_identity(model: EncoderModel) -> list[object]:
    """Return, as JSON values, all of a model that decides its features."""
    return _backbone_alone(model) + _token_heads(model)


def _backbone_alone(model: EncoderModel) -> list[object]:
    return [_describe(model), _weights_digest(model.backbone)]


def _token_heads(model: EncoderModel) -> list[object]:
    return [model.config.token_heads, _weights_digest(model.token_heads)] if model.config.token_heads else []


def _describe(model: EncoderModel) -> list[object]:
    """Return the settings that bear on the features. The classes and the place on disk do not."""
    config = model.config
    backbone = config.backbone_config.to_dict() if config.backbone_config is not None else {}
    idle = ("id2label", "label2id", "label_names", "num_classes", "_name_or_path", "architectures")
    pooling = [config.pooling, config.unpooled_tokens, config.dense_layers, config.normalisation]
    return [pooling, config.pixel_shape, {key: value for key, value in backbone.items() if key not in idle}]


def _weights_digest(backbone: nn.Module | None) -> str:
    digest = hashlib.sha256()
    for name, tensor in ({} if backbone is None else backbone.state_dict()).items():
        digest.update(name.encode())
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
