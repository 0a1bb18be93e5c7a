"""Where token heads look: heat maps on example images, and marked words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import isqrt
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hf_divbias.auditing.named import NamedWords
from hf_divbias.auditing.sample import Row, Sample
from hf_divbias.data.rows import Preprocessor, RawRows, as_dataset, sample_indices
from hf_divbias.heads.pool import Pool
from hf_divbias.reporting.explain import disagreements
from hf_divbias.reporting.pictures import heat_colours, picture_uri
from hf_divbias.storage.rows import StoredRows

_HEADS, _IMAGES, _TEXTS, _COMPARED_ROWS, _CUED_ROWS = 8, 5, 3, 2000, 32
_SIDE, _CHARACTERS = 144, 300
_FAINTEST = 0.15  # Of a row's largest attention. A word with less is not marked.
_LEAST_SKILL = 1 / 3  # Of the best head's lead over guessing, on the training rows.
_BEST, _TIE = 2, 1e-3  # So many heads are shown for their merit, where that is known.
_ANSWERS_WEIGHT, _OFTEN_SWAYED = 3.0, 0.25

Marked = list[tuple[str, float]]
"""A text in pieces, each with its attention as a share of the largest."""


@dataclass(frozen=True)
class HeadAttention:
    """One head on the example rows.

    Attributes:
        pictures: Its heat map on each image, as a data URI.
        texts: Or else each row's texts, marked.
        answers: Its class for each row.
        accuracy: On the training rows.
        labelled_accuracy: On the user's labels from where the model will be used, if there are any.
        swayed: Of some rows with the audit's words, the share whose answer changes when those are struck out.
    """

    head: str
    pictures: list[str]
    texts: list[list[Marked]]
    answers: list[str]
    accuracy: float
    agreement_with_control: float
    labelled_accuracy: float | None
    swayed: float | None

    @property
    def leans_on_words(self) -> bool:
        """Whether those words sway it often."""
        return (self.swayed or 0) >= _OFTEN_SWAYED


@dataclass(frozen=True)
class Attention:
    """The heads that seem best, and those that differ most in where they look.

    Attributes:
        heads: The selected one comes first. The others go by their accuracy, less the share that is swayed.
        originals: The images as the heads see them.
        count: Of all token heads.
        words: Those of the shortcut that the audit found.
    """

    heads: list[HeadAttention]
    originals: list[str]
    count: int
    words: Sequence[str]


def attention_of(
    pool: Pool,
    stored: StoredRows,
    classes: Sequence[str],
    selected: str,
    preprocessor: Preprocessor,
    words: Sequence[str],
) -> Attention | None:
    """Show the token heads, if the model has any, on a few of the stored examples. `words` are a known shortcut."""
    if not getattr(pool.model.config, "token_heads", None):
        return None
    examples, is_text = stored.examples, preprocessor.modality == "text"
    compared, train = stored.splits[examples.split], stored.splits["train"]
    answers = pool.predict(compared.values[examples.indices]).heads
    if is_text and not preprocessor.processor.is_fast:
        return None
    cue = NamedWords(words=words)
    cued = np.flatnonzero(cue.present(Sample(examples.inputs)))[:_CUED_ROWS].tolist() if words and is_text else []
    shown = _of_different_classes(answers[0], _TEXTS if is_text else _IMAGES, cued[:1])
    rows = RawRows(as_dataset([examples.cells()[index] for index in shown], preprocessor.columns), preprocessor)
    inputs = [rows.inputs([index]) for index in range(len(shown))]
    if not is_text and inputs[0]["pixel_values"].ndim != 4:
        return None
    weights = [_attention(pool.model, one) for one in inputs]
    struck = [cue.removed(tuple(examples.inputs[index]), np.random.default_rng(0)) for index in cued]
    swayed = (_answers(pool.model, preprocessor, struck) != answers[:, cued]).mean(1) if struck else None
    given = stored.splits.get("selection")
    labelled = (pool.predict(given.values).heads == given.labels).mean(1) if given and len(given.keys) else None
    images = [] if is_text else [_as_seen(one["pixel_values"][0]) for one in inputs]
    sample = train.take(sample_indices(len(train.keys), _COMPARED_ROWS))
    accuracies = (pool.predict(sample.values).heads == sample.labels).mean(1)
    predicted = pool.predict(compared.values[sample_indices(len(compared.keys), _COMPARED_ROWS)]).heads
    own = slice(1, 1 + pool.num_diverse)
    first = [pool.ids[own].index(selected)] if selected in pool.ids[own] else []
    if labelled is not None or swayed is not None:
        merit = (accuracies - swayed if labelled is None else labelled + _TIE * accuracies)[own]
        first = list(dict.fromkeys([*first, *np.argsort(-merit, kind="stable")[:_BEST].tolist()]))
    heads = [
        HeadAttention(
            pool.ids[1 + head],
            [picture_uri(_with_heat(image, one[head])) for image, one in zip(images, weights, strict=False)],
            [
                _marked(preprocessor.processor, examples.inputs[index], one[head])
                for index, one in zip(shown * is_text, weights, strict=False)
            ],
            [classes[answer] for answer in answers[1 + head, shown]],
            float(accuracies[1 + head]),
            float(np.mean(predicted[1 + head] == predicted[0])),
            None if labelled is None else float(labelled[1 + head]),
            None if swayed is None else float(swayed[1 + head]),
        )
        for head in _most_different(np.hstack(weights), predicted[own], accuracies[own] - 1 / len(classes), first)
    ]
    heads.sort(key=lambda one: (one.head != selected, -(one.labelled_accuracy or 0), (one.swayed or 0) - one.accuracy))
    return Attention(heads, list(map(picture_uri, images)), pool.num_diverse, words)


def _of_different_classes(answers: np.ndarray, count: int, first: list[int]) -> list[int]:
    order = np.array([*first, *range(len(answers))])
    firsts = order[np.sort(np.unique(answers[order], return_index=True)[1])].tolist()
    return list(dict.fromkeys([*firsts, *range(len(answers))]))[:count]


@torch.no_grad()
def _answers(model: Any, preprocessor: Preprocessor, texts: Sequence[Row]) -> np.ndarray:
    """Return every head's class for each row, (heads, rows)."""
    batches = (preprocessor([dict(zip(preprocessor.columns, row, strict=True))]) for row in texts)
    outputs = (model.eval()(**{name: value.to(model.device) for name, value in one.items()}) for one in batches)
    return torch.cat([output.head_logits.argmax(2) for output in outputs]).T.cpu().numpy()


@torch.no_grad()
def _attention(model: Any, inputs: dict[str, Tensor]) -> np.ndarray:
    """Return each head's attention on one row, (heads, tokens)."""
    inputs, heads = {name: value.to(model.device) for name, value in inputs.items()}, model.token_heads
    return heads(*model.eval()._with_tokens(inputs, heads.layer)[1:])[1][0].cpu().numpy()


def _most_different(weights: np.ndarray, answers: np.ndarray, skills: np.ndarray, first: list[int]) -> list[int]:
    """Take in turn the head that lies furthest from all taken so far.

    Args:
        weights: The attention on the examples, (heads, tokens).
        answers: On many rows, (heads, rows). Many heads read one cue at different places, so these count for more.
        skills: By how much each head beats guessing on the training rows. One that avoids a shortcut does so by less.
    """
    taken, shares = first or [int(skills.argmax())], weights / weights.sum(1, keepdims=True)
    distances = np.abs(shares[:, None] - shares).sum(-1) / 2 + _ANSWERS_WEIGHT * disagreements(answers)
    left = [head for head in np.flatnonzero(skills >= _LEAST_SKILL * skills.max()).tolist() if head not in taken]
    while left and len(taken) < _HEADS:
        taken.append(left.pop(distances[np.ix_(left, taken)].min(1).argmax()))
    return taken


def _as_seen(pixels: Tensor) -> np.ndarray:
    """Turn the model's input, (channels, height, width), back into a small picture. It has the processor's crop."""
    low, high = pixels.min(), pixels.max()
    levels = (255 * (pixels - low) / (high - low).clamp_min(1e-6)).expand(3, -1, -1)
    return np.array(Image.fromarray(levels.permute(1, 2, 0).byte().numpy()).resize((_SIDE, _SIDE)))


def _with_heat(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Class and register tokens come first, and have no place. The patches are dim if the head looks at those."""
    side = isqrt(len(weights))
    grid = np.sqrt(weights[-(side**2) :] / weights.max()).reshape(side, side)
    levels = np.array(Image.fromarray(grid).resize(image.shape[1::-1], Image.Resampling.BILINEAR))
    opacity = 0.3 + 0.5 * levels[..., None]
    return (1 - opacity) * image.mean(-1, keepdims=True) + opacity * heat_colours(levels)


def _marked(tokenizer: Any, texts: Sequence[str], weights: np.ndarray) -> list[Marked]:
    """Return, of each text, the part around its most attended word."""
    encoded, found = tokenizer(*texts, truncation=True, return_offsets_mapping=True), []
    places = list(zip(encoded.sequence_ids(), encoded["offset_mapping"], weights / weights.max(), strict=True))
    for number, text in enumerate(texts):
        levels = np.zeros(len(text) + 1)
        for owner, (start, end), level in places:
            if owner == number and level >= _FAINTEST:
                levels[start:end] = round(float(level), 2)
        start = int(np.clip(levels.argmax() - _CHARACTERS // 2, 0, max(0, len(text) - _CHARACTERS)))
        end = min(len(text), start + _CHARACTERS)
        edges = [start, *(start + 1 + np.flatnonzero(np.diff(levels[start:end]))).tolist(), end]
        pieces = [(text[left:right], float(levels[left])) for left, right in pairwise(edges)]
        found.append([("…", 0.0)] * (start > 0) + pieces + [("…", 0.0)] * (end < len(text)))
    return found
