"""Mixed precision, accumulation and checkpointing, with both penalties, through the command."""

import pytest

from tests.tiny import curve, results

DEVICES = [pytest.param(True, id="cpu"), pytest.param(False, id="gpu", marks=pytest.mark.gpu)]
METHODS = {
    "irm": {"method": "irm", "penalty_warmup_steps": 2, "control": False},
    "frozen": {"num_heads": 3, "head_hidden_sizes": 4},
    "joint": {"num_heads": 3, "backbone_training": "joint", "diversity_score": "probability"},
}


@pytest.fixture
def losses(train, models, texts, images):
    def run(out, kind="bert", **flags):
        usual = {"max_steps": 4, "logging_steps": 1, "learning_rate": 1e-3, "per_device_train_batch_size": 16}
        data = images if kind == "timm" else texts
        folder = train(out=out, dataset=data, model_name_or_path=models(kind), **usual | flags)
        history = results(folder)["history"]
        return curve(history, "risk") + curve(history, "penalty")

    return run


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("precision", "cpu"),
    [("bf16", True), *(pytest.param(name, False, marks=pytest.mark.gpu) for name in ("bf16", "fp16"))],
)
def test_mixed_precision_follows_float32(losses, method, precision, cpu):
    exact = losses("exact", use_cpu=cpu, **METHODS[method])
    mixed = losses("mixed", use_cpu=cpu, **METHODS[method], **{precision: True})
    assert mixed == pytest.approx(exact, rel=0.1, abs=5e-3)
    assert (mixed == exact) == (method == "frozen")  # Heads on cached features stay in float32.


@pytest.mark.parametrize("cpu", DEVICES)
@pytest.mark.parametrize("kind", ["bert", "timm"])
@pytest.mark.parametrize("method", ["irm", "joint"])
def test_gradient_checkpointing_changes_nothing(losses, method, kind, cpu, monkeypatch):
    import torch.utils.checkpoint

    settings = {"kind": kind, "use_cpu": cpu, "freeze_batch_norm": True, **METHODS[method]}
    plain = losses("plain", **settings)
    frames, original = [], torch.utils.checkpoint._CheckpointFrame
    monkeypatch.setattr(
        torch.utils.checkpoint, "_CheckpointFrame", lambda *a, **k: frames.append(1) or original(*a, **k)
    )
    assert losses("checkpointed", activation_checkpointing=True, **settings) == pytest.approx(plain, rel=1e-3)
    assert frames


@pytest.mark.parametrize("cpu", DEVICES)
@pytest.mark.parametrize("kind", ["bert", "timm"])
@pytest.mark.parametrize("method", ["erm", "diverse"])
def test_accumulation_equals_a_larger_batch(losses, method, kind, cpu):
    """Plain gradient descent, unlike Adam, would show a loss that is scaled wrongly."""
    settings = {"method": method, "sampling": "environments", "kind": kind, "use_cpu": cpu, "freeze_batch_norm": True}
    settings |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}
    whole = losses("whole", **settings)
    halves = losses("halves", per_device_train_batch_size=8, gradient_accumulation_steps=2, **settings)
    shared = len(whole) if method == "diverse" else 4  # The IRM penalty is taken for each micro-batch.
    assert halves[:shared] == pytest.approx(whole[:shared], rel=1e-3)
