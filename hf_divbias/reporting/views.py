"""The parts of the report that need the model: groups of heads, what they look at, and disputed rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hf_divbias.auditing.records import Example
from hf_divbias.data.rows import Preprocessor, sample_indices
from hf_divbias.heads.pool import Pool
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.reporting.attention import Attention, attention_of
from hf_divbias.reporting.explain import disagreements, group_heads, pixel_map, word_effects
from hf_divbias.reporting.pictures import file_uri, heat_colours, picture_uri
from hf_divbias.storage.rows import StoredRows

_COMPARED_ROWS, _MAPPED_ROWS, _MAPPED_IMAGES, _WORDS, _DISPUTES = 4000, 512, 3, 8, 12


@dataclass(frozen=True)
class Look:
    """What one head looks at.

    Attributes:
        words: Each with the class that it pushes towards, and its effect as a share of the strongest one's.
        pictures: Gradient maps on raw pixels, as data URIs.
    """

    head: str
    words: list[tuple[str, str, float]]
    pictures: list[str]


@dataclass(frozen=True)
class HeadGroup:
    """Heads that behave alike."""

    heads: list[str]
    agreement_with_control: float
    looks: list[Look]


@dataclass(frozen=True)
class Dispute:
    """A row on which the selected head and the control differ."""

    texts: list[str]
    picture: str | None
    control: str
    selected: str
    label: str | None


@dataclass(frozen=True)
class ShownEnvironment:
    """An inferred environment, with a few of its rows."""

    name: str
    rows: int
    examples: list[Example]


@dataclass(frozen=True)
class Views:
    """All of them.

    Attributes:
        split: The one on which the heads are compared.
        originals: Images to compare the gradient maps with.
        differing: The share of rows on which the exported model and the control differ, if that is known.
    """

    split: str
    head: str
    groups: list[HeadGroup]
    originals: list[str]
    differing: float | None
    disputes: list[Dispute]
    attention: Attention | None = None


def look_inside(
    pool: Pool,
    stored: StoredRows,
    classes: Sequence[str],
    head: str,
    answers: np.ndarray | None = None,
    preprocessor: Preprocessor | None = None,
    cue: Sequence[str] = (),
) -> Views:
    """Explain the heads, of which `head` is selected.

    Args:
        answers: If the exported model is not that head, its class index for each of `stored.examples`.
        preprocessor: With it, the examples pass through the backbone to show the attention of any token heads.
        cue: The words of a shortcut, to measure how much it sways those heads.
    """
    model, ids = pool.model, pool.ids
    rows, selected = stored.splits[stored.examples.split], ids.index(head)
    values = rows.values[sample_indices(len(rows.values), _COMPARED_ROWS)]
    distances = disagreements(pool.predict(values).heads)
    groups = group_heads(distances)
    leaders = [[index for index in dict.fromkeys([0, selected]) if index in group] or group[:1] for group in groups]
    shown = [index for group in leaders for index in group]
    words: dict[int, list[tuple[str, str, float]]] = {}
    pictures: dict[int, list[str]] = {}
    originals: list[str] = []
    if stored.probes.words:
        names, effects = word_effects(model, stored.probes)
        words = {index: _strongest_words(names, effects[:, index], classes) for index in shown}
    elif isinstance(model, MultiHeadModel) and model.backbone is None and not model.config.token_heads:
        pictures = {
            index: [picture_uri(_heat(pixel_map(model, model.head_ids[index], values[:_MAPPED_ROWS])))]
            for index in shown
        }
        originals = [file_uri(row[0]) for row in stored.examples.inputs[:_MAPPED_IMAGES]]
    found = [
        HeadGroup(
            [ids[index] for index in sorted(group)],
            float(1 - distances[0, group].mean()),
            [Look(ids[index], words.get(index, []), pictures.get(index, [])) for index in leading],
        )
        for group, leading in zip(groups, leaders, strict=True)
    ]
    predicted = pool.predict(rows.values[stored.examples.indices]).heads
    disputes = _disputes(stored, classes, predicted[0], predicted[selected] if answers is None else np.asarray(answers))
    differing = float(distances[0, selected]) if answers is None else None
    attention = attention_of(pool, stored, classes, head, preprocessor, cue) if preprocessor else None
    return Views(stored.examples.split, head, found, originals, differing, disputes, attention)


def _strongest_words(words: list[str], effects: np.ndarray, classes: Sequence[str]) -> list[tuple[str, str, float]]:
    sizes = effects.max(1) / max(effects.max(), 1e-12)
    return [
        (words[n], classes[effects[n].argmax()], float(sizes[n])) for n in np.argsort(-sizes, kind="stable")[:_WORDS]
    ]


def _disputes(stored: StoredRows, classes: Sequence[str], control: np.ndarray, own: np.ndarray) -> list[Dispute]:
    examples, rows = stored.examples, stored.splits[stored.examples.split]
    return [
        Dispute(
            *_shown(examples.inputs[n]),
            control=classes[control[n]],
            selected=classes[own[n]],
            label=None if rows.labels is None else classes[rows.labels[examples.indices[n]]],
        )
        for n in np.flatnonzero(control != own)[:_DISPUTES]
    ]


def _shown(row: list[str | bytes]) -> tuple[list[str], str | None]:
    picture = next((file_uri(value) for value in row if isinstance(value, bytes)), None)
    return [value for value in row if isinstance(value, str)], picture


def _heat(sizes: np.ndarray) -> np.ndarray:
    return heat_colours(np.nan_to_num(sizes / max(sizes.max(), 1e-30)))
