import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import pipeline, set_seed

from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
from hf_divbias.errors import UserError
from hf_divbias.models.backbones import load_processor
from tests.objectives import reference
from tests.tiny import CLASSES, curve, text_rows


@pytest.fixture
def make(models, tmp_path):
    def trainer(rows=None, wrap=lambda model: model, given=None, hidden=(), **settings):
        set_seed(0)
        model = MultiHeadModel.from_backbone(models("bert"), labels=CLASSES, num_heads=3, head_hidden_sizes=hidden)
        usual = {"max_steps": 4, "logging_steps": 1, "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
        return DiversityTrainer(
            model=wrap(model),
            args=DiversityConfig(tmp_path / "out", **usual | {"per_device_train_batch_size": 8} | settings),
            train_dataset=text_rows(24) if rows is None else rows,
            processing_class=load_processor(models("bert")),
            **given or {},
        )

    return trainer


def test_the_logged_terms_are_those_of_the_literal_loss_on_standardised_features(make):
    trainer = make(hidden=[5], max_steps=1, learning_rate=0, per_device_train_batch_size=24, diversity_weight=7)
    trainer.train()
    rows, bank = trainer.train_dataset, trainer.model.bank
    features = trainer.model.encode(**trainer.processing_class(rows["text"][:], padding=True, return_tensors="pt"))
    features = features - features.mean(0)
    heads = [[(w[i], b[i]) for w, b in zip(bank.weights, bank.biases, strict=True)] for i in (1, 2, 3)]
    penalty, logits = reference.diversity(heads, features / features.square().mean().sqrt())
    risk = sum(torch.nn.functional.cross_entropy(z, torch.tensor(rows["label"][:])) for z in logits) / 3
    logged = trainer.state.log_history[0]
    assert (logged["risk"], logged["penalty"]) == pytest.approx((risk.item(), penalty.item()), rel=1e-4)
    assert logged["loss"] == pytest.approx((risk + 7 * penalty).item() + logged["control_risk"] / 3, rel=1e-4)


def test_the_penalty_moves_the_diverse_heads_and_never_the_control(make):
    plain, pushed = (make(diversity_weight=weight) for weight in (0, 50))
    plain.train()
    pushed.train()
    first, second = (trainer.model.bank.weights[0] for trainer in (plain, pushed))
    assert torch.equal(first[0], second[0])
    assert not any(torch.allclose(first[head], second[head]) for head in (1, 2, 3))


@pytest.mark.parametrize(("kind", "moves"), [("frozen", False), ("first", True), ("joint", True)])
def test_backbone_training(make, kind, moves):
    trainer = make(backbone_training=kind, backbone_max_steps=2, backbone_learning_rate=1e-4, learning_rate=0.1)
    layer = trainer.model.backbone.bert.pooler.dense
    before = layer.weight.clone()
    trainer.train()
    change = (layer.weight - before).abs().max()
    assert (change > 0) == moves
    assert change < 1e-3
    assert trainer.model.bank.centre.any()
    assert (trainer.feed.store is not None) == (kind != "joint")


@pytest.mark.parametrize("kind", ["frozen", "joint"])
def test_tokenized_rows_train_as_raw_ones_do(make, kind):
    raw = make(backbone_training=kind)
    raw.train()
    tokenized = make(text_rows(24).map(lambda row: raw.processing_class(row["text"])), backbone_training=kind)
    tokenized.train()
    assert curve(tokenized.state.log_history) == pytest.approx(curve(raw.state.log_history), rel=1e-4)


def test_select_takes_the_head_that_fits_the_rows_and_exports_it(make, tmp_path):
    trainer = make(given={"target_dataset": text_rows(40, 1).remove_columns("label")})
    trainer.train()
    rows = text_rows(40, 1)
    inputs = trainer.processing_class(rows["text"][:], padding=True, return_tensors="pt")
    votes = trainer.model(**inputs).head_logits.argmax(-1)
    names = [CLASSES[vote] for vote in votes[:, 2]]
    chosen = trainer.select(rows.remove_columns("label").add_column("label", names))
    assert chosen.head == "diverse-2"
    assert trainer.target_agreement()["diverse-2"] == pytest.approx((votes[:, 2] == votes[:, 0]).float().mean())
    assert trainer.predict(rows).predictions.argmax(1).tolist() == votes[:, 2].tolist()
    chosen.save_pretrained(tmp_path / "model")
    assert [row["label"] for row in pipeline("text-classification", str(tmp_path / "model"))(rows["text"][:])] == names
    assert "40 labelled selection rows" in (tmp_path / "model" / "README.md").read_text()


def test_compute_metrics_gets_plain_logits(make):
    given = {"eval_dataset": text_rows(9, 1), "compute_metrics": lambda found: {"size": found.predictions.size}}
    trainer = make(given=given, eval_strategy="steps", eval_steps=2)
    trainer.train()
    assert [entry["eval_size"] for entry in trainer.state.log_history if "eval_size" in entry] == [18, 18]


def test_peft_adapters_train_under_the_heads(make, tmp_path):
    def lora(**options):
        return lambda model: get_peft_model(model, LoraConfig(r=2, target_modules=["query"], **options))

    trainer = make(wrap=lora(modules_to_save=["bank"]), backbone_training="joint", backbone_learning_rate=1e-2)
    trainer.train()
    assert all(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    chosen = trainer.select(text_rows(8, 1))
    inputs = trainer.processing_class(["great film"], return_tensors="pt")
    torch.testing.assert_close(chosen.model(**inputs).logits, trainer.model(**inputs).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="modules_to_save"):
        make(wrap=lora(), backbone_training="joint")


def test_the_default_length_gives_way_to_epochs():
    assert DiversityConfig("out").max_steps == 2000
    assert DiversityConfig("out", num_train_epochs=2).max_steps == -1
