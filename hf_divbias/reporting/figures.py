"""Pictures of all the trained heads: their accuracy during training, and the pixels that they look at."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hf_divbias.disk import staged
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.reporting.explain import pixel_map

CURVES, MAPS = "head_curves.png", "gradient_maps.png"


@contextmanager
def panels(path: Path, count: int, columns: int, size: tuple[float, float]) -> Iterator[list[Axes]]:
    """Yield `count` panels of `size` inches, and then save them as one PNG. Text is never read as a formula."""
    columns = min(count, columns)
    lines = math.ceil(count / columns)
    with rc_context({"text.parse_math": False}):
        canvas = Figure(figsize=(max(5, size[0] * columns), size[1] * lines + 0.5), layout="constrained")
        yield [canvas.add_subplot(lines, columns, number + 1) for number in range(count)]
        with staged(path) as draft:
            canvas.savefig(draft, format="png", dpi=150, bbox_inches="tight")


def write_curves(history: Sequence[Mapping], folder: Path) -> None:
    """Draw a panel for each tracked split, with a line for each head."""
    points = [entry for entry in history if "head_accuracy" in entry]
    steps, splits = [entry["step"] for entry in points], list(points[0]["head_accuracy"])
    with panels(folder / CURVES, len(splits), 4, (3.4, 3)) as every:
        for axes, split in zip(every, splits, strict=True):
            accuracies = np.array([entry["head_accuracy"][split] for entry in points])
            diverse, *_ = axes.plot(steps, accuracies[:, 1:], color="tab:blue", alpha=0.5, linewidth=0.8)
            (control,) = axes.plot(steps, accuracies[:, 0], color="black", linestyle="--")
            axes.set(title=split, xlabel="step", ylabel="accuracy")
            axes.grid(alpha=0.3)
        every[0].figure.legend([diverse, control], ["diverse heads", "control"], loc="outside lower center", ncols=2)


def write_maps(model: MultiHeadModel, features: np.ndarray, folder: Path) -> None:
    """Draw each trained head's input gradient on raw pixels, averaged over these rows."""
    heads = model.head_ids[: 1 + model.config.num_heads]
    with panels(folder / MAPS, len(heads), 11, (1, 1.1)) as every:
        for axes, head in zip(every, heads, strict=True):
            axes.imshow(pixel_map(model, head, features), cmap="inferno", vmin=0)
            axes.set_title(head, size=8)
            axes.set_axis_off()
