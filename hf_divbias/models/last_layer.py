"""Find the linear layer that gives a classifier's logits, and read the features that enter it."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

_TOLERANCE = 0.02  # Wide enough for a model that runs in half precision.


@torch.no_grad()
def find_last_layer(model: nn.Module, inputs: Mapping[str, Tensor]) -> str | None:
    """Return the name of the linear layer that gives the logits, or None if they do not come from one such layer.

    The model is tried on the batch `inputs`. The candidate is the last linear layer that it calls, and is accepted if
    applying it to `last_layer_input` gives the logits again.
    """
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    called: list[nn.Linear] = []
    with ExitStack() as undo:
        undo.callback(model.train, model.training)
        for layer in names:
            undo.enter_context(layer.register_forward_hook(lambda layer, *_: called.append(layer)))
        logits = model.eval()(**inputs)["logits"]
        if not called:
            return None
        last = called[-1]
        try:
            again = last(last_layer_input(model, names[last], **inputs).to(last.weight)).to(logits)
        except (RuntimeError, ValueError, IndexError):  # Later layers need the shape of this one's output.
            return None
    return names[last] if again.shape == logits.shape and again.allclose(logits, _TOLERANCE, _TOLERANCE) else None


def last_layer_input(model: nn.Module, name: str, /, **inputs: Tensor) -> Tensor:
    """Return the features that the layer `name` reads, (rows, features).

    The layer is bypassed rather than observed, because decoders apply it to every token and pick one afterwards.
    """
    with model.get_submodule(name).register_forward_hook(lambda _, given, output: given[0]):
        return model(**inputs)["logits"]
