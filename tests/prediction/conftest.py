import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.tiny import WORDS


@pytest.fixture
def keyword_model(models, tmp_path, monkeypatch):
    """Save a classifier in the working directory. Each class has a word, and the commonest of those in a text wins."""
    monkeypatch.chdir(tmp_path)

    @torch.no_grad()
    def save(name, **words):
        config = AutoConfig.from_pretrained(models("bert"), id2label=dict(enumerate(words)))
        model = AutoModelForSequenceClassification.from_config(config)
        for key, values in model.named_parameters():
            values.fill_(float(key.endswith("LayerNorm.weight")))
            if key.endswith(("word_embeddings.weight", "value.weight", "attention.output.dense.weight")):
                values.copy_(torch.eye(len(WORDS)))
        model.bert.pooler.dense.weight.copy_(torch.eye(len(WORDS)) / 2)
        model.classifier.weight.copy_(8 * torch.eye(len(WORDS))[[WORDS.index(word) for word in words.values()]])
        model.save_pretrained(name)
        AutoTokenizer.from_pretrained(models("bert")).save_pretrained(name)
        return name

    return save
