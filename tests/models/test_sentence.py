"""Models saved by sentence-transformers give their own embeddings, and export to classes that need no plugin."""

import copy
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from hf_divbias import MultiHeadModel
from hf_divbias.errors import UserError
from hf_divbias.hub.export import ExportedModel, save_model
from hf_divbias.hub.model_card import CardFacts
from hf_divbias.models.checkpoints import load_processor
from hf_divbias.models.multi_head import MultiHeadConfig
from hf_divbias.models.saved import load_trained
from tests.tiny import WORDS

TEXTS = ["the film was very great and the plot was very awful", "awful", "north plot"]
CLASSES = ["a", "b", "c"]


def sentence_model(folder, family="bert", pooling=None, after=(), prompts=None, width=16):
    """Save a tiny model as sentence-transformers does, and return its transformer."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    settings = {"vocab_size": len(WORDS), "max_position_embeddings": 64, "initializer_range": 0.3, "pad_token_id": 0}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes, **settings)).eval()
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            nn.init.normal_(module.weight, 1, 0.3), nn.init.normal_(module.bias, 0, 0.3)
    model.save_pretrained(folder)
    vocabulary, inputs = {word: index for index, word in enumerate(WORDS)}, ["input_ids", "attention_mask"]
    transformers.BertTokenizer(vocab=vocabulary, model_input_names=inputs).save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *after]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in zip(paths, kinds, strict=True)]
    write(folder / "modules.json", modules)
    write(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    write(folder / "config_sentence_transformers.json", prompts or {})
    return model


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def tokens(folder, prompt=""):
    return transformers.AutoTokenizer.from_pretrained(folder)([prompt + text for text in TEXTS])["input_ids"]


def states(transformer, folder, prompt=""):
    return [transformer(torch.tensor([ids])).last_hidden_state[0] for ids in tokens(folder, prompt)]


def heads_on(folder, **stored):
    model = MultiHeadModel.from_backbone(str(folder), labels=CLASSES, num_heads=0)
    model.config.update(stored)
    processor = load_processor(str(folder))
    inputs = processor(TEXTS, padding=True, return_tensors="pt")
    features = model.encode(**inputs).detach()
    model.bank.set_statistics(features.mean(0), features.var(0).mean() / 25)
    return model, processor, inputs


def assert_ordinary(model, inputs):
    """Check a head's export: a stock class, with its logits, that survives float16 and steps of Adam."""
    exported, logits = model.single_head(), model(**inputs).logits.detach()
    assert type(exported).__module__.startswith("transformers.")
    torch.testing.assert_close(exported(**inputs).logits.softmax(1), logits.softmax(1), atol=1e-3, rtol=0)
    halved = copy.deepcopy(exported).half()(**inputs).logits.float()
    torch.testing.assert_close(halved.softmax(1), logits.softmax(1), atol=0.03, rtol=0)
    optimizer = torch.optim.AdamW(exported.parameters(), 5e-5)
    for _ in range(3):  # Towards wrong labels, so that the steps add up.
        optimizer.zero_grad()
        exported(**inputs, labels=logits.argmin(1)).loss.backward()
        optimizer.step()
    assert (exported(**inputs).logits - logits).abs().max() < logits.abs().max()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet", "distilbert"])
@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
@pytest.mark.parametrize("after", [[], ["Normalize"]])
def test_a_linear_head_exports_to_the_stock_class(tmp_path, family, pooling, after):
    sentence_model(tmp_path, family, {f"pooling_mode_{pooling}": True}, after)
    model, _, inputs = heads_on(tmp_path)
    torch.testing.assert_close(model.single_head()(**inputs).logits, model(**inputs).logits, atol=2e-3, rtol=0)
    assert_ordinary(model, inputs)
    assert model.backbone.config.num_hidden_layers == 1 + (family == "mpnet" and pooling == "mean_tokens")


@pytest.mark.parametrize("family", ["bert", "roberta", "electra", "distilbert"])
def test_the_plain_mean_of_an_earlier_release_exports_to_the_stock_class(tmp_path, family):
    sentence_model(tmp_path, family)
    model, _, inputs = heads_on(tmp_path, normalisation=None)
    assert_ordinary(model, inputs)


def test_an_export_that_only_approximates_the_mean_is_written_and_a_wrong_one_is_not(tmp_path):
    sentence_model(tmp_path)
    model, processor, inputs = heads_on(tmp_path, normalisation=None)
    exported = ExportedModel.of(model, processor, CardFacts("erm"), dict(inputs))
    exported.model.classifier.weight.data *= 1.01  # As far off as a real run of 77 classes was.
    exported.write(tmp_path / "near")
    exported.model.classifier.weight.data *= 1.2
    with pytest.raises(RuntimeError, match="logits differ"):
        exported.write(tmp_path / "far")


def test_the_mean_of_mpnet_in_an_earlier_release_exports_to_our_class(tmp_path):
    transformer = sentence_model(tmp_path, "mpnet")
    settings = {"modality": "text", "pooling": "mean", "normalisation": "centred", "num_features": 16}
    model = MultiHeadModel(MultiHeadConfig(backbone_config=transformer.config, **settings), transformer).eval()
    inputs = load_processor(str(tmp_path))(TEXTS, padding=True, return_tensors="pt")
    torch.testing.assert_close(model.single_head()(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("classes", [2, 30, 400])
def test_at_a_real_width_the_weights_are_of_ordinary_size(tmp_path, classes):
    sentence_model(tmp_path, after=["Normalize"], width=384)
    model = MultiHeadModel.from_backbone(str(tmp_path), labels=[f"class {n}" for n in range(classes)], num_heads=0)
    model.bank.set_statistics(torch.zeros(384), 0.2 / 384)  # E5's embeddings vary as little as this.
    exported, inputs = model.single_head(), load_processor(str(tmp_path))(TEXTS, padding=True, return_tensors="pt")
    torch.testing.assert_close(exported(**inputs).logits, model(**inputs).logits, atol=2e-3, rtol=0)
    largest = [float(values.detach().abs().max()) for values in exported.parameters() if values.any()]
    assert min(largest) > 0.005
    assert max(largest) < max(10, classes)  # Each class has its share of the dense layer's units to spread a gain over.


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_pipeline_adds_the_prompt_and_gives_the_runs_logits(tmp_path, family):
    prompts = {"prompts": {"query": "south film ", "other": "the "}, "default_prompt_name": "query"}
    transformer = sentence_model(tmp_path / "base", family, after=["Normalize"], prompts=prompts)
    model, processor, inputs = heads_on(tmp_path / "base")
    means = torch.stack([one.mean(0) for one in states(transformer, tmp_path / "base", "south film ")])
    if family == "bert":
        torch.testing.assert_close(model.encode(**inputs), nn.functional.layer_norm(means, [16], eps=0) / 4)
    save_model(model.single_head(), processor, tmp_path / "out")
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    for batch_size in (1, 3):
        answers = classify(TEXTS, top_k=None, function_to_apply="none", batch_size=batch_size)
        logits = [[one["score"] for one in sorted(row, key=lambda one: one["label"])] for row in answers]
        torch.testing.assert_close(torch.tensor(logits), model(**inputs).logits, atol=2e-3, rtol=0)
    assert load_trained(str(tmp_path / "out"))[1](TEXTS)["input_ids"] == tokens(tmp_path / "base", "south film ")


@pytest.mark.parametrize("prompt", ["", "south: "])
def test_the_card_names_the_prompt_and_the_tokenizer_has_a_class_of_transformers_4(tmp_path, prompt):
    sentence_model(tmp_path / "base", prompts={"prompts": {"classification": prompt}})
    model, processor, inputs = heads_on(tmp_path / "base")
    processor.add_special_tokens({"extra_special_tokens": ["secretword"]})
    ExportedModel.of(model, processor, CardFacts("erm"), dict(inputs)).write(tmp_path / "out")
    assert re.findall('the prompt "(.*)"', (tmp_path / "out/README.md").read_text()) == ["south: "] * bool(prompt)
    settings = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert loaded(TEXTS, TEXTS, padding=True) == processor(TEXTS, TEXTS, padding=True)
    assert "secretword" in loaded.all_special_tokens


def test_mpnet_gives_the_mean_as_far_as_its_position_bias_allows(tmp_path):
    transformer = sentence_model(tmp_path, "mpnet")
    nn.init.zeros_(transformer.encoder.relative_attention_bias.weight)
    transformer.save_pretrained(tmp_path)
    model, _, inputs = heads_on(tmp_path)
    means = torch.stack([one.mean(0) for one in states(transformer, tmp_path)])
    torch.testing.assert_close(model.encode(**inputs), nn.functional.layer_norm(means, [16]), atol=1e-3, rtol=0)


def test_e5_gets_the_prompt_that_its_files_do_not_name(tmp_path):
    sentence_model(tmp_path / "e5-small-v2")
    assert load_processor(str(tmp_path / "e5-small-v2"))(TEXTS)["input_ids"] == tokens(
        tmp_path / "e5-small-v2", "query: "
    )


@pytest.mark.parametrize(
    ("pooling", "reduce"),
    [
        ({"pooling_mode_max_tokens": True}, lambda x: x.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: torch.arange(1.0, len(x) + 1) @ x / sum(range(len(x) + 1))),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, lambda x: torch.cat([x[0], x.mean(0)])),
        ({"pooling_mode_mean_tokens": True, "include_prompt": False}, lambda x: x[3:].mean(0)),
    ],
)
def test_each_pooling_is_the_models_own(tmp_path, pooling, reduce):
    transformer = sentence_model(tmp_path, pooling=pooling, prompts={"prompts": {"Classification": "south film "}})
    model, _, inputs = heads_on(tmp_path)
    expected = torch.stack([reduce(one) for one in states(transformer, tmp_path, "south film ")])
    torch.testing.assert_close(model.encode(**inputs), expected)


def test_the_dense_layer_is_applied_and_travels_with_the_model(tmp_path):
    transformer, dense = sentence_model(tmp_path, after=["Dense", "Normalize"]), nn.Linear(16, 5)
    settings = {"in_features": 16, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    write(tmp_path / "2_Dense/config.json", settings)
    save_file({f"linear.{k}": v for k, v in dense.state_dict().items()}, tmp_path / "2_Dense/model.safetensors")
    model, processor, inputs = heads_on(tmp_path)
    means = torch.stack([one.mean(0) for one in states(transformer, tmp_path)])
    torch.testing.assert_close(model.encode(**inputs), nn.functional.normalize(dense(means).tanh()))
    for name, saved in {"heads": model, "one": model.single_head()}.items():
        save_model(saved, processor, tmp_path / name)
        logits = load_trained(str(tmp_path / name))[0].cpu()(**inputs).logits
        torch.testing.assert_close(logits, model(**inputs).logits, atol=1e-4, rtol=0)


def test_an_unknown_module_is_not_passed_over(tmp_path):
    sentence_model(tmp_path, after=["LSTM"])
    with pytest.raises(UserError, match="the module LSTM"):
        heads_on(tmp_path)
