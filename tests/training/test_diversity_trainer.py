from dataclasses import fields

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import HfArgumentParser, pipeline, set_seed

from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_processor
from tests.objectives import reference
from tests.tiny import CLASSES, curve, text_rows


@pytest.fixture
def make(models, tmp_path):
    def trainer(rows=None, wrap=lambda model: model, given=None, hidden=(), heads=3, **settings):
        set_seed(0)
        model = MultiHeadModel.from_backbone(models("bert"), labels=CLASSES, num_heads=heads, head_hidden_sizes=hidden)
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
    terms = {"diversity_weight": 7, "regulariser": "feature_gradient_l2", "regulariser_weight": 3}
    trainer = make(hidden=[5], max_steps=1, learning_rate=0, per_device_train_batch_size=24, **terms)
    trainer.train()
    rows, bank = trainer.train_dataset, trainer.model.bank
    features = trainer.model.encode(**trainer.processing_class(rows["text"][:], padding=True, return_tensors="pt"))
    features = features - features.mean(0)
    heads = [[(w[i], b[i]) for w, b in zip(bank.weights, bank.biases, strict=True)] for i in (1, 2, 3)]
    features = features / features.square().mean().sqrt()
    penalty, logits = reference.diversity(heads, features)
    further = reference.regulariser(heads, features, "margin", "feature_gradient_l2")
    risk = sum(torch.nn.functional.cross_entropy(z, torch.tensor(rows["label"][:])) for z in logits) / 3
    logged = trainer.state.log_history[0]
    assert (logged["risk"], logged["penalty"]) == pytest.approx((risk.item(), penalty.item()), rel=1e-4)
    assert logged["loss"] == pytest.approx(
        (risk + 7 * penalty + 3 * further).item() + logged["control_risk"] / 3, rel=1e-4
    )
    assert logged["regulariser"] == pytest.approx(further.item(), rel=1e-4)


@pytest.mark.parametrize(
    "term", [{"diversity_weight": 50}, {"regulariser": "gradient_l1", "regulariser_weight": 50}, {"head_dropout": 0.5}]
)
def test_a_penalty_moves_the_diverse_heads_and_never_the_control(make, term):
    plain, pushed = make(diversity_weight=0), make(**{"diversity_weight": 0} | term)
    plain.train()
    pushed.train()
    first, second = (trainer.model.bank.weights[0] for trainer in (plain, pushed))
    assert torch.equal(first[0], second[0])
    assert not any(torch.allclose(first[head], second[head]) for head in (1, 2, 3))


@pytest.mark.parametrize(("kind", "moves"), [("frozen", False), ("first", True), ("joint", True)])
def test_backbone_training(make, kind, moves):
    trainer = make(
        backbone_training=kind, backbone_max_steps=2, backbone_learning_rate=1e-4, learning_rate=0.1, refit=False
    )
    layer = trainer.model.backbone.bert.pooler.dense
    before = layer.weight.clone()
    trainer.train()
    change = (layer.weight - before).abs().max()
    assert (change > 0) == moves
    assert change < 1e-3
    assert trainer.model.bank.centre.any()
    assert trainer.data.cached == (kind != "joint")


@pytest.mark.parametrize("kind", ["frozen", "joint"])
def test_tokenized_rows_train_as_raw_ones_do(make, kind):
    raw = make(backbone_training=kind)
    raw.train()
    tokenized = make(text_rows(24).map(lambda row: raw.processing_class(row["text"])), backbone_training=kind)
    tokenized.train()
    assert curve(tokenized.state.log_history) == pytest.approx(curve(raw.state.log_history), rel=1e-4)


def test_select_takes_the_head_that_fits_the_rows_and_exports_it(make, tmp_path):
    trainer = make(given={"target_dataset": text_rows(40, 1).remove_columns("label")}, diversity_weight=1)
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
    assert "40 labels" in (tmp_path / "model" / "README.md").read_text()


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


def test_the_default_length_follows_the_rows_and_gives_way_to_epochs(make):
    assert [make(text_rows(rows), max_steps=-1).args.max_steps for rows in (24, 400, 2000)] == [600, 1000, 3000]
    assert make(max_steps=-1, num_train_epochs=2).args.max_steps == -1


def test_each_rung_of_the_ladder_trains_as_it_would_alone(make):
    ladder = make(heads=16, adam_epsilon=1e-12)
    start = ladder.model.bank.weights[0].detach().clone(), ladder.model.bank.biases[0].detach().clone()
    ladder.train()
    assert [one.weight for one in list(ladder.pool.provenance.values())[1:17]] == [1] * 8 + [5] * 8
    for weight, places in ((1, range(1, 9)), (5, range(9, 17))):
        alone = make(heads=8, diversity_weight=weight, adam_epsilon=1e-12)
        alone.model.bank.weights[0].data[1:], alone.model.bank.biases[0].data[1:] = (part[places] for part in start)
        alone.train()
        torch.testing.assert_close(alone.model.bank.weights[0][1:], ladder.model.bank.weights[0][places])


def test_the_default_pool_in_python_and_the_saved_model_holds_all_of_it(make, tmp_path):
    trainer = make(given={"target_dataset": text_rows(40, 1, True).remove_columns("label")}, max_steps=30)
    trainer.train()
    chosen = trainer.select(text_rows(30, 2, True))
    kinds = {one.kind for one in trainer.pool.provenance.values()}
    assert kinds >= {"plain", "diverse", "target", "adapted"}
    trainer.save_model(tmp_path / "all")
    loaded, inputs = MultiHeadModel.from_pretrained(tmp_path / "all"), trainer.processing_class(["great film"])
    inputs = inputs.convert_to_tensors("pt")
    assert loaded.head_ids == list(trainer.pool.provenance)
    torch.testing.assert_close(loaded(**inputs).logits, chosen.model(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_transformers_own_parser_reads_the_config(monkeypatch):
    for field in fields(DiversityConfig):
        monkeypatch.setattr(field, "type", field.type)  # The parser rewrites them.
    parser = HfArgumentParser(DiversityConfig)
    (usual,), (published,) = (parser.parse_args_into_dataclasses(words) for words in ([], ["--diversity_weight=2"]))
    assert (usual.diversity_weight, usual.refit, usual.selection_rule) == ("auto", None, "adapt")
    assert (published.diversity_weight, published.refit, published.selection_rule) == (2, None, "accuracy")
