"""What a text model knows of words: where they end in scripts without spaces, and which are related."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A model's tokenizer and, if it has them, its input embeddings."""

    tokenizer: PreTrainedTokenizerBase
    embeddings: nn.Embedding | None

    @classmethod
    def of(cls, model: PreTrainedModel | None, tokenizer: object) -> Self | None:
        """Return a model's own, or None if it reads no text."""
        if model is None or not isinstance(tokenizer, PreTrainedTokenizerBase):
            return None
        try:
            embeddings = model.get_input_embeddings()
        except NotImplementedError:
            embeddings = None
        return cls(tokenizer, embeddings if isinstance(embeddings, nn.Embedding) else None)

    def split(self, run: str) -> list[str]:
        """Cut letters that are written without spaces where the tokenizer does. One without offsets cuts each off."""
        if not self.tokenizer.is_fast:
            return list(run)
        found = self.tokenizer(run, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = zip(found["input_ids"], found["offset_mapping"], strict=True)
        cuts = {0, len(run)}
        for token, (start, end) in spans:
            cuts |= {*range(start, end)} if token == self.tokenizer.unk_token_id else {start}
        return [run[start:end] for start, end in pairwise(sorted(cuts))]

    def vectors(self, words: Sequence[str]) -> tuple[list[str], np.ndarray]:
        """Return the words that are one token, in lower case or capitalised, and their embeddings, (words, width)."""
        assert self.embeddings is not None
        ids: dict[str, int] = {}
        for forms in ([f" {word}" for word in words], [f" {word.capitalize()}" for word in words]):
            encoded = self.tokenizer(forms, add_special_tokens=False)["input_ids"] if words else []
            for word, tokens in zip(words, encoded, strict=True):
                tokens = tokens[1:] if len(tokens) == 2 and not self.tokenizer.decode(tokens[:1]).strip() else tokens
                if len(tokens) == 1 and tokens[0] != self.tokenizer.unk_token_id:
                    ids.setdefault(word, tokens[0])
        return list(ids), self.embeddings.weight.detach()[list(ids.values())].float().cpu().numpy()
