"""A control head and many diverse heads on one encoder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_divbias.errors import UserError
from hf_divbias.models.backbones import load_backbone
from hf_divbias.models.bank import Head, HeadBank
from hf_divbias.models.encoder import EncoderConfig, EncoderModel, TokenHeads
from hf_divbias.models.labels import label_settings, name_classes
from hf_divbias.models.no_bias import without_bias
from hf_divbias.models.one_head import OneHeadModel
from hf_divbias.models.single_head import classifier_of, one_head_config
from hf_divbias.processes import pooled

CONTROL = "control"
NUM_HEADS = 64
MOST_HEAD_WEIGHTS = 500_000_000


class MultiHeadConfig(EncoderConfig):
    """The configuration of a `MultiHeadModel`.

    Attributes:
        num_heads: The number of diverse heads. The control comes on top, in first place.
        added_heads: Heads that were fitted after training: for each shape, their `hidden_sizes`, and in
            order their `ids` and `origins`.
        selected_head: The id of the head that gives `logits`.
        classifier_bias: Under `classifier` pooling, whether the stock class's last layer has a bias.
        constant_direction: If it has none, the vector by which the biases of added heads go into their weights.
    """

    model_type = "hf_divbias_multi_head"
    keys_to_ignore_at_inference = ["head_logits", "layer_outputs", "features", "attention", "tokens", "token_mask"]

    num_heads: int = NUM_HEADS
    added_heads: list[dict] | None = None
    selected_head: str = CONTROL
    classifier_bias: bool = True
    constant_direction: list[float] | None = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Refuse another model's configuration, from which transformers would build random heads."""
        if (kind := config_dict.get("model_type", cls.model_type)) != cls.model_type:
            raise UserError(
                f"This checkpoint holds a model of the type {kind!r}, and no MultiHeadModel. Load an exported "
                "classifier with transformers.pipeline. For all heads of a run, load its folder heads/. To put new "
                "heads on a model, use MultiHeadModel.from_backbone."
            )
        return super().from_dict(config_dict, **kwargs)


@dataclass
class MultiHeadOutput(ModelOutput):
    """What a `MultiHeadModel` returns.

    Attributes:
        loss: The cross-entropy of `logits`, if labels were given.
        logits: The selected head's, which is the control until another is selected, (rows, classes).
        head_logits: Every head's, in the order of `head_ids`, (rows, heads, classes).
        layer_outputs: For each layer of the trained heads, its output before the activation, (heads, rows, outputs).
        features: What the heads read, (rows, features). Given in training only.
        attention: Given `tokens`, that of each token head, (rows, heads, tokens). `head_logits` then holds those heads
            alone, `logits` is their mean, and `tokens` (in float32) and `token_mask` are passed on.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    head_logits: Tensor | None = None
    layer_outputs: tuple[Tensor, ...] | None = None
    features: Tensor | None = None
    attention: Tensor | None = None
    tokens: Tensor | None = None
    token_mask: Tensor | None = None


class MultiHeadModel(EncoderModel):
    """Several classification heads on one text or image backbone, or on raw pixels.

    Make one with `from_backbone`, or load a run's with `MultiHeadModel.from_pretrained("RUN/heads")`.

    Args:
        config: The backbone, its pooling and the shape of the heads.
        backbone: A loaded backbone. By default one with random weights is built from `config`.

    Example:
        >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=3, pixel_shape=(3, 8, 8))
        >>> model(pixel_values=torch.rand(5, 3, 8, 8)).head_logits.shape
        torch.Size([5, 4, 2])
    """

    config_class = MultiHeadConfig
    own_head: Head | None = None  # The last layer that the backbone came with, if it was trained for these classes.
    _resting = False

    def __init__(self, config: MultiHeadConfig, backbone: nn.Module | None = None) -> None:
        super().__init__(config, backbone)
        self.bank = HeadBank(1 + config.num_heads, config.layer_sizes, config.negative_slope)
        self.added = nn.ModuleList(
            HeadBank(
                len(part["ids"]), [config.num_features, *part["hidden_sizes"], config.num_labels], config.negative_slope
            )
            for part in config.added_heads or ()
        )
        self.post_init()

    @classmethod
    def from_backbone(
        cls,
        model_name_or_path: str | None,
        *,
        labels: Sequence[str],
        num_heads: int = NUM_HEADS,
        head_hidden_sizes: Sequence[int] = (),
        pooling: str = "auto",
        pixel_shape: Sequence[int] | None = None,
    ) -> "MultiHeadModel":
        """Put fresh heads on a pretrained model.

        Args:
            model_name_or_path: A transformers or timm model; None or `"none"` for raw pixels.
            labels: The names of the classes, in the order of their ids.
            num_heads: The number of diverse heads, beside the control.
            head_hidden_sizes: The widths of a head's hidden layers; none for linear heads.
            pooling: `auto`, `classifier`, `mean` or `cls`.
            pixel_shape: For raw pixels, the channels (1 or 3), height and width.

        Example:
            >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=2, pixel_shape=(3, 8, 8))
            >>> model.head_ids
            ['control', 'diverse-1', 'diverse-2']
        """
        if num_heads < 0 or any(size < 1 for size in head_hidden_sizes):
            raise UserError("num_heads cannot be negative, and head_hidden_sizes must all be positive.")
        settings: dict[str, Any]
        if model_name_or_path not in (None, "none"):
            backbone, settings, own_head = load_backbone(str(model_name_or_path), labels, pooling)
        elif pixel_shape is not None and len(pixel_shape) == 3 and pixel_shape[0] in (1, 3):
            backbone, settings, own_head = None, {"pixel_shape": list(pixel_shape)}, None
            settings["num_features"] = torch.Size(pixel_shape).numel()
        else:
            raise UserError("Heads on raw pixels need pixel_shape=(channels, height, width), with 1 or 3 channels.")
        settings["image_reading"] = "pipeline"
        config = MultiHeadConfig(
            num_heads=num_heads, head_hidden_sizes=list(head_hidden_sizes), **settings, **label_settings(labels)
        )
        _refuse_oversize(config)
        model = cls(config, backbone).eval()
        model.own_head = own_head
        return model

    @property
    def head_ids(self) -> list[str]:
        """The heads' stable names: `control`, `diverse-1`, `diverse-2` and so on, and then those of added heads."""
        trained = [CONTROL, *(f"diverse-{number}" for number in range(1, self.config.num_heads + 1))]
        return trained + [name for part in self.config.added_heads or () for name in part["ids"]]

    @property
    def added_origins(self) -> dict[str, dict[str, Any]]:
        """How each added head was made, by its id."""
        parts = self.config.added_heads or ()
        return {
            name: provenance for part in parts for name, provenance in zip(part["ids"], part["origins"], strict=True)
        }

    def head_index(self, head: str) -> int:
        """Return the position of a head in `head_ids` and in `head_logits`.

        Args:
            head: The head's id.

        Example:
            >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=2, pixel_shape=(3, 8, 8))
            >>> model.head_index("diverse-2")
            2
        """
        if head not in self.head_ids:
            raise UserError(f"There is no head {head!r}. The ids are: {', '.join(self.head_ids)}.")
        return self.head_ids.index(head)

    def head(self, head: str) -> Head:
        """Return a copy of one head: for each layer its weight, (outputs, inputs), and its bias, (outputs,).

        Args:
            head: The head's id.

        Example:
            >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=2, pixel_shape=(3, 8, 8))
            >>> [(weight, bias)] = model.head("control")
            >>> weight.shape
            torch.Size([2, 192])
        """
        indices = [(bank, index) for bank in (self.bank, *self.added) for index in range(len(bank.weights[0]))]
        bank, index = indices[self.head_index(head)]
        return bank.head(index)

    def set_added_heads(self, heads: Mapping[str, Head], origins: Mapping[str, dict[str, Any]]) -> None:
        """Store heads beside the trained ones, in place of any that were added before.

        Args:
            heads: The new heads by their ids, each in the form that `head` returns.
            origins: For each id, JSON values that say how the head was made.

        Example:
            >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=2, pixel_shape=(3, 8, 8))
            >>> model.set_added_heads({"copy": model.head("control")}, {"copy": {}})
            >>> model.head_ids[-1]
            'copy'
        """
        heads = {name: without_bias(layers, self.config.constant_direction) for name, layers in heads.items()}
        shapes: dict[tuple[int, ...], list[str]] = {}
        for name, layers in heads.items():
            shapes.setdefault(tuple(len(bias) for _, bias in layers[:-1]), []).append(name)
        slope, device = self.config.negative_slope, self.bank.centre.device
        self.added = nn.ModuleList(HeadBank.of([heads[name] for name in ids], slope, device) for ids in shapes.values())
        self.config.added_heads = [
            {"hidden_sizes": list(sizes), "ids": ids, "origins": [origins[name] for name in ids]}
            for sizes, ids in shapes.items()
        ] or None
        if self.config.selected_head not in self.head_ids:
            self.config.selected_head = CONTROL

    def _add_token_heads(self, width: int, layer: int) -> None:
        """Start anew, with a token head for each diverse head. Their logits join the features."""
        config, device, pooled = self.config, self.bank.centre.device, self.config.pooled_features
        config.token_heads = {"heads": config.num_heads, "classes": config.num_labels, "width": width, "layer": layer}
        config.num_features = pooled + config.num_heads * config.num_labels
        self.token_heads = TokenHeads(**config.token_heads).to(device)
        self.bank = HeadBank(1 + config.num_heads, config.layer_sizes, config.negative_slope)
        self.bank.reset_parameters()
        self.bank.to(device)
        if self.own_head:
            [(weight, bias)] = self.own_head
            self.own_head = [(nn.functional.pad(weight[:, :pooled], (0, config.num_features - pooled)), bias)]

    def _set_classes(self, labels: Sequence[str], kept: int) -> None:
        """Name the classes anew. Each head keeps its first `kept` outputs, and never answers any later class."""
        for bank in (self.bank, *self.added):
            bank.resize(kept, len(labels))
        if self.config.constant_direction:
            self.bank.set_head(0, without_bias(self.bank.head(0), self.config.constant_direction))
        own = [self.config]
        if self.backbone is not None and self.config.classifier_path:
            own += [self.config.backbone_config, self.backbone.config]
            vars(self.backbone)["num_labels"] = len(labels)
        for config in own:
            name_classes(config, labels)

    @contextmanager
    def resting_backbone(self) -> Iterator[None]:
        """Make `train` and `zero_grad` skip a frozen backbone, whose layers take longer to visit than a step takes."""
        self.eval()._resting = True
        try:
            yield
        finally:
            self._resting = False

    def train(self, mode: bool = True) -> "MultiHeadModel":
        if not self._resting:
            return super().train(mode)
        self.training = mode
        self.bank.train(mode)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in (self.bank, self.token_heads or self.bank) if self._resting else (self,):
            nn.Module.zero_grad(part, set_to_none)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        features: Tensor | None = None,
        labels: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        **others: Any,
    ) -> MultiHeadOutput:
        """Classify tokens, pixels or features with every head.

        Args:
            input_ids: From the tokenizer, like `attention_mask` and `token_type_ids`, (rows, tokens).
            pixel_values: From the image processor, like SigLIP2's `pixel_attention_mask` and `spatial_shapes`.
            features: What `encode` returned, (rows, features). The backbone is then skipped.
            labels: The class ids, (rows,), for the selected head's loss.

        Example:
            >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=2, pixel_shape=(3, 8, 8))
            >>> model(pixel_values=torch.rand(5, 3, 8, 8)).logits.shape
            torch.Size([5, 2])
        """
        if self.token_heads is not None and "token_mask" in others:  # Cached tokens, from `DiversityTrainer`.
            tokens, mask = others["tokens"].float(), others["token_mask"]
            every, attention = self.token_heads(tokens, mask)
            return MultiHeadOutput(None, every.mean(1), every, attention=attention, tokens=tokens, token_mask=mask)
        if features is None:
            features = self.encode(
                input_ids=input_ids,
                attention_mask=attention_mask,
                token_type_ids=token_type_ids,
                pixel_values=pixel_values,
                pixel_attention_mask=pixel_attention_mask,
                spatial_shapes=spatial_shapes,
            )
            if self.training and features.requires_grad:
                self.bank.track_statistics(pooled(features.detach()))
        outputs = self.bank(features)
        every = torch.cat([outputs[-1], *(bank(features)[-1] for bank in self.added)]) if self.added else outputs[-1]
        logits = every[self.head_index(self.config.selected_head)]
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return MultiHeadOutput(loss, logits, every.transpose(0, 1), tuple(outputs), features if self.training else None)

    def single_head(self, head: str | None = None) -> PreTrainedModel:
        """Return one head as a classifier with its own copy of the backbone.

        A linear head comes back in the stock class if it reads what that class does, or the mean or first token of a
        BERT-like encoder. So does a token head on such an encoder or a ViT. Any other comes back as a `OneHeadModel`.

        Args:
            head: The head's id. By default, the selected head.

        Example:
            >>> model = MultiHeadModel.from_backbone(None, labels=["cat", "dog"], num_heads=2, pixel_shape=(3, 8, 8))
            >>> model.single_head("diverse-1")(pixel_values=torch.rand(5, 3, 8, 8)).logits.shape
            torch.Size([5, 2])
        """
        return classifier_of(self, self.head(head or self.config.selected_head))

    def with_plain_head(self) -> OneHeadModel:
        """Return a classifier with a fresh linear head that shares this model's backbone."""
        return OneHeadModel(one_head_config(self.config, head_hidden_sizes=[]), self.backbone)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, HeadBank):
            module.reset_parameters()


def _refuse_oversize(config: MultiHeadConfig) -> None:
    sizes = config.layer_sizes
    count = (1 + config.num_heads) * sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    if count > MOST_HEAD_WEIGHTS:
        raise UserError(
            f"{config.num_heads} heads of the shape {sizes} have {count:,} weights, and the limit is "
            f"{MOST_HEAD_WEIGHTS:,}. Use fewer or narrower heads, or a backbone with fewer features."
        )
