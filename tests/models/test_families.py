"""A tiny random model of each common family, from its features to its reloaded export."""

import json
import os
import stat

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hf_divbias import MultiHeadModel
from hf_divbias.data.rows import Preprocessor
from hf_divbias.errors import UserError
from hf_divbias.hub.export import save_model
from hf_divbias.models.checkpoints import load_classifier, load_processor, modality_of
from hf_divbias.models.saved import load_trained
from tests.tiny import CLASSES, WORDS, image_splits

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
TEXT = {**SIZES, **TOKENS, "max_position_embeddings": 64, "initializer_range": 0.3}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
VISION = {**SIZES, "image_size": 32, "patch_size": 16}
TOWERS = {"vision_config": VISION, "text_config": {**SIZES, **TOKENS}}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
T5 = {**TOKENS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}

# The settings, the image processor's class and settings, and the pooling that `auto` takes.
FAMILIES = {
    "albert": ({**TEXT, "embedding_size": 8}, None, "classifier"),
    "electra": ({**TEXT, "embedding_size": 8}, None, "classifier"),
    "xlm-roberta": (TEXT, None, "classifier"),
    "mpnet": (TEXT, None, "classifier"),
    "deberta-v2": ({**TEXT, "pooler_hidden_size": 16}, None, "classifier"),
    "modernbert": ({**TEXT, "cls_token_id": 2, "sep_token_id": 3}, None, "classifier"),
    "xlnet": ({**TOKENS, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32}, None, "classifier"),
    "bart": ({**TOKENS, **BART, "d_model": 16, "max_position_embeddings": 64}, None, "classifier"),
    "t5": (T5, None, "mean"),
    "mt5": (T5, None, "mean"),
    "llama": (DECODER, None, "mean"),
    "qwen3": (DECODER, None, "mean"),
    "deit": (VISION, ("DeiT", {**SQUARE, "crop_size": SQUARE["size"]}), "classifier"),
    "beit": (VISION, ("Beit", SQUARE), "classifier"),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
        ("ViT", SQUARE),
        "classifier",
    ),
    "convnext": (STAGES, ("ConvNext", {"size": {"shortest_edge": 32}}), "classifier"),
    "resnet": ({**STAGES, "embedding_size": 8}, ("ConvNext", {"size": {"shortest_edge": 32}}), "classifier"),
    "dinov2": (VISION, ("Bit", CROPPED), "classifier"),
    "dinov3_vit": ({**VISION, "num_register_tokens": 2}, ("DINOv3ViT", SQUARE), "pooler"),
    "dinov3_convnext": ({"hidden_sizes": [8, 16], "depths": [1, 1]}, ("DINOv3ViT", SQUARE), "pooler"),
    "clip": (TOWERS, ("CLIP", CROPPED), "pooler"),
    "clip_vision_model": (VISION, ("CLIP", CROPPED), "pooler"),
    "siglip": (TOWERS, ("Siglip", SQUARE), "pooler"),
    "siglip2": (
        {**TOWERS, "vision_config": {**SIZES, "num_patches": 16}},
        ("Siglip2", {"max_num_patches": 16}),
        "pooler",
    ),
}
TEXTS = ["the film was very great", "awful"]
IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    for size in ((48, 48), (30, 100))
]


def save_family(folder, family, loader=transformers.AutoModel, **more):
    settings, images, _ = FAMILIES[family]
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **settings, **more)).eval()
    model.save_pretrained(folder)
    if images:
        getattr(transformers, f"{images[0]}ImageProcessor")(**images[1]).save_pretrained(folder)
    else:
        rules = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).backend_tokenizer
        side = "left" if family == "xlnet" else "right"
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=rules, pad_token="[PAD]", padding_side=side)
        tokenizer.save_pretrained(folder)
    return model


def through_the_export(folder, pooling="auto"):
    """Return the heads and their inputs, once their saved form and their export have given the same logits."""
    name, modality = str(folder), modality_of(str(folder))
    model, processor = (
        MultiHeadModel.from_backbone(name, labels=CLASSES, num_heads=1, pooling=pooling),
        load_processor(name),
    )
    rows = TEXTS if modality == "text" else IMAGES
    inputs = Preprocessor(processor, ("input",), modality).encode({"input": rows})
    logits = model(**inputs).logits.detach()
    assert not torch.equal(logits[0], logits[1])
    save_model(model, processor, folder / "heads")
    torch.testing.assert_close(load_trained(str(folder / "heads"))[0].cpu()(**inputs).logits, logits)
    save_model(model.single_head(), processor, folder / "model")
    assert ("auto_map" in json.loads((folder / "model/config.json").read_text())) == (
        model.config.pooling != "classifier" or not model.config.classifier_bias
    )
    classify = transformers.pipeline(
        f"{modality}-classification", str(folder / "model"), device="cpu", trust_remote_code=False
    )
    answers = [classify(row, top_k=2, function_to_apply="none") for row in rows]
    found = [[one["score"] for one in sorted(answer, key=lambda one: one["label"])] for answer in answers]
    torch.testing.assert_close(torch.tensor(found), logits, atol=1e-4, rtol=1e-4)
    return model, inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_pooled_as_it_was_trained_and_exports(tmp_path, family):
    original = save_family(tmp_path, family)
    model, inputs = through_the_export(tmp_path)
    assert model.config.pooling == FAMILIES[family][2]
    if model.config.pooling == "pooler":
        torch.testing.assert_close(
            model.encode(**inputs), getattr(original, "vision_model", original)(**inputs).pooler_output
        )
    if family == "t5":
        torch.testing.assert_close(model.encode(**inputs)[0], original.encoder(**inputs).last_hidden_state[0].mean(0))


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("clip", "cls"),
        ("clip", "classifier"),
        ("siglip", "mean"),
        ("siglip2", "mean"),
        ("siglip2", "classifier"),
        ("t5", "classifier"),
        ("dinov3_vit", "cls"),
    ],
)
def test_other_poolings_work_too(tmp_path, family, pooling):
    save_family(tmp_path, family)
    through_the_export(tmp_path, pooling)


@pytest.mark.parametrize(("family", "pooling"), [("siglip", "cls"), ("dinov3_vit", "classifier")])
def test_a_pooling_that_the_model_lacks_is_named(tmp_path, family, pooling):
    save_family(tmp_path, family)
    with pytest.raises(UserError, match="Set pooling to auto"):
        MultiHeadModel.from_backbone(str(tmp_path), labels=CLASSES, pooling=pooling)


@pytest.mark.parametrize(("family", "pooling"), [("clip", "classifier"), ("t5", "classifier"), ("llama", "classifier")])
def test_a_fine_tuned_classifier_is_pooled_as_it_was_fine_tuned(tmp_path, family, pooling):
    task = "Image" if family == "clip" else "Sequence"
    save_family(tmp_path, family, getattr(transformers, f"AutoModelFor{task}Classification"))
    assert through_the_export(tmp_path)[0].config.pooling == pooling


@pytest.mark.parametrize(("family", "layer"), [("electra", "classifier.out_proj"), ("llama", "score")])
@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["NO", "MAYBE", "YES"], [0, 1, 2]),
        (["maybe", "yes", "no"], [1, 2, 0]),
        (["cat", "dog", "owl"], None),
        (["no", "No", "yes"], None),
    ],
)
def test_a_trained_head_is_kept_only_under_its_own_names(tmp_path, family, layer, names, order):
    loader, trained = transformers.AutoModelForSequenceClassification, dict(enumerate(["NO", "MAYBE", "YES"]))
    old = save_family(tmp_path, family, loader, id2label=trained).state_dict()
    new = load_classifier(str(tmp_path), names)[0].state_dict()
    for name, values in new.items():
        if not name.startswith(layer):
            assert torch.equal(values, old[name])
        elif order:
            assert torch.equal(values, old[name][order])
        else:
            assert values.abs().max() < 0.1


@pytest.mark.parametrize(
    ("family", "rope"),
    [("llama", {"rope_theta": 7.0}), ("modernbert", {"global_rope_theta": 7.0, "local_rope_theta": 30.0})],
)
def test_rotary_positions_are_saved_under_the_names_that_transformers_4_reads(tmp_path, family, rope):
    save_family(tmp_path, family, **rope)
    model = load_classifier(str(tmp_path), CLASSES)[0]
    save_model(model, load_processor(str(tmp_path)), tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= rope.items()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == model.config.rope_parameters


def test_a_timm_head_is_not_kept_under_other_names(models, tmp_path):
    old = load_classifier(models("timm"), ["cat", "dog"])[0]
    save_model(old, load_processor(models("timm")), tmp_path)
    weights = [model.timm_model.fc.weight for model in (old, load_classifier(str(tmp_path), ["Dog", "Cat"])[0])]
    assert torch.equal(weights[0].flip(0), weights[1])
    assert not torch.isin(load_classifier(str(tmp_path), CLASSES)[0].timm_model.fc.weight, weights[0]).any()


@pytest.mark.parametrize(("family", "method"), [("siglip2", "diverse"), ("dinov3_vit", "irm"), ("t5", "erm")])
def test_a_whole_run_on_a_family_that_pools_itself(train, texts, images, tmp_path, family, method):
    save_family(tmp_path / family, family)
    data = texts if family == "t5" else images
    run = train(
        dataset=data,
        model_name_or_path=tmp_path / family,
        method=method,
        max_steps=2,
        **{"num_heads": 2} if method == "diverse" else {},
    )
    assert load_trained(str(run / "model"))[0].config.pooling == FAMILIES[family][2]


def test_a_run_stops_before_training_on_a_test_image_that_pipeline_would_not_see(train, tmp_path, capsys):
    splits = image_splits()
    deep = Image.fromarray(np.full((4, 4), 999, dtype=np.uint16))
    splits["test"] = splits["test"].map(lambda row: {"image": deep})
    splits.save_to_disk(tmp_path / "data")
    run = train(dataset=tmp_path / "data", model_name_or_path="none", status=2)
    assert "hf_divbias.data.flatten" in capsys.readouterr().err
    assert not list(run.rglob("*.safetensors"))


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
def test_every_file_of_a_run_follows_the_umask(train, texts, models, tmp_path, cache):
    name, before = models("bert"), os.umask(0o007)
    try:
        steps = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        run = train(dataset=texts, model_name_or_path=name, num_heads=2, **steps)
    finally:
        os.umask(before)
    files = [path for folder in (run, cache) for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert [path for path in files if stat.S_IMODE(path.stat().st_mode) != 0o660] == []
