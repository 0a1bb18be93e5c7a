import pytest
import torch
from PIL import Image
from transformers import AutoModel

import hf_divbias.auto  # noqa: F401
from hf_divbias import MultiHeadModel
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_processor
from tests.tiny import CLASSES

CASES = [
    ("bert", {}, "BertForSequenceClassification"),
    ("bert", {"head_hidden_sizes": [4]}, "OneHeadModel"),
    ("bert", {"pooling": "cls"}, "BertForSequenceClassification"),
    ("distilbert", {}, "DistilBertForSequenceClassification"),
    ("roberta", {}, "RobertaForSequenceClassification"),
    ("sentence", {}, "BertForSequenceClassification"),
    ("gpt2", {}, "OneHeadModel"),
    ("vit", {}, "ViTForImageClassification"),
    ("vit", {"head_hidden_sizes": [4]}, "OneHeadModel"),
    ("timm", {}, "TimmWrapperForImageClassification"),
    ("timm", {"pooling": "mean", "head_hidden_sizes": [4, 3]}, "OneHeadModel"),
]


def example(folder):
    processor = load_processor(folder)
    if hasattr(processor, "pad_token"):
        return processor(["the film was great", "awful"], padding=True, return_tensors="pt")
    return processor([Image.effect_noise((40, 40), 60).convert("RGB") for _ in range(2)], return_tensors="pt")


@pytest.mark.parametrize(("kind", "options", "exported_class"), CASES)
def test_saved_and_exported_models_repeat_the_logits(models, tmp_path, kind, options, exported_class):
    model = MultiHeadModel.from_backbone(models(kind), labels=CLASSES, num_heads=3, **options)
    model.bank.set_statistics(torch.randn(model.config.num_features), 0.3)
    inputs = example(models(kind))
    logits = model(**inputs).head_logits
    assert logits.shape == (2, 4, 2)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(**inputs).head_logits, logits)
    single = model.single_head("diverse-2")
    assert type(single).__name__ == exported_class
    assert single.config.id2label == {0: "bad", 1: "good"}
    torch.testing.assert_close(single(**inputs).logits, logits[:, 2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "sentence", "timm"])
def test_features_are_the_same_at_each_load(models, kind):
    inputs = example(models(kind))
    first, second = (MultiHeadModel.from_backbone(models(kind), labels=CLASSES).encode(**inputs) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first[0], first[1])


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "sentence", "gpt2"])
def test_padding_changes_nothing_whichever_model_shares_the_backbone(models, kind):
    model = MultiHeadModel.from_backbone(models(kind), labels=CLASSES, head_hidden_sizes=[4])
    padded, alone = example(models(kind)), load_processor(models(kind))(["awful"], return_tensors="pt")
    for sharer in (model, model.with_plain_head().eval(), model.single_head()):
        torch.testing.assert_close(sharer.encode(**padded)[1], model.encode(**alone)[0])


def test_sentence_transformers_get_the_normalised_mean_of_their_real_tokens(models):
    inputs = example(models("sentence"))
    features = MultiHeadModel.from_backbone(models("sentence"), labels=CLASSES).encode(**inputs)
    states = AutoModel.from_pretrained(models("sentence"))(**inputs).last_hidden_state
    torch.testing.assert_close(features[1], torch.layer_norm(states[1, :3].mean(0), [16], eps=0) / 4)


def test_heads_missing_from_a_checkpoint_are_initialised(tmp_path):
    model = MultiHeadModel.from_backbone(None, labels=CLASSES, pixel_shape=(1, 4, 4), head_hidden_sizes=[4])
    model.save_pretrained(tmp_path, state_dict={"bank.weights.1": model.bank.weights[1].data})
    bank = MultiHeadModel.from_pretrained(tmp_path).bank
    assert torch.equal(bank.weights[1], model.bank.weights[1])
    assert 0.2 < bank.weights[0].abs().max() <= 0.25
    assert bank.scale == 1


def test_oversize_heads_are_refused_before_they_are_made():
    with pytest.raises(UserError, match="the limit is"):
        MultiHeadModel.from_backbone(None, labels=CLASSES, pixel_shape=(3, 999, 999), head_hidden_sizes=[999])


@pytest.mark.parametrize("options", [{}, {"head_hidden_sizes": [4]}])
def test_an_export_is_not_loaded_as_random_heads(models, tmp_path, options):
    MultiHeadModel.from_backbone(models("bert"), labels=CLASSES, **options).single_head().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"transformers\.pipeline.*heads/.*from_backbone"):
        MultiHeadModel.from_pretrained(tmp_path)
