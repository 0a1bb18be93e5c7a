"""Name a classifier's classes, and reorder or reset its last layer to match them."""

import copy
from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_divbias.errors import UserError

_FRESH_DEVIATION = 0.02


def label_settings(labels: Sequence[str]) -> dict[str, object]:
    """Return the configuration entries that name the classes."""
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise UserError(f"A classifier needs two or more classes with different names, but got {list(labels)}.")
    names = dict(enumerate(map(str, labels)))
    return {"num_labels": len(names), "id2label": names, "label2id": {name: i for i, name in names.items()}}


def name_classes(config: PreTrainedConfig, labels: Sequence[str]) -> None:
    """Give a configuration other classes."""
    names = label_settings(labels)
    config.id2label, config.label2id = names["id2label"], names["label2id"]
    vars(config).pop("label_names", None)  # A timm model would save these in place of `id2label`.


def labels_of(config: PreTrainedConfig) -> list[str]:
    """Return a classifier's class names, by id. A single logit stands for two classes, and favours the second."""
    names = [str(config.id2label[index]) for index in sorted(config.id2label)]
    return ["LABEL_0", "LABEL_1"] if len(names) == 1 else names


@torch.no_grad()
def copy_single_logit(model: PreTrainedModel, single: PreTrainedModel) -> None:
    """Give a model of two classes the logits (0, z), where z is that of `single`. Their softmax is the sigmoid of z."""
    for name in class_weights(model):
        model.get_parameter(name).zero_()[1] = single.get_parameter(name)[0]


@torch.no_grad()
def align_head(model: PreTrainedModel, trained: Sequence[str], missing: set[str]) -> set[str]:
    """Give each class the outputs that were trained for its name, or else draw the whole last layer anew.

    Args:
        model: As loaded, with the new class names over the old outputs.
        trained: The class names of the checkpoint's last layer, or none if that layer is of no use.
        missing: The weights that the checkpoint lacked.

    Returns:
        The names of the weights that were drawn anew.
    """
    names = labels_of(model.config)
    if list(trained) == names:
        return set()
    order, loaded = _indices_among(names, trained), class_weights(model) - missing
    for values in map(model.get_parameter, sorted(loaded)):
        if order is not None:
            values.copy_(values[order])
        elif values.ndim > 1:
            values.normal_(std=_FRESH_DEVIATION)
        else:
            values.zero_()
    return loaded if order is None else set()


def _indices_among(names: Sequence[str], trained: Sequence[str]) -> list[int] | None:
    """Return each name's index in `trained`, if those are the same names up to order and letter case."""
    for spell in (str, lambda name: str(name).strip().casefold()):
        indices = {spell(name): index for index, name in enumerate(trained)}
        if len(trained) == len(names) and sorted(indices) == sorted(map(spell, names)):
            return [indices[spell(name)] for name in names]
    return None


def class_weights(model: PreTrainedModel) -> set[str]:
    """Return the names of the weights that have a row for each class: those that grow with one more class."""
    config = copy.deepcopy(model.config)
    config.num_labels += 1
    with torch.device("meta"):
        shapes = {name: values.shape for name, values in type(model)(config).named_parameters()}
    return {name for name, values in model.named_parameters() if values.shape != shapes[name]}
