"""What other hardware and systems do differently, imitated on one CPU."""

import os
import pickle
from unittest.mock import patch

import pytest
import torch
from accelerate.utils import concatenate
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback, set_seed

from hf_divbias import MultiHeadModel
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_classifier, load_processor
from hf_divbias.training.methods import METHODS, get_method
from hf_divbias.training.terms import MOST_UNREAD
from tests.tiny import CLASSES, curve, image_rows, text_rows

USUAL = {"max_steps": 4, "per_device_train_batch_size": 8, "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
ALONE = {"diversity_weight": 1}
JOINT = ALONE | {"backbone_training": "joint"}
FIRST = {"backbone_training": "first", "backbone_max_steps": 2, "backbone_batch_size": 4}


@pytest.fixture
def make(models, tmp_path):
    def trainer(method, kind="bert", rows=None, gpus=0, **settings):
        folder = models(kind)  # Making it draws random numbers.
        set_seed(0)
        rows, chosen = text_rows(48) if rows is None else rows, get_method(method)
        fixed = chosen.fixed if chosen.plain else {}
        args = chosen.trainer.config_class(tmp_path / "out", **USUAL | fixed | settings)
        args._n_gpu = gpus or args._n_gpu  # Where transformers keeps the number that it found.
        if method in ("diverse", "dfr", "adapt"):
            model = MultiHeadModel.from_backbone(folder, labels=CLASSES, num_heads=3 * (method == "diverse"))
        else:
            model = load_classifier(folder, CLASSES)[0]
        further = chosen.trainer.further_splits(args, {"train": rows, "selection": rows})
        return chosen.trainer(model, args, None, rows, rows, load_processor(folder), **further)

    return trainer


def assert_same_weights(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), atol=0, rtol=0)


def forward_on_two_devices(self, **inputs):
    """As `DataParallel` does it: inputs are split, and outputs joined, along their first dimension."""
    parts = [self.module(**{name: value.chunk(2)[index] for name, value in inputs.items()}) for index in (0, 1)]
    return concatenate([dict(part) for part in parts])


@pytest.mark.parametrize(
    ("method", "settings"), [*((name, {}) for name in METHODS), ("diverse", JOINT), ("diverse", ALONE | FIRST)]
)
def test_a_second_gpu_changes_nothing_without_a_launcher(make, method, settings, monkeypatch, tmp_path):
    monkeypatch.setattr(nn.DataParallel, "forward", forward_on_two_devices)
    trainers = []
    for gpus in (1, 2):
        monkeypatch.setenv("HF_DIVBIAS_CACHE", str(tmp_path / f"cache-{gpus}"))
        trainers.append(make(method, gpus=gpus, **settings))
        trainers[-1].train()
    one, two = trainers
    assert two.args.visible_gpus == 2
    assert (two.pooled_batch_size, two.args.eval_batch_size) == (8, 32)
    assert_same_weights(one, two)
    assert two.evaluate()["eval_loss"] == one.evaluate()["eval_loss"]


class HostReads(TorchFunctionMode, TrainerCallback):
    """Notes the steps that call something for which the host would have to wait for a GPU."""

    WAITING = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "bincount", "nonzero", "unique"}

    def __init__(self):
        super().__init__()
        self.step, self.steps = None, set()

    def on_step_begin(self, args, state, control, **others):
        self.step = state.global_step + 1

    def __torch_function__(self, function, types, arguments=(), named=None):
        if self.step and function.__name__ in self.WAITING:
            self.steps.add(self.step)
        return function(*arguments, **named or {})


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("diverse", ALONE),
        ("erm", {}),
        ("irm", {"early_stopping": "strict", "eval_strategy": "steps", "eval_steps": 3}),
        ("group_dro", {}),
    ],
)
def test_only_steps_that_log_wait_for_the_device(make, method, settings):
    trainer = make(method, "timm", image_rows(48), max_steps=6, logging_steps=3, **settings)
    with HostReads() as reads:
        trainer.add_callback(reads)
        trainer.train()
    assert reads.steps == {3, 6}


def test_a_logged_term_is_the_mean_since_the_last_log_whatever_happens_between(make):
    each, seldom = (make("irm", logging_steps=steps, save_strategy="steps", save_steps=3) for steps in (1, 4))
    each.train()
    seldom.train()
    mean = sum(curve(each.state.log_history, "penalty")) / 4
    assert curve(seldom.state.log_history, "penalty") == pytest.approx([mean])


class Breaking(TrainerCallback):
    """Breaks the weights with the update of one step."""

    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, model, **others):
        if state.global_step + 1 == self.step:
            model.bank.weights[0].data.fill_(torch.nan)


@pytest.mark.parametrize(
    ("broken", "settings", "message", "last_step", "checkpoints"),
    [
        (4, {"save_steps": 3}, "The risk became nan at step 5", 6, ["checkpoint-3"]),
        (6, {"save_steps": 3}, "The weights became non-finite at step 6", 6, ["checkpoint-3"]),
        (2, {"eval_strategy": "steps", "eval_steps": 4}, "The risk became nan at step 3", 4, []),
        (2, {"max_steps": 5, "save_strategy": "no"}, "The risk became nan at step 3", 5, []),
        (5, {"max_steps": 5, "save_strategy": "no"}, "The weights became non-finite at step 5", 5, []),
        (2, {}, "The risk became nan at step 3", MOST_UNREAD - 1, []),
    ],
)
def test_broken_weights_are_named_and_never_saved(make, tmp_path, broken, settings, message, last_step, checkpoints):
    trainer = make("diverse", **ALONE | {"max_steps": 400, "save_strategy": "steps"} | settings)
    trainer.add_callback(Breaking(broken))
    with pytest.raises(UserError, match=message):
        trainer.train()
    assert trainer.state.global_step == last_step
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == checkpoints


class CudaDeterminism(TorchDispatchMode):
    """Refuses the loss that CUDA has no deterministic kernel for: one reduced over more than the rows."""

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function is torch.ops.aten.nll_loss2d_forward.default and arguments[3] != 0:
            assert not torch.are_deterministic_algorithms_enabled(), f"{function} is not deterministic on CUDA"
        return function(*arguments, **named or {})


@pytest.mark.parametrize("cpu", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_the_refit_works_under_full_determinism(make, monkeypatch, request, cpu):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with patch.dict(os.environ), CudaDeterminism():
        trainer = make("diverse", full_determinism=True, use_cpu=cpu, word_head=False, refit=True)
        trainer.train()
    assert "refit-1" in trainer.model.head_ids
    assert all(weight.isfinite().all() for weight in trainer.model.state_dict().values())


def tokenized(models):
    tokenizer = load_processor(models("bert"))
    return text_rows(48).map(lambda row: tokenizer(row["text"]))


def test_spawned_workers_give_the_weights_of_none(make, models):
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    plain, spawned = (make("irm", rows=tokenized(models), **settings) for settings in ({}, workers))
    plain.train()
    spawned.train()
    assert_same_weights(plain, spawned)


@pytest.mark.parametrize("rows", ["tokenized", "list", "text", "timm", "vit"])
def test_what_a_worker_is_sent_can_be_pickled_and_holds_no_model(make, models, rows):
    if rows in ("timm", "vit"):
        trainer = make("erm", rows, image_rows(16), augment=True, max_steps=1)
    else:
        prepared = {"tokenized": tokenized(models), "list": tokenized(models).to_list(), "text": None}
        trainer = make("erm", rows=prepared[rows], max_steps=1)
    trainer.train()
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        sent = pickle.dumps((loader.dataset, loader.collate_fn))
        assert type(trainer.model).__name__.encode() not in sent
        torch.testing.assert_close(pickle.loads(sent)[0].__getitems__([3, 1]), loader.dataset.__getitems__([3, 1]))


def test_persistent_workers_augment_each_epoch_afresh(make):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    workers["dataloader_multiprocessing_context"] = "fork"
    plain, kept = (make("erm", "timm", image_rows(16), augment=True, **settings) for settings in ({}, workers))
    plain.train()
    kept.train()
    assert_same_weights(plain, kept)
