"""Pick the few rows that a run keeps to show in its report."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from hf_divbias.data.images import Stored, encoded, thumbnail
from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.pool import Pool
from hf_divbias.storage.rows import Examples

_EXAMPLES, _PLAIN_EXAMPLES, _EXAMPLE_SIDE, _EXAMPLE_CHARACTERS = 100, 8, 256, 2000
_SEARCHED_ROWS = 4000


def pick_examples(
    pool: Pool, split: str, values: np.ndarray, inputs: Callable[[list[int]], Sequence[Sequence[str | Stored]]]
) -> Examples:
    """Take a few rows at random, and then in turn one on which each head differs from the control.

    `inputs` returns the texts or the image of the rows at some positions among `values`.
    """
    order = np.random.default_rng(0).permutation(sample_indices(len(values), _SEARCHED_ROWS))
    predicted = pool.predict(values[order]).heads
    disputed = zip_longest(*(order[head != predicted[0]][:_EXAMPLES].tolist() for head in predicted[::-1]))
    wanted = [*order[:_PLAIN_EXAMPLES].tolist(), *(index for turn in disputed for index in turn if index is not None)]
    indices = list(dict.fromkeys(wanted))[:_EXAMPLES]
    return Examples(split, indices, [[_small(value) for value in row] for row in inputs(indices)])


def _small(value: str | Stored) -> str | bytes:
    if isinstance(value, str):
        return value[:_EXAMPLE_CHARACTERS]
    image = thumbnail(value, _EXAMPLE_SIDE)
    return encoded(image, "JPEG" if max(image.size) > 64 else "PNG")
