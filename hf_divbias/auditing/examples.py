"""Rows in a form that can be shown."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from PIL import Image

from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.records import Example
from hf_divbias.auditing.sample import Row, Sample
from hf_divbias.data.images import encoded

_SIDE, _EXCERPT, _LEAD = 128, 200, 70


@dataclass(frozen=True)
class Examples:
    """Makes examples of one split's rows."""

    split: str
    sample: Sample
    classes: Sequence[str]

    def of(self, index: int, cue: Cue | None = None, changed: Row | None = None, around: int | None = None) -> Example:
        """Return a row, or a changed copy of it, with the cue marked. Long texts are cut at the cue, or `around`."""
        sample, row = self.sample, changed or self.sample.row(index)
        label = None if sample.labels is None or changed else self.classes[sample.labels[index]]
        position = int(index if sample.indices is None else sample.indices[index])
        if isinstance(row[0], Image.Image):
            picture = cue.highlight(row[0]) if cue and not changed else row[0]
            return Example(split=self.split, row=position, label=label, picture=_data_uri(picture))
        texts = [
            _excerpt(text, cue.spans(text), around) if cue and cue.column == column else _excerpt(text, [], None)
            for column, text in enumerate(map(str, row))
        ]
        return Example(split=self.split, row=position, label=label, texts=texts)

    def several(self, indices: Sequence[int], cue: Cue | None = None) -> list[Example]:
        """Return the first few of these rows: as many as fill a line with pictures, or three texts."""
        return [self.of(index, cue) for index in indices[: 6 if self.sample.form == "image" else 3]]


def _data_uri(image: Image.Image) -> str:
    small = image.copy()
    small.thumbnail((_SIDE, _SIDE))
    return f"data:image/jpeg;base64,{base64.b64encode(encoded(small, 'JPEG')).decode()}"


def _excerpt(text: str, spans: list[tuple[int, int]], around: int | None) -> list[str]:
    centre = spans[0][0] if spans else around or 0
    start = max(0, centre - _LEAD) if len(text) > _EXCERPT else 0
    start = start and (text.find(" ", start, centre) + 1 or start)
    end = start + _EXCERPT
    space = text.rfind(" ", end - _LEAD, end) if end < len(text) else -1
    end = max(space if space > 0 else end, spans[0][1] if spans else 0)
    cuts = [start]
    for first, last in spans:
        if cuts[-1] <= first and last <= end:
            cuts += [first, last]
    pieces = [text[first:last] for first, last in pairwise([*cuts, end])]
    pieces[0] = "… " * (start > 0) + pieces[0]
    pieces[-1] += " …" * (end < len(text))
    return pieces
