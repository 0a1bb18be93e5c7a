"""The collages of Teney et al. (CVPR 2022): four pictures in one, each of which could tell the label."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
from datasets import Dataset, DatasetDict, load_from_disk
from safetensors.numpy import load_file, save_file

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.pictures import independent_bits, picture_rows
from hf_divbias.builders.sources import CIFAR10, FASHION_MNIST, MNIST, SVHN, Source
from hf_divbias.coercion import setting
from hf_divbias.disk import cache_folder, cache_key, lock, staged
from hf_divbias.errors import UserError, require_choice

SIDE = 32
HELD_OUT_SHARE = 0.1
LABELS = ("0", "1")

_FORMAT = 1
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Block:
    """One part of a collage: its source, and the source's ids and names of the classes behind labels 0 and 1."""

    source: Source
    ids: tuple[int, int]
    names: tuple[str, str]
    column: str = "image"


# In the order of their places: down the left side, then down the right.
BLOCKS = {
    "mnist": Block(MNIST, (0, 1), ("digit 0", "digit 1")),
    "cifar": Block(CIFAR10, (1, 9), ("automobile", "truck"), column="img"),
    "fashion": Block(FASHION_MNIST, (2, 4), ("pullover", "coat")),
    "svhn": Block(SVHN, (0, 1), ("digit 0", "digit 1")),
}

Pools = dict[str, list[np.ndarray]]  # For each block and label, pictures of (count, 32, 32).


@dataclass
class CollageOptions:
    """The options of `collages`."""

    blocks: int = setting(4, "4, or 2 for MNIST above CIFAR.")
    shuffle_blocks: bool = setting(False, "Place each collage's blocks in a random order.")
    stride: int = setting(4, "Keep every so-manyth row and column, from 1 to 16.")
    train_block: str = setting(
        "all", "The only block that tells the label in train and validation (an upper-bound set), or all."
    )
    train_size: int = setting(51_200, "Rows of train.")
    test_size: int = setting(10_240, "Rows of validation and of each test split.")
    selection_size: int = setting(256, "Rows of each selection split.")
    target_size: int = setting(2_048, "Rows of target; 0 leaves it out.")

    def __post_init__(self) -> None:
        if self.blocks not in (2, 4) or not 1 <= self.stride <= 16:
            raise UserError(f"blocks must be 2 or 4 and stride from 1 to 16, not {self.blocks} and {self.stride}.")
        require_choice("train_block", self.train_block, ["all", *self.names])
        for name, least in (("train_size", 2), ("test_size", 2), ("selection_size", 0), ("target_size", 0)):
            if getattr(self, name) < least or getattr(self, name) % 2:
                raise UserError(f"{name} must be even, so that the labels are balanced, and at least {least}.")

    @property
    def names(self) -> list[str]:
        """The blocks in use."""
        return list(BLOCKS)[: self.blocks]


def build(options: CollageOptions, context: Context) -> Built:
    """Return the collages, from the cache if they were built before."""
    sources = {name: BLOCKS[name].source.load(context.data_root) for name in options.names}
    versions = [source[split]._fingerprint for source in sources.values() for split in ("train", "test")]
    path = cache_folder("collages") / cache_key(_FORMAT, asdict(options), context.seed, versions)
    with lock(path):
        if not path.exists():
            with staged(path) as draft:
                _draw_splits(sources, options, context.seed).save_to_disk(draft)
    return Built(load_from_disk(path))


def _draw_splits(sources: dict[str, DatasetDict], options: CollageOptions, seed: int) -> DatasetDict:
    train: Pools = {}
    held_out: Pools = {}
    rng = np.random.default_rng(seed)
    for name, source in sources.items():
        pools = [rng.permutation(pool) for pool in _pictures(source["train"], BLOCKS[name])]
        cuts = [np.split(pool, [max(1, int(HELD_OUT_SHARE * len(pool)))]) for pool in pools]
        held_out[name], train[name] = map(list, zip(*cuts, strict=True))
    test = {name: _pictures(source["test"], BLOCKS[name]) for name, source in sources.items()}
    taught = options.names if options.train_block == "all" else [options.train_block]
    plans = {
        "train": (train, options.train_size, taught),
        "validation": (test, options.test_size, taught),
        "target": (held_out, options.target_size, []),
        **{f"selection_{name}": (held_out, options.selection_size, [name]) for name in options.names},
        **{f"test_{name}": (test, options.test_size, [name]) for name in options.names},
    }
    generators = dict(zip(plans, rng.spawn(len(plans)), strict=True))  # One split's size leaves the others as they are.
    return DatasetDict({name: _draw(*plan, options, generators[name]) for name, plan in plans.items() if plan[1]})


def _pictures(rows: Dataset, block: Block) -> list[np.ndarray]:
    """Return each class's pictures. They are decoded once for all seeds and options."""
    path = cache_folder("collages") / f"{cache_key(_FORMAT, rows._fingerprint, block.ids)}.safetensors"
    with lock(path):
        if not path.exists():
            with staged(path) as draft:
                save_file(dict(zip(LABELS, _decode(rows, block), strict=True)), draft)
    pools = load_file(path)
    return [pools[label] for label in LABELS]


def _decode(rows: Dataset, block: Block) -> list[np.ndarray]:
    labels, pools = np.array(rows["label"][:]), []
    for label, name in zip(block.ids, block.names, strict=True):
        chosen = rows.select(np.flatnonzero(labels == label), keep_in_memory=True)
        if len(chosen) < 2:
            raise UserError(f"A split of {block.source.title} has under two pictures of the class {name} ({label}).")
        batches = chosen.select_columns(block.column).iter(_ROWS_AT_ONCE)
        pools.append(np.stack([_grey_square(np.asarray(image)) for batch in batches for image in batch[block.column]]))
    return pools


def _grey_square(pixels: np.ndarray) -> np.ndarray:
    grey = pixels[..., :3].mean(2).round().astype(np.uint8) if pixels.ndim == 3 else pixels
    square, margin = np.zeros((SIDE, SIDE), dtype=np.uint8), (SIDE - len(grey)) // 2
    square[margin : margin + len(grey), margin : margin + len(grey)] = grey
    return square


def _draw(pools: Pools, size: int, telling: list[str], options: CollageOptions, rng: np.random.Generator) -> Dataset:
    labels = rng.permutation(size) % 2
    classes = {name: labels if name in telling else independent_bits(labels, rng) for name in pools}
    columns = {name: (classes[name], BLOCKS[name].names) for name in pools}
    shown = labels if telling else np.full_like(labels, -1)
    return picture_rows(_tile(pools, classes, options, rng), {"label": (shown, LABELS), **columns})


def _tile(
    pools: Pools, classes: dict[str, np.ndarray], options: CollageOptions, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    table = np.stack(list(classes.values()), axis=1)
    for part in np.array_split(table, 1 + len(table) // _ROWS_AT_ONCE):
        blocks = np.empty((*part.shape, SIDE, SIDE), dtype=np.uint8)
        for index, pair in enumerate(pools.values()):
            for label, pool in enumerate(pair):
                rows = np.flatnonzero(part[:, index] == label)
                blocks[rows, index] = pool[rng.integers(len(pool), size=len(rows))]
        if options.shuffle_blocks:
            blocks = blocks[np.arange(len(part))[:, None], rng.random(part.shape).argsort(1)]
        sides = blocks.reshape(len(part), -1, 2 * SIDE, SIDE)
        yield from np.concatenate(sides.swapaxes(0, 1), axis=2)[:, :: options.stride, :: options.stride]


BUILDER = Builder(
    name="collages",
    description=(
        "The collages of Teney, Abbasnejad, Lucey and van den Hengel (CVPR 2022). Each joins pictures from MNIST, "
        "CIFAR-10, Fashion-MNIST and SVHN. In training every block tells the label; in `selection_X` and `test_X` only "
        "block X does, and in `target` none. Each block's own class is kept in a column."
    ),
    task="image-classification",
    options=CollageOptions,
    build=build,
    sources=tuple(block.source for block in BLOCKS.values()),
    preset={"model_name_or_path": "none"},
)
