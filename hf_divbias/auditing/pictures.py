"""Cues in images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from PIL import Image, ImageColor, ImageEnhance
from scipy.ndimage import binary_dilation, distance_transform_edt
from scipy.stats import hypergeom

from hf_divbias.auditing.correlations import LEAST_ROWS, SIGNIFICANCE, phi_coefficient
from hf_divbias.auditing.cue import Cue, Measured
from hf_divbias.auditing.sample import GRID, Row, Sample, image_of

_HUES = {"red": "#f00", "orange": "#f80", "yellow": "#ff0", "green": "#0f0", "cyan": "#0ff", "blue": "#00f"}
_HUES |= {"magenta": "#f0f"}
_GREYS = [("black", "#000"), ("grey", "#888"), ("white", "#fff")]
_COLOURS = [*_HUES.items(), *_GREYS, ("green", "#282"), ("teal", "#178")]
_COLOURS += [("brown", "#853"), ("beige", "#db9"), ("light blue", "#9be"), ("purple", "#808"), ("pink", "#f9b")]
_LEVELS, _TOLERANCE = 4, 40  # Of each channel: the levels that the search tells apart, and what counts as the same.
_LEAST_GAP, _NEAR_BEST, _LARGEST_MARK = 0.2, 0.6, 0.6
_LEAST_CHROMA, _LEAST_CAST = 24, 2  # Under these, a mark is grey, and pictures have no tint.
_MATCHED = np.linspace(0.1, 0.9, 9)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mark(Cue):
    """Pixels that have the same colours in many images of a class: a frame, a logo, a stamp in a corner.

    It is copied from another image, or painted over with the nearest colours.

    Attributes:
        mask: Its pixels, (GRID, GRID).
        colours: Theirs, (pixels, 3).
        threshold: The share of them that an image must match.
    """

    kind, checked, forms, most = "mark", "frames and marks at a fixed position", ("image",), 8

    mask: np.ndarray
    colours: np.ndarray
    threshold: float = 0.0

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        levels = train.grids.reshape(len(train), -1, 3) // (256 // _LEVELS)
        codes = (levels[..., 0] * _LEVELS + levels[..., 1]) * _LEVELS + levels[..., 2]
        classes, everywhere, cues = np.flatnonzero(np.bincount(labels) >= LEAST_ROWS), _histograms(codes), []
        tried = int((everywhere >= LEAST_ROWS).sum()) * len(classes)
        for label in classes:
            own = labels == label
            mask, best = _discriminative_pixels(_histograms(codes[own]), everywhere, own, tried)
            if 0 < mask.mean() <= _LARGEST_MARK:
                alike = (codes[own][:, mask] == best[mask])[..., None]
                colours = (train.grids[own][:, mask.reshape(GRID, GRID)] * alike).sum(0) / alike.sum(0)
                mark = cls(label=int(label), mask=mask.reshape(GRID, GRID), colours=colours.astype(np.uint8))
                cues.append(mark._with_threshold(train, own))
        return [cue for cue in cues if not any(cue._is_absence_of(other, train) for other in cues)], tried

    @property
    def name(self) -> str:
        colour = colour_name(np.median(self.colours, 0))
        return f"{'an' if colour == 'orange' else 'a'} {colour} {_shape(self.mask)}"

    def present(self, sample: Sample) -> np.ndarray:
        return self._matched(sample) >= self.threshold

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        image = image_of(row)
        if not has:
            return row, (_paste(self.mask, image_of(donor), image),)
        nearest = distance_transform_edt(self._around, return_distances=False, return_indices=True)
        painted = np.asarray(image.resize((GRID, GRID), Image.Resampling.BOX))[tuple(nearest)]
        return (_paste(self._around, Image.fromarray(painted), image),), row

    def hide_pixels(self, image: Image.Image) -> Image.Image:
        return _paste(self._around, Image.new("RGB", (1, 1), "grey"), image)

    @cached_property
    def _around(self) -> np.ndarray:
        """The mask with its blurred edge."""
        wider = binary_dilation(self.mask, np.ones((3, 3)), iterations=2)
        return self.mask if wider.all() else wider

    def _is_absence_of(self, other: "Mark", train: Sample) -> bool:
        """Say whether this is only the background that shows where another class has its mark."""
        if other is self or other._around[self.mask].mean() < 0.5:
            return False
        covered = self._around | other._around
        beside = binary_dilation(covered, np.ones((3, 3)), iterations=2) & ~covered
        return beside.any() and self._contrast(train, beside) < min(_TOLERANCE, other._contrast(train, beside) / 2)

    def _contrast(self, train: Sample, beside: np.ndarray) -> float:
        """Return how far its colour lies from that of these pixels, on average over the images that have it."""
        grids = train.grids[self.present(train)]
        gaps = np.abs(grids[:, self.mask].mean(1) - grids[:, beside].mean(1)).max(1)
        return float(gaps.sum() / max(len(gaps), 1))

    def _matched(self, sample: Sample) -> np.ndarray:
        distances = np.abs(sample.grids[:, self.mask] - self.colours.astype(np.int16))
        return (distances.max(2) <= _TOLERANCE).mean(1)

    def _with_threshold(self, train: Sample, own: np.ndarray) -> Self:
        masks = self._matched(train) >= _MATCHED[:, None]
        phi = phi_coefficient(masks[:, own].sum(1), masks.sum(1), own.sum(), len(own))
        return replace(self, threshold=float(np.median(_MATCHED[phi == phi.max()])))


@dataclass(frozen=True, eq=False, kw_only=True)
class Brightness(Measured):
    """The mean colour, measured along one direction. It is changed by adding a colour to every pixel."""

    kind, checked, forms = "brightness", "brightness", ("image",)

    @property
    def name(self) -> str:
        return f"a {'bright' if self.above else 'dark'} picture"

    @property
    def direction(self) -> np.ndarray:
        """A unit vector of red, green and blue."""
        return np.ones(3) / 3**0.5

    def measure(self, sample: Sample) -> np.ndarray:
        return sample.middles.mean(1) @ self.direction

    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        step = (self.low - self.high if is_high else self.high - self.low) * self.direction
        changed = image_of(row).point((np.arange(256) + step[:, None]).clip(0, 255).astype(int).ravel().tolist())
        return ((changed,), row) if is_high else (row, (changed,))


@dataclass(frozen=True, eq=False, kw_only=True)
class Tint(Brightness):
    """A cast towards one hue, compared with the other images."""

    kind, checked, two_sided, most = "tint", "tints", False, 6

    hue: str = "red"

    @classmethod
    def variants(cls, train: Sample) -> Sequence[Self]:
        return [cls(hue=hue) for hue in _HUES]

    @property
    def name(self) -> str:
        return f"{'an' if self.hue == 'orange' else 'a'} {self.hue} tint"

    @property
    def direction(self) -> np.ndarray:
        colour = np.array(ImageColor.getrgb(_HUES[self.hue]), dtype=float)
        return (colour - colour.mean()) / np.linalg.norm(colour - colour.mean())

    def _fits(self, train: Sample, labels: np.ndarray) -> list[tuple[float, Self]]:
        """Beside tinted pictures, neutral ones have no tint of the opposite hue. Ties go to the strongest cast."""
        fits = super()._fits(train, labels)
        return [(fit + 1e-9 * (cue.high - cue.low), cue) for fit, cue in fits if abs(cue.high) >= _LEAST_CAST]


class Saturation(Measured):
    """How far the pixels are from grey."""

    kind, checked, forms = "saturation", "strength of colour", ("image",)

    @property
    def name(self) -> str:
        return "strong colours" if self.above else "pale or no colours"

    def measure(self, sample: Sample) -> np.ndarray:
        return np.ptp(sample.middles, axis=2).mean(1)

    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        coloured = row if is_high else donor  # A grey image cannot be given its colours back.
        return (ImageEnhance.Color(image_of(coloured)).enhance(self.low / self.high),), coloured

    def to_remove(self, sample: Sample) -> np.ndarray:
        return self.measure(sample) > 0  # Were only one class faded, a head would learn what fading looks like.

    def removed(self, row: Row, rng: np.random.Generator) -> Row:
        return (ImageEnhance.Color(image_of(row)).enhance(0),)


class Size(Measured):
    """The length of the shorter side, which a model sees as sharpness."""

    kind, checked, forms, hidable = "size", "size", ("image",), False

    @property
    def name(self) -> str:
        return f"a shorter side of {'more than' if self.above else 'at most'} {self.threshold:.0f} pixels"

    def measure(self, sample: Sample) -> np.ndarray:
        return sample.sizes.min(1)

    def extremes(self, row: Row, is_high: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        large = image_of(row if is_high else donor)
        width, height = (max(1, round(side * self.low / min(large.size))) for side in large.size)
        return (large.resize((width, height)),), (large,)

    def to_remove(self, sample: Sample) -> np.ndarray:
        return self.measure(sample) > self.low  # Also some small images, or scaling would itself mark a class.


def colour_name(colour: np.ndarray) -> str:
    """Return the everyday word for red, green and blue values."""
    known = _GREYS if np.ptp(colour) < _LEAST_CHROMA else _COLOURS
    return min(known, key=lambda named: np.linalg.norm(ImageColor.getrgb(named[1]) - colour))[0]


def _histograms(codes: np.ndarray) -> np.ndarray:
    """Count the images that have each colour at each pixel, (pixels, colours)."""
    counts, pixels = np.zeros((codes.shape[1], _LEVELS**3), dtype=int), np.arange(codes.shape[1])
    for image in codes:
        counts[pixels, image] += 1
    return counts


def _discriminative_pixels(
    counts: np.ndarray, everywhere: np.ndarray, own: np.ndarray, tried: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the pixels at which one colour marks a class, and that colour for each pixel."""
    gaps = counts / own.sum() - (everywhere - counts) / max((~own).sum(), 1)
    best, gap = gaps.argmax(1), gaps.max(1)
    mask = gap >= max(_LEAST_GAP, _NEAR_BEST * gap.max())
    cells, repeats = np.unique([counts[mask, best[mask]], everywhere[mask, best[mask]]], axis=1, return_inverse=True)
    mask[mask] = (tried * hypergeom.sf(cells[0] - 1, len(own), cells[1], own.sum()) <= SIGNIFICANCE)[repeats.ravel()]
    return mask, best


def _paste(mask: np.ndarray, upper: Image.Image, lower: Image.Image) -> Image.Image:
    """Paste the masked part of one image on another."""
    stencil = Image.fromarray(mask.astype(np.uint8) * 255).resize(lower.size, Image.Resampling.NEAREST)
    return Image.composite(upper.resize(lower.size), lower, stencil)


def _shape(mask: np.ndarray) -> str:
    """Say what a mask looks like, and where it lies."""
    rim = GRID // 6
    if min(np.rot90(mask, turns)[:rim].any(0).mean() for turns in range(4)) > 0.6 > mask[rim:-rim, rim:-rim].mean():
        return "frame"
    points = np.argwhere(mask) / GRID
    if (np.abs(points - 0.5) > 0.25).all(1).mean() > 0.9 and points.std(0).max() > 0.25:
        return "mark in the corners"
    down, across = (np.median(points, 0) * 3).astype(int)
    where = " ".join(filter(None, [("top", "", "bottom")[down], ("left", "", "right")[across]]))
    noun = "mark" if mask.mean() < 0.1 and points.std(0).max() < 0.15 else "area"
    return f"{noun} in the {where} corner" if " " in where else f"{noun} at the {where or 'centre'}"
