"""Measure how well a tokenizer reads texts in other languages than English."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from hf_divbias.data.languages import are_many, in_other_language, prose_of, sample_texts
from hf_divbias.data.truncation import added_tokens

_ENGLISH = (
    "the parcel arrived a week late and the box was damaged so I would like to return the jacket and get my money back "
    "although the people who answered my questions were friendly"
)
_POOR_UNKNOWN_SHARE, _POOR_TOKEN_LENGTH = 0.2, 0.8
_MULTILINGUAL_VOCABULARY = 100_000  # Such a one splits some of the languages that it knows well just as finely.


@dataclass(frozen=True)
class Legibility:
    """What a tokenizer makes of a sample of texts.

    Attributes:
        texts: The size of the sample.
        lost: How many of them are not in English, and become mostly unknown tokens.
        poor: How many are not in English, and have many unknown tokens or are split into tiny pieces.
    """

    texts: int
    lost: int
    poor: int

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, rows: Dataset, columns: Sequence[str]) -> Self:
        """Measure a fixed sample of the rows."""
        sample = sample_texts(rows, columns)
        others = [_words_of(text) for text in sample if in_other_language(text)]
        if not others:
            return cls(len(sample), 0, 0)
        unknown = [_unknown_share(tokenizer, text) for text in others]
        split = (
            len(tokenizer) < _MULTILINGUAL_VOCABULARY and _relative_token_length(tokenizer, others) < _POOR_TOKEN_LENGTH
        )
        poor = len(others) if split else sum(share > _POOR_UNKNOWN_SHARE for share in unknown)
        return cls(len(sample), sum(share > 0.5 for share in unknown), poor)

    @property
    def unreadable(self) -> bool:
        """Whether most of the texts are lost."""
        return 2 * self.lost > self.texts

    def problem(self, name: str) -> str | None:
        """Return what is wrong with the texts of the split or file `name`, if anything."""
        if self.unreadable:
            share = self.lost / self.texts
            return f"cannot read {name}: its tokenizer turns {share:.0%} of the texts mostly into unknown tokens"
        if are_many(max(self.poor, self.lost), self.texts):
            share = max(self.poor, self.lost) / self.texts
            return f"reads {name} poorly: its tokenizer hardly knows the language of about {share:.0%} of the texts"
        return None


def _relative_token_length(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> float:
    """Return the letters per token in these texts, divided by those in plain English."""
    added = added_tokens(tokenizer)

    def letters_per_token(own: Sequence[str]) -> float:
        tokens = sum(len(ids) - added for ids in tokenizer(list(own), verbose=False)["input_ids"])
        return sum(map(_letters, own)) / max(tokens, 1)

    return letters_per_token(texts) / letters_per_token([_ENGLISH])


def _unknown_share(tokenizer: PreTrainedTokenizerBase, text: str) -> float:
    """Return the share of the text that becomes unknown tokens. One of those may stand for a whole Thai sentence."""
    offsets = tokenizer.is_fast
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=offsets, verbose=False)
    unknown = [token == tokenizer.unk_token_id for token in encoded["input_ids"]]
    if not offsets:
        return sum(unknown) / max(len(unknown), 1)
    lost = "".join(text[start:end] for (start, end), own in zip(encoded["offset_mapping"], unknown, strict=True) if own)
    return _letters(lost) / max(_letters(text), 1)


def _words_of(text: str) -> str:
    """Leave out numbers, punctuation and emoji, which no language is to blame for."""
    return " ".join("".join(one if unicodedata.category(one)[0] in "LM" else " " for one in prose_of(text)).split())


def _letters(text: str) -> int:
    """A Chinese, Japanese or Korean character counts as three letters."""
    return sum(3 if unicodedata.east_asian_width(one) == "W" else 1 for one in text if one != " ")
