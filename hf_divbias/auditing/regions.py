"""Backgrounds and objects as cues: clusters of image patches."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageEnhance
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from hf_divbias.auditing.correlations import LEAST_ROWS, phi_coefficient
from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.patches import CELLS, REGION_MODEL, SMALLEST_SIDE, PatchReader, patch_reader
from hf_divbias.auditing.pictures import colour_name
from hf_divbias.auditing.sample import Row, Sample, image_of
from hf_divbias.errors import UserError, first_line

logger = logging.getLogger(__name__)

_CLUSTERS, _CLUSTERS_PER_CLASS, _MOST_CLUSTERS, _CLUSTERED_PATCHES = 24, 4, 96, 20_000
_ALIKE = 0.6  # Clusters whose centred means have this cosine are one region, such as deep and shallow water.
_LEAST_AREA = 0.05  # Of an image that has the region.
_BLANK = Image.new("RGB", (1, 1), (124, 116, 104))  # ImageNet's mean.
_RIM = np.pad(np.zeros((CELLS - 2, CELLS - 2), bool), 1, constant_values=True)
_LEAST_ON_RIM = 0.25  # Of a background's patches. A third of all patches lie there.
_DIMMED, _MEASURED_IMAGES, _RIDGE = 0.25, 20, 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Region(Cue):
    """Patches that a pretrained vision transformer finds alike, wherever they lie: water, sky, a crowd or a car.

    The clusters are found without the labels.

    Attributes:
        centres: Those of all clusters, in 8 bits, (clusters, width). A patch belongs to the nearest.
        members: The clusters that make up this region.
        is_background: Whether it reaches out to the images' edges.
        peers: The clusters of all backgrounds if it is one, and else those of all objects.
    """

    kind, checked, forms, most, hidable = "region", "backgrounds and objects", ("image",), 16, False

    reader: PatchReader
    centres: np.ndarray
    members: list[int]
    is_background: bool
    peers: list[int]
    description: str = ""

    @classmethod
    def applies_to(cls, train: Sample) -> bool:
        return train.patch_reader is not None and super().applies_to(train)

    @classmethod
    def propose(cls, train: Sample, labels: np.ndarray) -> tuple[Sequence[Self], int]:
        if (reader := train.patch_reader) is None:
            return [], 0
        sizes, cues = np.bincount(labels), list[Self]()
        count = int(np.clip(_CLUSTERS_PER_CLASS * len(sizes), _CLUSTERS, _MOST_CLUSTERS))
        centres, groups = _cluster(train.patches(reader), count)
        clusters = _nearest(train.patches(reader), centres)
        masks = [np.isin(clusters, members) for members in groups]
        outer = [bool(own[:, _RIM].sum() >= _LEAST_ON_RIM * own.sum()) for own in masks]
        for members, own, is_background in zip(groups, masks, outer, strict=True):
            if (present := own.mean((1, 2)) >= _LEAST_AREA).sum() < LEAST_ROWS:
                continue
            both = np.bincount(labels[present], minlength=len(sizes))
            cue = cls(
                label=int(phi_coefficient(both, present.sum(), sizes, len(labels)).argmax()),
                reader=reader,
                centres=centres,
                members=members,
                is_background=is_background,
                peers=[n for group, kind in zip(groups, outer, strict=True) if kind == is_background for n in group],
                description=_description(len(cues), is_background, own[present], train.grids[present]),
            )
            cues.append(cue)
        return cues, len(groups) * len(sizes)

    @classmethod
    def restore(cls, values: Mapping[str, Any], train: Sample, device: torch.device | None) -> Self:
        return super().restore({**values, "reader": patch_reader(values["reader"], device)}, train, device)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"reader": self.reader.name}

    @property
    def name(self) -> str:
        return self.description

    def present(self, sample: Sample) -> np.ndarray:
        return self.areas(sample) >= _LEAST_AREA

    def areas(self, sample: Sample) -> np.ndarray:
        """Return the share of each image that it covers, (rows,)."""
        return self._masks(sample.patches(self.reader)).mean((1, 2))

    def directions(self, sample: Sample, features: np.ndarray) -> np.ndarray:
        """Return how a model's features change with the area of each of its clusters, (members, features).

        They are regressed on the areas of all clusters within each class, so that the class itself explains nothing.
        """
        clusters, labels = _nearest(sample.patches(self.reader), self.centres), np.asarray(sample.labels)
        areas = np.stack([np.bincount(own.ravel(), minlength=len(self.centres)) for own in clusters]) / CELLS**2
        for label in np.unique(labels):
            areas[labels == label] -= areas[labels == label].mean(0)
        gram = areas.T @ areas
        ridge = (_RIDGE * np.trace(gram) / len(gram) + 1e-9) * np.eye(len(gram))
        return np.linalg.solve(gram + ridge, areas.T @ features)[self.members]

    def contrast(self, row: Row, has: bool, donor: Row, rng: np.random.Generator) -> tuple[Row, Row]:
        """Show the region alone, against its like in the donor; or add the donor's, against a grey patch.

        Painting it out of a training image would change little, since a model is sure of those from the rest.
        """
        image, other = image_of(row), image_of(donor)
        if has:
            return (replace(self, members=self.peers)._alone(other).resize(image.size),), (self._alone(image),)
        mask = self.mask(other)
        return (_blend(mask, _BLANK, image),), (_blend(mask, other, image),)

    def removed(self, row: Row, rng: np.random.Generator) -> Row:
        return (_blend(self.mask(image := image_of(row)), _BLANK, image),)

    def highlight(self, image: Image.Image) -> Image.Image:
        return _blend(self.mask(image), image, ImageEnhance.Brightness(image).enhance(_DIMMED))

    def mask(self, image: Image.Image) -> np.ndarray:
        """Return the patches of an image that belong to it, (CELLS, CELLS)."""
        return self._masks(self.reader([image]))[0]

    def _alone(self, image: Image.Image) -> Image.Image:
        """Return an image in which all but the region is painted grey."""
        return _blend(~self.mask(image), _BLANK, image)

    def _masks(self, patches: np.ndarray) -> np.ndarray:
        return np.isin(_nearest(patches, self.centres), self.members)


def with_regions(sample: Sample, device: torch.device | None = None) -> Sample:
    """Return the sample with the default reader of patches, unless its images are too small or that is not at hand."""
    if sample.form != "image" or has_small_images(sample):
        return sample
    try:
        return replace(sample, patch_reader=patch_reader(REGION_MODEL, device))
    except UserError as error:
        logger.warning(f"Warning: backgrounds were not looked for. {first_line(error)}")
        return sample


def has_small_images(sample: Sample) -> bool:
    """Say whether the first images are all too small for regions."""
    return max(min(sample.image(index).size) for index in range(min(len(sample), _MEASURED_IMAGES))) < SMALLEST_SIDE


def joined_regions(regions: Sequence[Region]) -> list[Region]:
    """Join the regions of each audit into one, which is then painted out in one step."""
    joined: dict[bytes, Region] = {}
    for region in regions:
        first = joined.setdefault(key := region.centres.tobytes(), region)
        joined[key] = replace(first, members=sorted({*first.members, *region.members}))
    return list(joined.values())


def _cluster(patches: np.ndarray, count: int) -> tuple[np.ndarray, list[list[int]]]:
    """Return the centres of k-means on a sample of the patches, and the groups of centres that are alike."""
    flat = patches.reshape(-1, patches.shape[-1])
    points = normalize(flat[np.random.default_rng(0).permutation(len(flat))[:_CLUSTERED_PATCHES]].astype(np.float32))
    if (count := min(count, len({point.tobytes() for point in points}))) < 2:
        return flat[:1], []
    centres = KMeans(count, n_init=1, max_iter=30, random_state=0).fit(points).cluster_centers_
    groups = fcluster(linkage(centres - points.mean(0), "average", "cosine"), 1 - _ALIKE, "distance")
    rounded = (127 * centres / np.abs(centres).max(1, keepdims=True)).round().astype(np.int8)
    return rounded, [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)]


def _nearest(patches: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return each patch's cluster, by the cosine, (images, CELLS, CELLS)."""
    directions = normalize(centres.astype(np.float32)).T
    return np.array([(image @ directions).argmax(1) for image in patches]).reshape(-1, CELLS, CELLS)


def _blend(mask: np.ndarray, upper: Image.Image, lower: Image.Image) -> Image.Image:
    """Lay the masked part of one image on another, with a soft edge."""
    stencil = Image.fromarray(mask.astype(np.uint8) * 255).resize(lower.size, Image.Resampling.BILINEAR)
    return Image.composite(upper.resize(lower.size), lower, stencil)


def _description(index: int, is_background: bool, masks: np.ndarray, grids: np.ndarray) -> str:
    """Give a region a letter, and its median colour unless that is a grey, as any mixture of colours is."""
    middles = ((np.arange(CELLS) + 0.5) * grids.shape[1] / CELLS).astype(int)
    colour = colour_name(np.median(grids[:, middles][:, :, middles][masks], 0))
    words = [colour] * (colour != "grey") + ["background" if is_background else "object"]
    return f"region {('', *ascii_uppercase)[index // 26]}{ascii_uppercase[index % 26]} ({' '.join(words)})"
