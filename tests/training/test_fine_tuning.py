"""Fine-tuning before the heads: its cache, its choice of checkpoint, and augmentation."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from transformers import TrainerState, set_seed

from hf_divbias import DiversityConfig, DiversityTrainer, MultiHeadModel
from hf_divbias.data.augmentation import augmented
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_processor
from hf_divbias.training.averaging import WeightAverage
from hf_divbias.training.base import BaseTrainer
from tests.tiny import CLASSES, image_rows, text_rows

USUAL = {"max_steps": 2, "disable_tqdm": True, "use_cpu": True, "diversity_weight": 1, "head_dropout": 0.5}
USUAL |= {"backbone_training": "first", "backbone_max_steps": 3, "backbone_learning_rate": 0.01}


@pytest.fixture
def trained(models, tmp_path, cache):
    def run(kind="timm", rows=None, validation=None, heads=2, resume=None, **settings):
        folder = models(kind)  # Its first call draws random numbers.
        set_seed(0)
        trainer = DiversityTrainer(
            MultiHeadModel.from_backbone(folder, labels=CLASSES, num_heads=heads),
            DiversityConfig(tmp_path / "out", backbone_batch_size=8, **USUAL | settings),
            train_dataset=image_rows(16) if rows is None else rows,
            eval_dataset=validation,
            processing_class=load_processor(folder),
        )
        trainer.train(resume)
        return trainer

    return run


def test_a_cached_backbone_gives_the_same_run(trained):
    first, again = trained(augment=True), trained(augment=True)
    assert first.fine_tuning_seconds > 0 == again.fine_tuning_seconds
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)
    assert not trained(augment=True, heads=3, learning_rate=1, seed=5, backbone_seed=42).fine_tuning_seconds


def test_a_frozen_backbone_rests_while_the_heads_train_and_no_longer(trained, monkeypatch):
    modes, usual = [], DiversityTrainer.compute_terms

    def noting(trainer, *arguments):
        modes.append((trainer.model.training, trainer.model.backbone.training))
        return usual(trainer, *arguments)

    monkeypatch.setattr(DiversityTrainer, "compute_terms", noting)
    model = trained().model
    assert modes == [(True, False)] * 2
    assert all(weight.grad is None for weight in model.parameters())
    assert all(module.training for module in model.train().modules())


def test_all_that_shapes_the_backbone_makes_another(trained):
    rows = image_rows(16)
    relabelled = rows.remove_columns("label").add_column("label", [CLASSES[n < 8] for n in range(16)])
    changes = [{}, {"augment": True}, {"seed": 1}, {"backbone_head_learning_rate": 1}, {"freeze_batch_norm": True}]
    changes += [{"weight_decay": 1}, {"backbone_sampling": "groups"}, {"rows": image_rows(16, 1)}, {"rows": relabelled}]
    changes += [{"backbone_head_first": False}, {"backbone_averaging": 1}]
    sums = {next(trained(**change).model.backbone.parameters()).sum().item() for change in changes}
    assert len(sums) == len(changes)


def test_the_backbone_is_the_mean_of_the_last_updates_at_a_constant_rate_also_after_a_stop(
    trained, monkeypatch, tmp_path
):
    plain = {"lr_scheduler_type": "constant", "backbone_averaging": 0}
    ends = [trained(backbone_max_steps=steps, **plain).model.backbone.state_dict() for steps in (3, 4)]
    usual = BaseTrainer.compute_terms

    def stopping(trainer, *arguments):
        if trainer.state.global_step == 3:
            raise KeyboardInterrupt
        return usual(trainer, *arguments)

    shutil.rmtree(tmp_path / "out")
    settings = {"backbone_max_steps": 4, "backbone_averaging": 0.5, "save_steps": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BaseTrainer, "compute_terms", stopping)
        trained(**settings)
    for name, value in trained(resume=True, **settings).model.backbone.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, (ends[0][name] + ends[1][name]) / 2)


def test_averaging_takes_counters_and_masks_on_the_branch_that_cuda_takes(monkeypatch):
    monkeypatch.setattr("torch.optim.swa_utils._get_foreach_kernels_supported_devices", lambda: ["cpu"])
    module = nn.BatchNorm1d(1)
    module.register_buffer("causal", torch.tensor([True, False]))
    module.register_buffer("additive", torch.tensor([0, -torch.inf]))
    average = WeightAverage(module, share=1)
    for step in (1, 2, 3):
        module(torch.randn(4, 1))
        module.weight.data.fill_(step**2)
        average.on_step_end(None, TrainerState(global_step=step, max_steps=3), None)
    average.on_train_end(None, None, None)
    assert module.weight.item() == pytest.approx(14 / 3)
    assert module.num_batches_tracked == 3
    assert (module.causal.tolist(), module.additive.tolist()) == ([True, False], [0, -torch.inf])


def test_the_head_is_fitted_before_the_backbone_moves(trained, monkeypatch):
    risks, usual = [], BaseTrainer.risk
    monkeypatch.setattr(BaseTrainer, "risk", lambda *given: risks.append(usual(*given)) or risks[-1])
    for first in (True, False):
        trained(backbone_head_first=first, backbone_max_steps=1, freeze_batch_norm=True)
    assert risks[0] < 0.2 < 0.5 < risks[1]


def test_the_checkpoint_with_the_best_validation_accuracy_is_kept(trained, monkeypatch):
    stopped = trained(
        backbone_max_steps=2, lr_scheduler_type="constant", backbone_averaging=0
    ).model.backbone.state_dict()
    accuracies = iter([0.5, 0.9, 0.6])
    monkeypatch.setattr(BaseTrainer, "score", lambda *_: {"accuracy": next(accuracies)})
    chosen = trained(validation=image_rows(4, 1), backbone_checkpoints=3, lr_scheduler_type="constant")
    torch.testing.assert_close(chosen.model.backbone.state_dict(), stopped, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone_checkpoints": 2}, "--validation_file"),
        ({"backbone_checkpoints": 2, "backbone_averaging": 0.5}, "each choose the backbone"),
        ({"augment": True, "backbone_training": "frozen"}, "a backbone that trains"),
        ({"augment": True, "kind": "bert", "rows": text_rows(8)}, "unprocessed images"),
    ],
)
def test_settings_that_could_do_nothing_are_refused(trained, settings, message):
    with pytest.raises(UserError, match=message):
        trained(**settings)


@pytest.mark.parametrize("size", [(1, 1), (40, 9), (30, 31)])
def test_augmentation_follows_its_seeds_alone_and_keeps_the_shape(size):
    images = [Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))] * 40
    state = torch.get_rng_state()
    first, again, other = (augmented(images, seeds) for seeds in ([1, 2], [1, 2], [1, 3]))
    assert torch.equal(state, torch.get_rng_state())
    assert first == again != other
    assert {image.size for image in first} == {size}
    assert len({image.tobytes() for image in first}) > 35
