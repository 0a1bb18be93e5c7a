"""Other people's classifiers give the answers here that they give in `pipeline`, or a message says why not."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hf_divbias import MultiHeadModel, Run, audit
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.cli import main
from hf_divbias.models import lora
from tests.tiny import CLASSES, FILLERS, image_rows, text_rows

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "awful", "great", "north", "south", *FILLERS]
START, PAD, END = range(3)
NAMES = {"id2label": dict(enumerate(CLASSES))}
POSITIONS = 14

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
USUAL = {**SIZES, "max_position_embeddings": POSITIONS, "initializer_range": 0.3}
ROTARY = {**USUAL, "num_key_value_heads": 2, "head_dim": 8}
BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD}
# Each family's settings, and the most tokens that it then takes, if it has a limit.
FAMILIES = {
    "bert": (USUAL, POSITIONS),
    "distilbert": ({**USUAL, "hidden_dim": 16}, POSITIONS),
    "roberta": (USUAL, POSITIONS - 2),
    "mpnet": (USUAL, POSITIONS - 2),
    "deberta-v2": ({**USUAL, "pooler_hidden_size": 16, "position_biased_input": False}, None),
    "modernbert": ({**USUAL, "cls_token_id": START, "sep_token_id": END}, None),
    "convbert": ({**USUAL, "embedding_size": 16}, POSITIONS),
    "xlnet": ({"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.3}, None),
    "bart": ({**BART, "d_model": 16, "max_position_embeddings": POSITIONS, "init_std": 0.3}, POSITIONS),
    "t5": (T5, None),
    "gpt2": (USUAL, POSITIONS),
    "llama": (ROTARY, None),
    "qwen3": (ROTARY, None),
}
DECODERS = ("gpt2", "llama", "qwen3")


def save_tokenizer(folder, ends=True, **settings):
    rules = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    rules.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends:
        rules.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=rules, **special | settings).save_pretrained(folder)


def save_classifier(folder, family="bert", seed=0, dtype=torch.float32, tokenizer=(), **changes):
    torch.manual_seed(seed)
    tokens = {"vocab_size": len(WORDS), "bos_token_id": START, "pad_token_id": PAD, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0] | tokens | NAMES | changes)
    transformers.AutoModelForSequenceClassification.from_config(config).to(dtype).save_pretrained(folder)
    save_tokenizer(folder, **dict(tokenizer))
    return str(folder)


def reviews(count, seed=0):
    rows = text_rows(count, seed, shifted=seed > 0).to_pandas()
    return pd.DataFrame({"text": rows.text, "label": [CLASSES[label] for label in rows.label]})


def in_pipeline(folder, rows, task="text", **options):
    """Return the probability of the last class, from one row at a time unless there is a `batch_size`."""
    classify = transformers.pipeline(f"{task}-classification", str(folder), device="cpu", dtype=torch.float32)
    last = classify.model.config.id2label[classify.model.config.num_labels - 1]
    answers = classify(list(rows), top_k=3, **options)
    return [next(one["score"] for one in answer if one["label"] == last) for answer in answers]


def predicted(folder, texts, tmp_path, *flags):
    """Return the probability of the last class, from the command `predict`."""
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "new.csv", index=False)
    files = ["--target_file", str(tmp_path / "new.csv"), "--output_file", str(tmp_path / "answers.csv")]
    assert main(["predict", str(folder), *files, "--overwrite", *flags]) == 0
    return pd.read_csv(tmp_path / "answers.csv").iloc[:, -1]


def train(folder, tmp_path, **settings):
    quick = {"train": reviews(24), "save_strategy": "no", "audit": False}
    return Run.train(model_name_or_path=folder, output_dir=tmp_path / "run", **quick | settings)


def remove_from_config(folder, key):
    config = json.loads((folder / "config.json").read_text())
    del config[key]
    (folder / "config.json").write_text(json.dumps(config))


def architecture(folder):
    return json.loads((folder / "config.json").read_text())["architectures"]


def assert_same(found, expected):
    assert np.ptp(expected) > 5e-3, "the model must tell the rows apart"
    np.testing.assert_allclose(found, expected, atol=1e-4)


def assert_is_the_control(folder, tmp_path, texts, expected, **settings):
    run = train(folder, tmp_path, **settings)
    assert run.results.has_own_control
    assert_same(in_pipeline(run.path / "model", texts, batch_size=4, truncation=True), expected)
    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_random_classifiers_answer_as_in_pipeline(tmp_path, family):
    """Each family meets both padding sides, with and without a pad token. The rest is drawn at random."""
    rng, limit = np.random.default_rng(list(FAMILIES).index(family)), FAMILIES[family][1]
    pads = [None, *rng.permutation(["<pad>", "</s>", "<new>"]).tolist()][: 4 if family in DECODERS else 2]
    for index, pad in enumerate(rng.permutation(np.array(pads))):
        tokenizer = {"pad_token": pad, "padding_side": ("left", "right")[index % 2]}
        changes = {"id2label": dict(enumerate("abc"[: rng.integers(1, 4)]))}
        if family in DECODERS:
            tokenizer["ends"], changes["pad_token_id"] = rng.random() < 0.5, rng.choice([None, PAD, END, 4])
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        folder = save_classifier(tmp_path / str(index), family, index, dtype, tokenizer, **changes)
        texts = [" ".join(rng.choice([*WORDS[4:], "unheard"], count)) for count in (1, 2, 3, 5, 8, 11, 13, 20)]
        texts.append("great </s> plot")
        cut = {"truncation": True, "max_length": limit} if limit else {}
        classify = transformers.pipeline("text-classification", folder, device="cpu", dtype=torch.float32, top_k=None)
        expected = [max(answer, key=lambda one: one["label"])["score"] for answer in classify(texts, **cut)]
        assert_same(predicted(folder, texts, tmp_path), expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"tokenizer": {"model_input_names": ["input_ids"]}, "pad_token_id": 4, "dtype": torch.bfloat16}),
        ("xlnet", {}),
        ("bart", {"tokenizer": {"pad_token": "</s>"}}),
    ],
)
def test_a_classifier_is_the_control_and_its_export_works_in_batches(tmp_path, family, changes):
    folder, texts = save_classifier(tmp_path / "own", family, **changes), reviews(8, 1).text
    run = assert_is_the_control(folder, tmp_path, texts, in_pipeline(folder, texts))
    assert architecture(run.path / "model") == architecture(tmp_path / "own")


def test_a_repaired_decoder_keeps_its_class_although_its_last_layer_has_no_bias(tmp_path):
    folder = save_classifier(tmp_path / "own", "llama", tokenizer={"pad_token": "</s>"}, pad_token_id=None)
    rows = reviews(16, 1)
    run = train(folder, tmp_path, target=rows)
    assert not any("backbone only" in note for note in run.results.data.findings)
    assert run.select(rows).results.head == "adapted"
    assert architecture(run.path / "model") == ["LlamaForSequenceClassification"]
    assert_same(in_pipeline(run.path / "model", rows.text, batch_size=4), predicted(run.path, rows.text, tmp_path))


def test_an_ordinary_token_that_pads_is_not_cut_out_of_longer_words(tmp_path):
    folder = save_classifier(tmp_path / "own", "gpt2", tokenizer={"ends": False}, pad_token_id=WORDS.index("the"))
    texts = ["other film", "great", "the plot was awful", "north and the"]
    assert_same(predicted(folder, texts, tmp_path), in_pipeline(folder, texts))


def test_a_single_logit_and_a_config_without_architectures_are_kept(tmp_path):
    one_logit = {"id2label": {0: "LABEL_0"}, "problem_type": "multi_label_classification"}
    folder, texts = save_classifier(tmp_path / "own", **one_logit), reviews(8, 1).text
    remove_from_config(tmp_path / "own", "architectures")
    assert_is_the_control(folder, tmp_path, texts, in_pipeline(folder, texts), class_names=CLASSES)


def test_a_classifier_that_timm_saved_is_the_control(tmp_path):
    import timm

    torch.manual_seed(0)
    model, rows = timm.create_model("test_resnet", num_classes=2), image_rows(8)
    torch.nn.init.normal_(model.fc.weight)
    timm.models.save_for_hf(model, tmp_path / "own", {"label_names": CLASSES}, safe_serialization=True)
    run = train(tmp_path / "own", tmp_path, train=rows)
    remove_from_config(tmp_path / "own", "model_args")  # `pipeline` fails on it.
    assert run.results.has_own_control
    assert_same(*(in_pipeline(one, rows["image"], "image") for one in (run.path / "model", tmp_path / "own")))


def test_long_texts_are_read_whole_by_a_model_that_takes_them(tmp_path):
    tokenizer = {"ends": False, "pad_token": None, "padding_side": "left"}
    folder = save_classifier(
        tmp_path / "own", "gpt2", tokenizer=tokenizer, max_position_embeddings=1024, pad_token_id=None
    )
    texts = ["film " * count + word for count, word in ((600, "great"), (600, "awful"), (900, "north"))]
    assert_same(predicted(folder, texts, tmp_path), expected := in_pipeline(folder, texts))
    assert_is_the_control(folder, tmp_path, texts, expected)


def test_the_audit_gets_the_answers_of_pipeline(tmp_path, monkeypatch):
    folder, seen = save_classifier(tmp_path / "own", "convbert"), {}
    rows = reviews(24)

    def search(train, classes, logits, **others):
        seen["logits"] = logits([(text,) for text in rows.text])
        return find_shortcuts(train, classes, logits, **others)

    monkeypatch.setattr("hf_divbias.prediction.audit.find_shortcuts", search)
    audit(folder, rows)
    assert_same(torch.tensor(seen["logits"]).softmax(1)[:, 1], in_pipeline(folder, rows.text))


def save_adapter(tmp_path, family, classes=2):
    """Return a LoRA adapter on a base model without a head, and the same model merged by hand."""
    import peft

    base = tmp_path / "base"
    transformers.AutoModel.from_pretrained(save_classifier(base, family)).save_pretrained(tmp_path / "bare")
    save_tokenizer(tmp_path / "bare")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "bare", num_labels=classes)
    targets = ["q_lin", "v_lin"] if family == "distilbert" else None
    settings = peft.LoraConfig(task_type="SEQ_CLS", target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(base)
    return tmp_path / "adapter", base


@pytest.mark.parametrize(("family", "classes"), [("distilbert", 3), ("llama", 2)])
def test_an_adapter_is_merged(tmp_path, family, classes):
    (adapter, merged), texts = save_adapter(tmp_path, family, classes), reviews(8, 1).text
    assert_same(predicted(adapter, texts, tmp_path), expected := in_pipeline(merged, texts))
    if family == "llama":
        run = assert_is_the_control(adapter, tmp_path, texts, expected, class_names=CLASSES)
        assert architecture(run.path / "model") == architecture(merged)


def announcement(folder, tmp_path, monkeypatch, **settings):
    """Return what `train` shows first, and stop it before it trains."""
    notes = []
    monkeypatch.setattr("hf_divbias.run.training.logger.info", notes.append)
    monkeypatch.setattr("hf_divbias.storage.folder.RunFolder.claimed", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train(folder, tmp_path, **settings)
    return "\n".join(notes)


def refusal(folder, tmp_path, capsys, command="evaluate"):
    reviews(24).to_csv(file := tmp_path / "rows.csv", index=False)
    words = {"evaluate": [folder, "--test_file", file], "audit": [folder, "--train_file", file]}
    words["train"] = ["--model_name_or_path", folder, "--train_file", file]
    output = [] if command == "evaluate" else ["--output_dir", tmp_path / "out"]
    assert main([command, *map(str, words[command] + output)]) == 2
    return capsys.readouterr().err


def test_without_peft_the_message_says_how_to_load_an_adapter(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(lora, "is_peft_available", lambda: False)
    message = refusal(save_adapter(tmp_path, "bert")[0], tmp_path, capsys)
    assert "pip install peft" in message and "merge_and_unload" in message


@pytest.mark.parametrize(("family", "command"), [("bert", "evaluate"), ("llama", "audit"), ("t5", "train")])
def test_a_missing_tokenizer_is_named(tmp_path, capsys, family, command):
    folder = save_classifier(tmp_path / "own", family)
    for path in (tmp_path / "own").glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer: it lacks tokenizer.json" in refusal(folder, tmp_path, capsys, command)


def test_a_missing_image_processor_is_named(tmp_path, capsys):
    config = transformers.ViTConfig(**SIZES, image_size=16)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "own")
    assert "it lacks preprocessor_config.json" in refusal(tmp_path / "own", tmp_path, capsys)


@pytest.mark.parametrize("kind", ["multi_label_classification", "regression", "SetFit"])
def test_a_head_of_another_kind_is_refused_or_left_out_with_a_note(tmp_path, capsys, monkeypatch, kind):
    folder = save_classifier(tmp_path / "own", problem_type=None if kind == "SetFit" else kind)
    if kind == "SetFit":
        transformers.AutoModel.from_pretrained(folder).save_pretrained(tmp_path / "body")
        save_tokenizer(folder := tmp_path / "body")
        (folder / "modules.json").write_text("[]")
        (folder / "model_head.pkl").write_text("no pickle")
    cause = kind.replace("multi_label_", "multi-label ")
    assert cause in refusal(folder, tmp_path, capsys)
    notes = announcement(folder, tmp_path, monkeypatch)
    assert "backbone only" in notes and cause in notes
    assert MultiHeadModel.from_backbone(folder, labels=CLASSES, num_heads=1).own_head is None


@pytest.mark.parametrize(
    ("names", "settings", "cause"),
    [
        (["LABEL_0"], {}, "--class_names"),
        ([*CLASSES, "other"], {"method": "erm"}, "classes bad, good, other"),
        (CLASSES, {"train": reviews(24).assign(label=[*CLASSES, "other"] * 8)}, "yours are bad, good, other"),
    ],
)
def test_a_note_says_that_the_classes_differ(tmp_path, monkeypatch, names, settings, cause):
    folder = save_classifier(tmp_path / "own", id2label=dict(enumerate(names)))
    notes = announcement(folder, tmp_path, monkeypatch, **settings)
    assert "backbone only" in notes and cause in notes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pooling": "mean"}, "--pooling mean"),
        ({"method": "diverse", "head_hidden_sizes": [4]}, "--head_hidden_sizes"),
        ({"method": "diverse", "backbone_training": "joint"}, "--backbone_training joint"),
        ({"method": "erm", "backbone_training": "frozen"}, "--method erm fits a new head"),
        ({"method": "erm", "backbone_training": "joint"}, "trains the model's weights further"),
    ],
)
def test_a_note_names_the_setting_under_which_the_head_is_not_kept(tmp_path, monkeypatch, settings, cause):
    assert cause in announcement(save_classifier(tmp_path / "own"), tmp_path, monkeypatch, **settings)


def test_no_progress_bar_is_written_to_a_log(tmp_path, capsys):
    predicted(save_classifier(tmp_path / "own"), reviews(8).text, tmp_path)
    assert "row/s" not in capsys.readouterr().err
