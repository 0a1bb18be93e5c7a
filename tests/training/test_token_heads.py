import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    PrinterCallback,
)

from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
from hf_divbias.errors import UserError
from hf_divbias.features import tokens
from hf_divbias.heads.control import fit_control
from hf_divbias.models.checkpoints import load_processor
from hf_divbias.models.encoder import EncoderConfig
from hf_divbias.models.stock_attention import attention_classifier
from hf_divbias.training import stock_head
from tests import tiny


def make(name, folder, rows, hidden=(), **settings):
    model = MultiHeadModel.from_backbone(
        name, labels=tiny.CLASSES, num_heads=3, head_hidden_sizes=hidden, pixel_shape=(1, 8, 8)
    )
    defaults = {"diversity_weight": 1, "max_steps": 20, "save_strategy": "no", "learning_rate": 0.05}
    args = DiversityConfig(str(folder), diversity_space="tokens", disable_tqdm=True, **defaults | settings)
    processor = load_processor(name) if name else None
    trainer = DiversityTrainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=processor)
    trainer.remove_callback(PrinterCallback)
    return trainer


@pytest.mark.parametrize(
    ("kind", "layer", "stock"),
    [
        ("sentence", -1, "BertForSequenceClassification"),
        ("distilbert", 0, "DistilBertForSequenceClassification"),
        ("vit", -1, "ViTForImageClassification"),
        ("dinov2", -2, "Dinov2ForImageClassification"),
        ("timm", -3, "OneHeadModel"),
    ],
)
def test_an_exported_head_gives_the_logits_that_it_was_trained_to(models, tmp_path, kind, layer, stock):
    is_text = "Sequence" in stock
    rows = tiny.text_rows(24) if is_text else tiny.image_rows(12)
    trainer = make(models(kind), tmp_path, rows, token_layer=layer)
    trainer.train()
    records = trainer.data.token_store().tokens(trainer.data.rows(rows), "train")
    trained = trainer.model(**tokens.token_batch(records, range(len(rows)))).head_logits[:, 1].detach()
    trainer.model.config.selected_head = "diverse-2"
    trainer.export().save_pretrained(tmp_path / "model")
    loader = AutoModelForSequenceClassification if is_text else AutoModelForImageClassification
    loaded = loader.from_pretrained(tmp_path / "model", trust_remote_code=stock == "OneHeadModel")
    assert type(loaded).__name__ == stock
    logits = loaded(**trainer.data.rows(rows).inputs(range(len(rows)))).logits
    assert trained.std(0).min() > 0.3
    torch.testing.assert_close(logits, trained, rtol=0, atol=0.005 * float(trained.abs().max()))  # A float16 cache.
    assert type(trainer.model.single_head("control")).__name__ != "OneHeadModel"


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "distilbert"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wide_head_that_points_at_one_token_is_exported_faithfully(kind, dtype):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=8, hidden_size=384, num_hidden_layers=1, num_attention_heads=2)
    backbone, ids = AutoModel.from_config(config).eval(), torch.tensor([[2, 3, 4], [5, 6, 7]])
    tokens = torch.nn.functional.layer_norm(backbone(ids).last_hidden_state.detach(), (384,))
    query, weight = tokens[0, 1], torch.stack([tokens[0, 1], -tokens[0, 1]]) / 32
    heads = {"heads": 1, "classes": 2, "width": 384, "layer": -1}
    exported = attention_classifier(backbone, EncoderConfig(token_heads=heads), query, weight, torch.zeros(2))
    wanted = ((tokens @ query).softmax(1)[..., None] * tokens).sum(1) @ weight.T
    assert wanted[0, 0] > 11.9
    torch.testing.assert_close(exported.eval().to(dtype)(ids).logits.float(), wanted, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("prepared", [False, True])
def test_select_distils_a_head_that_fits_no_stock_class(models, tmp_path, monkeypatch, prepared):
    monkeypatch.setattr(stock_head, "_AGREED", 2)  # On these images a new last layer would agree in full.
    monkeypatch.setattr(stock_head, "_ROUNDS", 1)
    rows, labelled, processor = tiny.image_rows(24), tiny.image_rows(12, 1), load_processor(models("timm"))
    target = labelled.remove_columns("label")
    inputs = processor(list(labelled["image"]), return_tensors="pt")
    if prepared:
        rows, labelled = (
            [{"pixel_values": processor(row["image"])["pixel_values"][0], "labels": row["label"]} for row in own]
            for own in (rows, labelled)
        )
    trainer = make(models("timm"), tmp_path, rows, token_layer=-3)
    trainer.target_dataset = None if prepared else target
    trainer.train()
    [(weight, bias)] = trainer.model.head("control")
    trainer.model.bank.set_head(0, [(-weight, -bias)])  # So that a token head wins.
    assert type(trainer.select(labelled, fine_tune=False).model).__name__ == "OneHeadModel"
    chosen = trainer.select(labelled)
    assert chosen.head.startswith("diverse-") and trainer.choice.distilled == 1
    trainer.export().save_pretrained(tmp_path / "model")
    loaded = AutoModelForImageClassification.from_pretrained(tmp_path / "model")
    assert loaded(**inputs).logits.argmax(1).tolist() == [0, 1] * 6
    assert "distilled" in (tmp_path / "model/README.md").read_text()
    trainer.train()
    assert type(trainer.export().model).__name__ == "OneHeadModel"


def test_the_penalty_sends_heads_to_other_words_and_leaves_the_control_alone(models, tmp_path):
    rows, overlaps = tiny.text_rows(60), {}
    for weight in (1e-9, 3):
        trainer = make(models("bert"), tmp_path, rows, diversity_weight=weight, max_steps=60, logging_steps=10)
        trainer.train()
        overlaps[weight] = tiny.curve(trainer.state.log_history, "penalty")[-1]
    assert overlaps[3] < overlaps[1e-9] / 3
    features = trainer.data.features(rows, "train")
    plain = fit_control(features[:, : trainer.model.config.pooled_features], np.array(rows["label"]), 2)[0]
    np.testing.assert_allclose(trainer.pool.logits_of_rows("control", features), plain(features[:, :16]), atol=0.01)


def test_on_raw_pixels_a_head_finds_a_weak_cue_wherever_it_lies(tmp_path):
    def rows(count, shifted):
        """Two of the four patches show the class: one by its brightness, unless shifted, and one by its stripes."""
        labels, patches = torch.arange(count) % 2, 0.1 * torch.rand(count, 4, 4, 4)
        patches[:, 0] += 0.6 + 0.3 * (torch.randint(2, (count,)) if shifted else labels).view(-1, 1, 1)
        stripes = 0.3 * (torch.arange(4) % 2).expand(4, 4)
        patches[:, 1] += torch.stack([stripes, stripes.T])[labels ^ (torch.rand(count) < 0.15)]
        patches = torch.stack([one[torch.randperm(4)] for one in patches])
        images = patches.view(count, 2, 2, 4, 4).transpose(2, 3).reshape(count, 1, 8, 8)
        return [{"pixel_values": image, "labels": int(label)} for image, label in zip(images, labels, strict=True)]

    torch.manual_seed(0)
    train, test, best = rows(400, False), rows(200, True), {}
    for weight in (0, 3):
        trainer = make(None, tmp_path, train, diversity_weight=weight, max_steps=150, learning_rate=0.02)
        trainer.train()
        best[weight] = (trainer.pool.predict(trainer.data.features(test, "test")).heads[1:] == np.arange(200) % 2).mean(
            1
        )
    assert best[0].max() < 0.65 and best[3].max() > 0.78


def test_resuming_gives_the_same_heads(models, tmp_path):
    rows, how = tiny.text_rows(24), {"save_strategy": "steps", "save_steps": 10, "eval_strategy": "steps"}
    whole, resumed = (make(models("bert"), tmp_path, rows, eval_steps=10, **how) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-10"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert len({entry["eval_loss"] for entry in whole.state.log_history if "eval_loss" in entry}) == 2
    whole.train()  # As in any Trainer, a second call goes on from the trained weights.
    assert whole.model.token_heads.weight.norm() > resumed.model.token_heads.weight.norm()


def test_the_token_cache_is_bounded(models, tmp_path, cache, monkeypatch, caplog):
    monkeypatch.setattr(tokens, "MOST_SPLIT_BYTES", 10_000)
    monkeypatch.setattr(tokens, "MOST_CACHE_BYTES", 25_000)
    for seed in range(3):
        rows = tiny.text_rows(60, seed)
        trainer = make(models("bert"), tmp_path, rows, max_steps=2)
        trainer.train()
    sizes = [path.stat().st_size for path in (cache / "tokens").glob("*.tokens")]
    assert len(sizes) == 2 and max(sizes) <= 10_000
    assert "of the 60 training rows" in caplog.text
    encoded = trainer.model.eval().encode(**trainer.data.rows(rows).inputs(range(60))).detach()
    torch.testing.assert_close(torch.tensor(trainer.data.features(rows, "train")), encoded)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token_layer": 9}, "fewer layers"),
        ({"hidden": [4]}, "are linear"),
        ({"backbone_training": "joint"}, "cannot be used with backbone_training joint"),
        ({"regulariser": "jacobian"}, "cannot be used with regulariser"),
    ],
)
def test_settings_that_do_not_suit_tokens_are_refused_before_training(models, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        make(models("bert"), tmp_path, tiny.text_rows(8), **settings)
