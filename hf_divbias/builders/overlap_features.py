"""How much a hypothesis overlaps with its premise, in the features of Dranker, He and Belinkov (2021)."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from hf_divbias.builders.pairs import LABELS, PARSE, TEXTS
from hf_divbias.errors import UserError
from hf_divbias.models.backbones import load_backbone
from hf_divbias.models.checkpoints import load_processor, modality_of
from hf_divbias.threads import use_threads

BATCH_SIZE = 64
_MARKS = (".", "?", "!")
_WITHOUT_MARKS = str.maketrans(dict.fromkeys(_MARKS))


def overlap_features(rows: Mapping[str, np.ndarray], encoder: str, device: torch.device) -> np.ndarray:
    """Return the features, (rows, 7), or (rows, 6) where the rows have no parses."""
    premises, hypotheses = (rows[name] for name in TEXTS)
    columns = [np.array(list(map(word_features, premises, hypotheses)))]
    if PARSE in rows:
        columns.append(np.array(list(map(is_constituent, rows[PARSE], hypotheses))))
    columns.append(similarity_features(premises, hypotheses, encoder, device))
    return np.column_stack(columns).astype(np.float32)


def word_features(premise: str, hypothesis: str) -> tuple[bool, float, bool]:
    """Return whether the premise has every hypothesis word, the share of its words in common, and whether it
    contains the hypothesis as a string."""
    first, second = ([word for word in text.lower().split() if word not in _MARKS] for text in (premise, hypothesis))
    shared = set(first) & set(second)
    return shared == set(second), len(shared) / max(len(set(first)), 1), " ".join(second) in " ".join(first)


def is_constituent(parse: str, hypothesis: str) -> bool:
    """Say whether the hypothesis is a bracketed span of a binary parse such as `( ( A dog ) ( runs . ) )`."""
    tokens, words = (text.lower().translate(_WITHOUT_MARKS).split() for text in (parse, hypothesis))
    return words in _spans(tokens)


def _spans(tokens: list[str]) -> Iterator[list[str]]:
    words: list[str] = []
    starts = []
    for token in tokens:
        if token == "(":
            starts.append(len(words))
        elif token != ")":
            words.append(token)
        elif starts:
            yield words[starts.pop() :]


@torch.inference_mode()
@use_threads(parallel=True)
def similarity_features(premises: np.ndarray, hypotheses: np.ndarray, encoder: str, device: torch.device) -> np.ndarray:
    """Return `best_matches` of each pair, (rows, 3), from the encoder's last layer with the sentences read apart."""
    if modality_of(encoder) != "text":
        raise UserError(f"bias_model is {encoder!r}, but the overlap features need a text encoder.")
    tokenizer, model = load_processor(encoder), load_backbone(encoder, LABELS, "mean")[0].to(device).eval()
    order = np.argsort([len(premise) for premise in premises], kind="stable")
    features = np.zeros((len(order), 3), dtype=np.float32)
    for start in tqdm(range(0, len(order), BATCH_SIZE), desc="Overlap features", disable=None):
        batch = order[start : start + BATCH_SIZE]
        premise, hypothesis = (_encode(texts[batch].tolist(), tokenizer, model) for texts in (premises, hypotheses))
        features[batch] = best_matches(*premise, *hypothesis).cpu().numpy()
    return features


def _encode(texts: list[str], tokenizer: Any, model: Any) -> tuple[Tensor, Tensor]:
    inputs = tokenizer(texts, padding=True, padding_side="right", truncation=True, return_tensors="pt").to(model.device)
    return model(**inputs).last_hidden_state, inputs["attention_mask"].bool()


def best_matches(premise: Tensor, premise_mask: Tensor, hypothesis: Tensor, hypothesis_mask: Tensor) -> Tensor:
    """Return the minimum, mean and maximum, over hypothesis tokens, of the highest cosine with a premise token.

    Vectors are (rows, tokens, width), and masks are (rows, tokens) and false on padding, which counts nowhere.
    """
    premise, hypothesis = (torch.nn.functional.normalize(vectors, dim=2) for vectors in (premise, hypothesis))
    best = (hypothesis @ premise.mT).masked_fill(~premise_mask[:, None], -1).amax(2)
    lowest, highest = best.masked_fill(~hypothesis_mask, 1).amin(1), best.masked_fill(~hypothesis_mask, -1).amax(1)
    return torch.stack([lowest, (best * hypothesis_mask).sum(1) / hypothesis_mask.sum(1), highest], dim=1)
