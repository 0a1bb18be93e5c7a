"""Inputs in, one feature vector for each row out.

Exported models carry a copy of this file and of one_head.py, so neither imports anything else of the package.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)

STOCK_CLASSES = {"text": AutoModelForSequenceClassification, "image": AutoModelForImageClassification}
ENCODERS_ALONE = ("t5", "mt5", "umt5")  # `AutoModel` would add a decoder, which needs inputs of its own.
ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
LARGEST_GRID = 16  # The side of a feature map. A larger one is averaged down to it.
_FILTERS, _PRIME = 256, 2**31 - 1


class EncoderConfig(PreTrainedConfig):
    """Where the features come from, and the shape of a head on them.

    Attributes:
        backbone_config: None for raw pixels.
        modality: `text` or `image`.
        pooling: `classifier` (what the backbone's own classifier reads), `pooler` (its own pooled output), `pixels`, or
            a reduction of the tokens: `mean`, `cls`, `last`, `max`, `sqrt_mean`, `weighted_mean`, or several of those
            joined by `+`.
        unpooled_tokens: How many leading tokens, those of a prompt, the reduction leaves out.
        dense_layers: Those after the pooling, each with `in_features`, `out_features`, `bias` and `activation`.
        normalisation: `l2` gives the features unit length. `centred` takes off their mean first, as a layer norm does.
        classifier_path: Under `classifier` pooling, the name of the layer that was taken out.
        pixel_shape: Under `pixels`, the channels, height and width.
        image_reading: `pipeline` if images were read as that reads them. `on_white` if transparent ones were laid on
            white, and deep ones scaled down.
        token_heads: The `heads`, `classes`, `width` and `layer` of `TokenHeads`, whose logits end the features.
    """

    sub_configs = {"backbone_config": AutoConfig}

    backbone_config: dict | PreTrainedConfig | None = None
    base_model: str | None = None
    modality: str = "image"
    pooling: str = "pixels"
    unpooled_tokens: int = 0
    dense_layers: list[dict] | None = None
    normalisation: str | None = None
    classifier_path: str | None = None
    pixel_shape: list[int] | None = None
    image_reading: str = "on_white"
    token_heads: dict | None = None
    num_features: int = 1
    head_hidden_sizes: list[int] | None = None
    negative_slope: float = 0.01

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.backbone_config, dict):
            kind = type(AutoConfig.for_model(self.backbone_config["model_type"]))
            self.backbone_config = kind.from_dict(dict(self.backbone_config))
        if self.backbone_config is not None:
            # Or they would be unset in a backbone that shares this config, and it would then attend to padding.
            for name in ("attn_implementation", "experts_implementation"):
                kwargs.setdefault(name, {"backbone_config": getattr(self.backbone_config, f"_{name}")})
        super().__post_init__(**kwargs)

    @property
    def pooled_features(self) -> int:
        """How many of the features are the backbone's own."""
        return self.num_features - (self.token_heads["heads"] * self.token_heads["classes"] if self.token_heads else 0)

    @property
    def layer_sizes(self) -> list[int]:
        """The widths of a head, from its features to its logits."""
        return [self.num_features, *(self.head_hidden_sizes or []), self.num_labels]


class TokenHeads(nn.Module):
    """Linear heads that each pool the tokens with an attention of their own, after those are centred and scaled.

    Attributes:
        query: (heads, width).
        weight: (heads, classes, width).
        gain: The factor with which the logits join the pooled features.
    """

    centre: Tensor
    scale: Tensor
    gain: Tensor

    def __init__(self, heads: int, classes: int, width: int, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.query = nn.Parameter(0.02 * torch.randn(heads, width))
        self.weight = nn.Parameter(torch.zeros(heads, classes, width))
        self.bias = nn.Parameter(torch.zeros(heads, classes))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("gain", torch.zeros(()))

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, (rows, heads, classes), and the attention, (rows, heads, tokens).

        `tokens` is (rows, tokens, width), and `mask`, (rows, tokens), is false at padding.
        """
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.to(self.query.dtype)
            scores = (tokens @ (self.query / self.scale).T).mT  # The softmax is the same with and without centring.
            attention = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(-1)
            pooled = (attention @ tokens - self.centre) / self.scale
            return torch.einsum("rhw,hcw->rhc", pooled, self.weight) + self.bias, attention

    def joined(self, features: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the pooled features, followed by every head's logits."""
        return torch.cat([features.float(), self.gain * self(tokens, mask)[0].flatten(1).float()], dim=1)


class EncoderModel(PreTrainedModel):
    """The base of models that put heads on an encoder."""

    base_model_prefix = "hf_divbias"  # No such part exists, so checkpoints' keys are taken as they are.
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: EncoderConfig, backbone: nn.Module | None = None) -> None:
        super().__init__(config)
        self.main_input_name = "input_ids" if config.modality == "text" else "pixel_values"
        if backbone is None and config.backbone_config is not None:
            stock = config.pooling == "classifier"
            maker = STOCK_CLASSES[config.modality] if stock else bare_class(config.backbone_config)
            backbone = without_classifier(maker.from_config(config.backbone_config), config.classifier_path)
            if config.dense_layers:
                add_dense_layers(backbone, config.dense_layers)
        elif backbone is not None:
            for module in backbone.modules():  # Or post_init would draw a given backbone's weights anew.
                module._is_hf_initialized = True  # type: ignore[assignment]
        self.backbone = backbone
        self.token_heads = TokenHeads(**config.token_heads) if config.token_heads else None

    def encode(self, **inputs: Tensor | None) -> Tensor:
        """Return the features, (rows, features)."""
        given = {name: value for name, value in inputs.items() if value is not None}
        if self.token_heads is not None:
            return self.token_heads.joined(*self._with_tokens(given, self.token_heads.layer))
        if self.backbone is not None:
            return features_of(self.backbone, self.config, given)
        return self._pixels(given).flatten(1)

    def _pixels(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["pixel_values"].mean(1, True) if self.config.pixel_shape[0] == 1 else inputs["pixel_values"]

    def _with_tokens(self, inputs: dict[str, Any], layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pooled features, one layer's tokens, (rows, tokens, width), and their mask, from one pass.

        A feature map gives a square grid of tokens, row by row. A transformer's tokens are normalised. Raw pixels have
        the layers of a pyramid, whose last is a grid of 2 × 2.
        """
        if self.backbone is None:
            pixels = self._pixels(inputs)
            features, tokens = pixels.flatten(1), patch_tokens(pixels, (LARGEST_GRID, 8, 4, 2)[layer])
        else:
            outputs: list[Any] = []
            with self.backbone.register_forward_hook(lambda _, given, output: outputs.append(output)):
                features = features_of(self.backbone, self.config, inputs | {"output_hidden_states": True})
            tokens = outputs[-1].hidden_states[layer].float()
            if tokens.ndim == 4:
                tokens = nn.functional.adaptive_avg_pool2d(tokens, min(*tokens.shape[2:], LARGEST_GRID)).flatten(2).mT
            else:
                tokens = nn.functional.layer_norm(tokens, tokens.shape[2:])
        mask = inputs.get("attention_mask", inputs.get("pixel_attention_mask"))
        return features, tokens, torch.ones_like(tokens[..., 0], dtype=torch.bool) if mask is None else mask.bool()

    def activation_checkpointing_enable(self, *args: object, **kwargs: object) -> None:
        """Leave it to the backbone, since timm's have their own way. Heads have too few activations to gain."""
        if self.backbone is not None:
            self.backbone.activation_checkpointing_enable(*args, **kwargs)  # type: ignore[operator]


def bare_class(config: PreTrainedConfig) -> type[AutoModel]:
    """Return the loader of a backbone that gives a state for each token."""
    return AutoModelForTextEncoding if config.model_type in ENCODERS_ALONE else AutoModel


def without_classifier(backbone: nn.Module, classifier_path: str | None) -> nn.Module:
    """Take out the layers that come after the features."""
    if classifier_path is not None:
        backbone.set_submodule(classifier_path, nn.Identity())
    elif getattr(backbone, "pooler", None) is not None and backbone.main_input_name == "input_ids":
        backbone.pooler = None  # type: ignore[assignment]
    return backbone


def add_dense_layers(backbone: nn.Module, layers: list[dict]) -> nn.Module:
    """Give the backbone the layers that follow its pooling, and return them. They are frozen and saved with it."""
    backbone.after_pooling = nn.Sequential()
    for layer in layers:
        linear = nn.Linear(layer["in_features"], layer["out_features"], layer["bias"])
        backbone.after_pooling.append(nn.Sequential(linear, ACTIVATIONS[layer["activation"]]()))
    return backbone.after_pooling


def features_of(backbone: nn.Module, config: EncoderConfig, inputs: dict[str, Any]) -> Tensor:
    """Run the backbone and all that follows it, and return (rows, features)."""
    features = pool(backbone, config.pooling, inputs, config.unpooled_tokens)
    if config.dense_layers:
        layers = backbone.get_submodule("after_pooling")
        features = layers(features.to(next(layers.parameters()).dtype))
    if config.normalisation == "centred":
        features = features.float() - features.float().mean(1, keepdim=True)
    return nn.functional.normalize(features.float()) if config.normalisation else features


def patch_tokens(pixels: Tensor, side: int) -> Tensor:
    """Cut (rows, channels, height, width) into a grid of `side` × `side` patches, and return (rows, tokens, width).

    A token is a patch's pixels, and the rectified responses of fixed pseudo-random filters to its contrast.
    """
    height, width = (-(-size // side) for size in pixels.shape[2:])
    pixels = nn.functional.pad(pixels, (0, side * width - pixels.shape[3], 0, side * height - pixels.shape[2]))
    patches = nn.functional.unfold(pixels.float(), (height, width), stride=(height, width)).mT
    size = patches.shape[2]
    numbers = torch.arange(size * _FILTERS)
    uniform = (numbers**2 % _PRIME * (numbers + _PRIME // 3) % _PRIME) / _PRIME  # The same in every release of torch.
    filters = (uniform.view(size, _FILTERS).to(patches) - 0.5) * (12 / size) ** 0.5
    responses = nn.functional.layer_norm(patches, (size,), eps=1e-3) @ filters
    return torch.cat([patches * (_FILTERS / size) ** 0.5, responses.relu()], dim=2)


def pool(backbone: nn.Module, pooling: str, inputs: dict[str, Tensor], unpooled_tokens: int = 0) -> Tensor:
    """Run the backbone, and reduce its output to (rows, features)."""
    output = backbone(**inputs)
    if pooling == "classifier":
        return output.logits
    if pooling == "pooler":
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    if states.ndim != 3:  # A map, whose channels timm may put first or last.
        own = getattr(output, "pooler_output", None)
        return (states.mean((2, 3)) if own is None else own).flatten(1)
    mask = inputs.get("attention_mask", inputs.get("pixel_attention_mask"))
    mask = torch.ones_like(states[..., 0], dtype=torch.long) if mask is None else mask.long()
    pooled = mask * (mask.cumsum(1) > unpooled_tokens)
    return torch.cat([_reduce(states, mask if one == "cls" else pooled, one) for one in pooling.split("+")], dim=1)


def _reduce(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Reduce (rows, tokens, features) over the tokens at which `mask`, (rows, tokens), is 1."""
    if pooling in ("cls", "last"):
        return states[torch.arange(len(states)), (mask if pooling == "cls" else mask.cumsum(1)).argmax(1)]
    if pooling == "max":
        return states.masked_fill(mask[..., None] == 0, torch.finfo(states.dtype).min).amax(1)
    weights = mask * mask.cumsum(1) if pooling == "weighted_mean" else mask
    total = weights.sum(1, keepdim=True).clamp_min(1)
    return (states.float() * weights[..., None]).sum(1) / (total.sqrt() if pooling == "sqrt_mean" else total)
