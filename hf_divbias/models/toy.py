"""The small model of the toy experiment in Dranker, He and Belinkov (NeurIPS 2021), and its tokenizer."""

from collections.abc import Iterable
from typing import Any

import torch
from tokenizers import Tokenizer, models, processors
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast, initialization
from transformers.modeling_outputs import SequenceClassifierOutput

PADDING = "[PAD]"


class ToyConfig(PreTrainedConfig):
    """The configuration of a `ToyModel`."""

    model_type = "hf_divbias_toy"

    vocab_size: int = 5
    hidden_size: int = 10
    pad_token_id: int = 0


class ToyModel(PreTrainedModel):
    """Sums each text's character embeddings, joins the two sums, and classifies them with one hidden layer.

    The first class's logit is fixed at 0, so two classes have one free logit and a binary cross-entropy.
    """

    config_class = ToyConfig

    def __init__(self, config: ToyConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.embeddings = nn.ModuleList(nn.Embedding(config.vocab_size, size) for _ in range(2))
        self.classifier = nn.Sequential(nn.Linear(2 * size, size), nn.ReLU(), nn.Linear(size, config.num_labels - 1))
        self.post_init()

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, labels: Tensor | None = None, **unused: Any
    ) -> SequenceClassifierOutput:
        """Return the logits, (rows, classes). `token_type_ids` says which text a character is from; id 0 is padding."""
        sums = [
            (table(input_ids) * ((token_type_ids == side) & (input_ids != 0))[..., None]).sum(1)
            for side, table in enumerate(self.embeddings)
        ]
        logits = nn.functional.pad(self.classifier(torch.cat(sums, dim=1)), (1, 0))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    def _init_weights(self, module: nn.Module) -> None:
        """Use PyTorch's defaults, as the study does, rather than the small ones of transformers."""
        if isinstance(module, nn.Embedding):
            initialization.normal_(module.weight)
        elif isinstance(module, nn.Linear):
            for values in (module.weight, module.bias):
                initialization.uniform_(values, -(module.in_features**-0.5), module.in_features**-0.5)


def character_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each character in `texts`. It reads any other character as padding."""
    characters = sorted({character for text in texts for character in text})
    vocabulary = {token: index for index, token in enumerate([PADDING, *characters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], unk_token=PADDING))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A:0", pair="$A:0 $B:1")
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=PADDING,
        model_max_length=512,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
