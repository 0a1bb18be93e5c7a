"""Pictures of all the trained heads: their accuracy during training, and the pixels that they look at."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_divbias.evaluation.explain import pixel_map
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.reporting.plots import panels

CURVES, MAPS = "head_curves.png", "gradient_maps.png"


def write_curves(history: Sequence[Mapping[str, Any]], folder: Path) -> None:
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
