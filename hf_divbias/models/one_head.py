"""One head on an encoder: the exported form of heads that no stock class can hold."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from .encoder import EncoderConfig, EncoderModel


class OneHeadConfig(EncoderConfig):
    """The configuration of a `OneHeadModel`."""

    model_type = "hf_divbias_one_head"


class OneHeadModel(EncoderModel):
    """A text or image classifier: a linear or MLP head on a backbone's features or on raw pixels."""

    config_class = OneHeadConfig

    def __init__(self, config: OneHeadConfig, backbone: nn.Module | None = None) -> None:
        super().__init__(config, backbone)
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(config.layer_sizes))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        **unused: Any,
    ) -> SequenceClassifierOutput:
        """Return the logits, (rows, classes), and the cross-entropy if there are labels."""
        values = self.encode(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            pixel_values=pixel_values,
            pixel_attention_mask=pixel_attention_mask,
            spatial_shapes=spatial_shapes,
        )
        values = self.layers[0](values.to(self.dtype))
        for layer in self.layers[1:]:
            values = layer(nn.functional.leaky_relu(values, self.config.negative_slope))
        loss = None if labels is None else nn.functional.cross_entropy(values, labels)
        return SequenceClassifierOutput(loss=loss, logits=values)
