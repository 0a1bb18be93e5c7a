import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForSequenceClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from hf_divbias import IRMConfig, IRMTrainer
from hf_divbias.data.columns import Categories
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.training import inferred, penalised_layer
from hf_divbias.training.held_out import even_sample
from tests.objectives import reference
from tests.tiny import CLASSES, curve, image_rows, text_rows

QUIET = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
PLAIN_STEPS = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


@pytest.fixture
def make(models, tmp_path):
    """Return an IRMTrainer on tokenized rows, as someone who swaps it in for Trainer would have."""
    tokenizer = load_processor(models("bert"))

    def trainer(rows=None, wrap=lambda model: model, given=None, **settings):
        set_seed(0)
        model = wrap(AutoModelForSequenceClassification.from_pretrained(models("bert")))
        rows = (text_rows(24) if rows is None else rows).map(lambda row: tokenizer(row["text"]))
        args = IRMConfig(tmp_path, **QUIET | {"max_steps": 4} | settings)
        given = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer} | (given or {})
        return IRMTrainer(model=model, args=args, **given)

    return trainer


@pytest.mark.parametrize("divide", [True, False])
@pytest.mark.parametrize("form", ["per_class", "scalar", "unbiased"])
def test_an_update_is_that_of_a_forward_pass_and_double_backward_for_each_environment(make, form, divide):
    settings = {"penalty_weight": 5, "penalty_warmup_steps": 0, "divide_by_penalty_weight": divide}
    trainer, twin = (make(max_steps=1, penalty_form=form, **settings, **PLAIN_STEPS) for _ in range(2))
    batch = next(iter(twin.get_train_dataloader()))
    places, labels = batch.pop("strata"), batch.pop("labels")
    assert places.tolist() == [0, 1] * 4
    for place in (0, 1):
        logits = twin.model(**{name: value[places == place] for name, value in batch.items()}).logits
        truth = labels[places == place]
        loss = torch.nn.functional.cross_entropy(logits, truth) + 5 * reference.irm(logits, truth, form)
        (loss / 2 / (5 if divide else 1)).backward()
    passes = []
    trainer.model.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    assert len(passes) == 1
    for found, start in zip(trainer.model.parameters(), twin.model.parameters(), strict=True):
        torch.testing.assert_close(found, start - 0.1 * start.grad)


def test_without_a_penalty_it_is_the_stock_trainer(make, tmp_path):
    settings = {"per_device_train_batch_size": 24, "max_steps": 3, "learning_rate": 1e-2}
    ours, twin = make(penalty_weight=0, **settings), make()
    ours.train()
    args = TrainingArguments(tmp_path, **QUIET, **settings)
    stock = Trainer(twin.model, args, train_dataset=twin.train_dataset, processing_class=twin.processing_class)
    stock.train()
    assert curve(ours.state.log_history) == pytest.approx(curve(stock.state.log_history), rel=1e-4)


def test_the_warm_up_counts_optimiser_steps_and_every_term_is_logged(make):
    trainer = make(penalty_weight=50, penalty_warmup_steps=2, gradient_accumulation_steps=3)
    trainer.train()
    assert curve(trainer.state.log_history, "penalty_weight") == [1, 1, 50, 50]
    for entry in trainer.state.log_history[:4]:
        weight = entry["penalty_weight"]
        assert entry["loss"] == pytest.approx((entry["risk"] + weight * entry["penalty"]) / weight, rel=1e-4)
        for term in ("risk", "penalty"):
            assert entry[term] == pytest.approx((entry[f"{term}/large"] + entry[f"{term}/small"]) / 2, rel=1e-4)


@pytest.mark.parametrize(("reset", "steps"), [(True, 1), (False, 4)])
def test_resetting_the_optimiser_at_the_switch(make, reset, steps):
    trainer = make(penalty_warmup_steps=3, reset_optimizer_at_switch=reset)
    trainer.train()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {steps}


@pytest.mark.parametrize("freeze", [True, False])
def test_images_with_a_transform_and_a_collator_of_the_users_own(models, tmp_path, freeze):
    model, processor = load_classifier(models("timm"), CLASSES)[0], load_processor(models("timm"))
    rows = image_rows(12).with_transform(lambda b: {"pixels": processor(b["image"])["pixel_values"], "y": b["label"]})

    def collate(batch):
        return {
            "pixel_values": torch.stack([r["pixels"] for r in batch]),
            "labels": torch.tensor([r["y"] for r in batch]),
        }

    args = IRMConfig(tmp_path, max_steps=2, freeze_batch_norm=freeze, remove_unused_columns=False, **QUIET)
    trainer = IRMTrainer(model, args, collate, rows)
    trainer.train()
    assert "risk/1" in trainer.state.log_history[0]
    assert bool(model.timm_model.bn1.running_mean.any()) != freeze


def test_a_plain_list_with_a_named_environment_column(make):
    rows = make().train_dataset.rename_column("environment", "site").to_list()
    trainer = make(given={"train_dataset": rows}, environment_column="site")
    trainer.train()
    assert "penalty/small" in trainer.state.log_history[0]


def test_peft_trains_the_adapters_and_exports_a_stock_model(make, tmp_path):
    trainer = make(wrap=lambda m: get_peft_model(m, LoraConfig(task_type="SEQ_CLS", r=2)), learning_rate=1e-2)
    trainer.train()
    assert all(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    trainer.export().save_pretrained(tmp_path / "out")
    inputs = trainer.processing_class(["great film"], return_tensors="pt")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded(**inputs).logits, trainer.model.eval()(**inputs).logits, atol=1e-5, rtol=1e-4)


def test_evaluation_runs_compute_metrics_and_reports_each_environment(make):
    trainer = make(given={"compute_metrics": lambda found: {"rows": len(found.predictions)}})
    output = trainer.predict(trainer.eval_dataset)
    right = output.predictions.argmax(1) == output.label_ids
    small = np.array(trainer.eval_dataset["environment"][:]) == "small"
    metrics = trainer.evaluate()
    assert metrics["eval_rows"] == 24
    assert all(isinstance(value, int | float) for value in metrics.values())
    assert metrics["eval_accuracy/small"] == pytest.approx(right[small].mean())
    assert trainer.predict(trainer.eval_dataset.remove_columns(["label", "environment"])).predictions.shape == (24, 2)


def test_early_stopping_cuts_both_phases_and_returns_the_last_good_weights(make):
    """The validation labels are flipped, so every round after the first overfits."""
    seen = {}

    class Spy(TrainerCallback):
        def on_evaluate(self, args, state, control, model, **_):
            seen[state.global_step] = model.classifier.weight.clone()

    rows = make().train_dataset
    given = {"eval_dataset": rows.map(lambda row: {"label": 1 - row["label"]}), "callbacks": [Spy()]}
    stopping = {"early_stopping": "strict", "early_stopping_patience": 2, "penalty_warmup_steps": 50}
    stopping |= {"penalty_weight": 0.02, "penalty_warmup_weight": 0.01}
    trainer = make(given=given, max_steps=100, per_device_train_batch_size=32, **stopping, **PLAIN_STEPS)
    trainer.train()
    assert (trainer.switch_step, trainer.state.global_step) == (3, 5)
    assert curve(trainer.state.log_history, "penalty_weight") == [0.01] * 3 + [0.02] * 2
    assert torch.equal(trainer.model.classifier.weight, seen[1])


CONTEST = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
CONTEST |= {"load_best_model_at_end": True, "metric_for_best_model": "youth", "max_steps": 9}


def contest(make, **settings):
    """Train with a metric by which the earliest checkpoint is the best."""
    youth = iter(range(0, -99, -1))
    given = {"compute_metrics": lambda _: {"youth": next(youth)}, "callbacks": [EarlyStoppingCallback(2)]}
    trainer = make(given=given, **CONTEST | PLAIN_STEPS | settings)
    trainer.train()
    return trainer


def test_checkpoints_of_the_warm_up_neither_win_nor_stop_training(make, tmp_path):
    trainer = contest(make, penalty_warmup_steps=4)
    assert (trainer.state.best_global_step, trainer.state.global_step) == (5, 7)
    best = load_file(tmp_path / "checkpoint-5/model.safetensors")
    assert torch.equal(trainer.model.classifier.weight, best["classifier.weight"])


def test_by_default_each_checkpoint_has_the_penalised_layer_and_training_stays_plain(make, tmp_path):
    rows = uneven_rows(120)
    trainer = contest(make, rows=rows)
    best, last = (load_file(tmp_path / f"checkpoint-{step}/model.safetensors") for step in (1, 3))
    assert torch.equal(trainer.model.classifier.weight, best["classifier.weight"])
    for steps, stored in ((3, last), (1, best)):
        plain = make(rows, penalty_weight=0, environment_column="environment", max_steps=steps, **PLAIN_STEPS)
        plain.train()
        differing = {name for name, value in plain.model.state_dict().items() if not torch.equal(value, stored[name])}
        assert differing == {"classifier.weight", "classifier.bias"}
    with trainer.plain_twin():
        torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("column", "problem"), [("environment", None), ("auto", None), ("auto", "none found")])
def test_a_resumed_run_goes_on_from_the_plain_layer_and_the_same_environments(
    make, tmp_path, monkeypatch, column, problem
):
    monkeypatch.setattr(inferred, "find_problem", lambda *_: problem)
    rows = text_rows(40).map(lambda row, n: {"label": row["label"] ^ (n < 8)}, with_indices=True)
    settings = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01, "environment_column": column}
    whole, resumed = make(rows, **settings), make(rows, **settings)
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert resumed.inference_problem == whole.inference_problem
    assert (resumed.inferred is not None) == (column == "auto" and not problem)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


def test_batches_hold_each_class_of_each_inferred_environment_equally_often(make):
    trainer = make(environment_column="auto", penalty_layers="all")
    labels = np.array(trainer.train_dataset["label"][:])
    trainer.inferred = Categories(
        np.where(np.arange(24) == labels.argmax(), 1, (1 - labels) * (np.arange(24) > 6)), "ab"
    )
    batch = next(iter(trainer.get_train_dataloader()))
    assert (2 * batch["labels"] + batch["strata"]).bincount().tolist() == [2] * 4


def test_a_model_that_does_not_end_in_a_linear_layer_takes_the_penalty_on_all_layers(make):
    def squashed(model):
        model.classifier = torch.nn.Sequential(model.classifier, torch.nn.Softplus())
        return model

    trainer = make(wrap=squashed)
    trainer.train()
    assert curve(trainer.state.log_history, "penalty_weight") == [1, 1, 100, 100]
    with pytest.raises(UserError, match="one linear layer"):
        make(wrap=squashed, penalty_layers="last")


@pytest.mark.parametrize("kind", ["gpt2", "roberta"])
def test_the_last_layer_is_found_without_a_bias_and_inside_a_head(models, tmp_path, kind):
    model, rows = load_classifier(models(kind), CLASSES)[0], text_rows(24)
    args = IRMConfig(tmp_path, max_steps=1, **QUIET)
    trainer = IRMTrainer(model, args, train_dataset=rows, processing_class=load_processor(models(kind)))
    trainer.train()
    layer = trainer.last.layer
    expected = layer.linear(torch.tensor(layer.features(rows, np.arange(24))))
    torch.testing.assert_close(torch.tensor(trainer.data.values(rows, "train")), expected, atol=1e-4, rtol=1e-4)


def test_labels_in_words_need_a_model_that_names_its_classes(make):
    rows = text_rows(6).remove_columns("label").add_column("label", ["billing", "login"] * 3)
    with pytest.raises(UserError, match="id2label"):
        make(given={"train_dataset": rows}).train()


def test_rows_labelled_minus_one_are_left_out_and_counted(make, caplog):
    rows = text_rows(24).map(lambda row, index: {"label": -1 if index < 3 else row["label"]}, with_indices=True)
    trainer = make(rows)
    trainer.train()
    assert len(trainer.train_dataset) == 21
    assert "Left out 3 of the 24 rows of train" in caplog.text


@pytest.mark.parametrize(
    ("sites", "settings", "message"),
    [
        (["a"] * 6, {}, "two or more environments"),
        (["a", "b", None, "a", " ", "b"], {}, "no value in 2 rows of train, first in row 2"),
        ([0, 1, 2] * 2, {"per_device_train_batch_size": 2}, "to 3 or more"),
        (
            [0, 1, 2] * 2,
            {"per_device_train_batch_size": 5, "penalty_form": "unbiased", "penalty_layers": "all"},
            "to 6 or more",
        ),
        ([0, 1] * 3, {"environment_column": "enviroment"}, "Did you mean 'environment'"),
        ([0, 1] * 3, {"sampling": "shuffled", "penalty_layers": "all"}, "every environment in every batch"),
    ],
)
def test_bad_environments_are_refused_before_training(make, sites, settings, message):
    with pytest.raises(UserError, match=message):
        make(text_rows(6).remove_columns("environment").add_column("environment", sites), **settings)


def uneven_rows(count):
    """Rows whose environments differ, so that the penalty changes the layer."""
    return text_rows(count).map(lambda row: {"label": row["label"] if row["environment"] == "large" else 0})


def test_held_out_rows_are_in_no_batch_and_are_all_that_the_layer_is_fitted_to(make, monkeypatch, tmp_path):
    fitted = []
    monkeypatch.setattr(
        penalised_layer, "fit_invariant", lambda rows, _, __, plain, *rest: (fitted.append(rows), (plain, 1.0))[1]
    )
    monkeypatch.setattr(penalised_layer, "fit_on_main_components", penalised_layer.fit_invariant)
    settings = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    trainer = make(text_rows(40), penalty_held_out=0.25, **settings)
    trainer.train()
    held = np.flatnonzero(trainer.held_out)
    assert len(held) == 10 and {*trainer._epoch_keeper.sampler} == {*range(40)} - {*held}
    np.testing.assert_allclose(fitted[-1], trainer.last.layer.features(trainer.train_dataset, held), atol=1e-6)
    assert trainer.card_facts().settings["penalty_held_out"] == 0.25
    resumed = make(text_rows(40), **settings)
    resumed.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)
    (tmp_path / "checkpoint-2/held_out.safetensors").unlink()  # As an earlier release wrote it.
    earlier = make(text_rows(40), penalty_held_out=0.25, **settings)
    earlier.train(str(tmp_path / "checkpoint-2"))
    assert earlier.held_out is None and len(fitted[-1]) == 40


def test_by_default_rows_are_held_out_if_there_are_enough_and_training_would_repeat_them(make):
    def held(rows, **settings):
        trainer = make(given={"train_dataset": rows}, **{"max_steps": -1} | settings)
        trainer.study_rows(None)
        return 0 if trainer.held_out is None else trainer.held_out.sum()

    rows = Dataset.from_dict({"input_ids": [[1]] * 1000, "label": [0, 1] * 500, "environment": [*"aabb"] * 250})
    assert held(rows) == held(rows, max_steps=250) == 200
    assert held(rows, num_train_epochs=1) == held(rows, max_steps=249) == held(rows, penalty_held_out=0) == 0
    assert held(rows.select(range(900))) == held(rows, penalty_layers="all") == 0
    assert held(rows.map(lambda row, n: {"label": int(n < 20)}, with_indices=True)) == 0
    with pytest.raises(UserError, match="fewer than 2 of some class"):
        held(rows, penalty_held_out=0.001)


def test_a_small_stratum_gives_half_of_its_rows_and_a_large_one_its_classes_in_proportion():
    strata, labels = np.repeat([0, 0, 1], [600, 200, 20]), np.repeat([0, 1, 0], [600, 200, 20])
    mask = even_sample(strata, labels, 110, seed=0)
    assert np.bincount((2 * strata + labels)[mask]).tolist() == [75, 25, 10]


def test_evaluate_scores_the_control_beside_the_penalised_model(make):
    rows, given = uneven_rows(120), {"compute_metrics": lambda found: {"spread": float(found.predictions.std())}}
    trainer, plain = (
        make(rows, given=given, penalty_weight=weight, environment_column="environment") for weight in (None, 0)
    )
    assert "eval_control_accuracy" not in trainer.evaluate()
    trainer.train(), plain.train()
    found, wanted = trainer.evaluate(), plain.evaluate()
    for name in ("accuracy", "worst_group_accuracy", "accuracy/small", "loss", "spread"):
        assert found[f"eval_control_{name}"] == pytest.approx(wanted[f"eval_{name}"])
    assert found["eval_loss"] != found["eval_control_loss"] and "eval_control_accuracy" not in wanted
    assert trainer.evaluate()["eval_loss"] == found["eval_loss"]
