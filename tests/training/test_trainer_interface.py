"""Our trainers honour or refuse every argument of `Trainer`."""

import inspect
import json

import pytest
from huggingface_hub import HfApi, ModelCard
from transformers import Trainer, TrainerCallback

from hf_divbias import DiversityConfig, DiversityTrainer, IRMConfig, IRMTrainer, MultiHeadModel
from hf_divbias.cli import main
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_classifier, load_processor, pixel_processor
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.methods import METHODS, get_method
from tests.tiny import CLASSES, image_rows, text_rows

TRAINERS = list(dict.fromkeys([BaseTrainer, *(get_method(name).trainer for name in METHODS)]))
OURS = list(dict.fromkeys(one for trainer in TRAINERS for one in trainer.__mro__ if one not in Trainer.__mro__))
OVERRIDES = [(one, name) for one in OURS for name in vars(one) if inspect.isfunction(getattr(Trainer, name, None))]
POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD


@pytest.mark.parametrize(("owner", "name"), OVERRIDES, ids=lambda value: getattr(value, "__name__", value))
def test_an_override_has_the_arguments_of_the_original(owner, name):
    ours, theirs = (list(inspect.signature(getattr(one, name)).parameters.values()) for one in (owner, Trainer))
    positional = [[(one.name, one.default) for one in side if one.kind is POSITIONAL] for side in (ours, theirs)]
    if [one.name for one in ours if one.kind is not one.KEYWORD_ONLY] == ["self", "arguments", "named"]:
        assert "(*arguments, **named)" in inspect.getsource(getattr(owner, name))  # It passes all of them on.
    else:
        assert positional[0] == positional[1]
        assert (ours[-1].kind is ours[-1].VAR_KEYWORD) == (theirs[-1].kind is theirs[-1].VAR_KEYWORD)


@pytest.mark.parametrize("kind", TRAINERS)
def test_each_positional_argument_of_a_trainer_reaches_the_original(kind, monkeypatch, tmp_path):
    class Reached(Exception):
        pass

    def original(*arguments, **named):
        raise Reached(signature.bind(*arguments, **named).arguments)

    signature = inspect.signature(Trainer.__init__)
    given = {name: object() for name in signature.parameters if name != "self"}
    given |= {"args": kind.config_class(tmp_path), "compute_loss_func": None}
    given["args"].backbone_training = "joint"
    own = [one.name for one in inspect.signature(kind).parameters.values() if one.kind is one.KEYWORD_ONLY]
    monkeypatch.setattr(Trainer, "__init__", original)
    with pytest.raises(Reached) as caught:
        kind(*given.values(), **dict.fromkeys(own))
    assert list(caught.value.args[0].values())[1:] == list(given.values())


@pytest.fixture
def make(models, tmp_path):
    def trainer(**settings):
        args = IRMConfig(tmp_path / "m", max_steps=1, penalty_weight=0, **settings)
        model, processor = load_classifier(models("bert"), CLASSES)[0], load_processor(models("bert"))
        return IRMTrainer(model, args, None, text_rows(8), text_rows(8), processor)

    return trainer


@pytest.mark.parametrize(
    ("settings", "push"),
    [
        ({}, lambda trainer: trainer.push_to_hub(private=True)),
        ({}, lambda trainer: trainer.push_to_hub("Add", True, None, None, True)),
        ({}, lambda trainer: trainer.export().push_to_hub("user/m", private=True)),
        ({}, lambda trainer: trainer.init_hf_repo(private=True) or trainer.push_to_hub()),
        ({"hub_private_repo": True}, lambda trainer: trainer.push_to_hub()),
        ({"hub_private_repo": True}, lambda trainer: trainer.export().push_to_hub("user/m")),
    ],
)
def test_a_private_push_never_reaches_a_public_repository(hub, make, settings, push):
    push(make(**settings))
    assert hub.repo("user/m").private and "model.safetensors" in hub.files("user/m")
    hub.repos.clear()
    HfApi().create_repo("user/m")
    with pytest.raises(UserError, match="exists and is public"):
        push(make(**settings))
    assert not hub.files("user/m")


def test_the_arguments_of_a_push_reach_the_commit_and_the_card(hub, make, monkeypatch):
    trainer, begun = make(), []
    trainer.add_callback(type("Noting", (TrainerCallback,), {"on_push_begin": lambda *_, **__: begun.append(1)}))
    trainer.model.add_model_tags("own")
    monkeypatch.setenv("HF_TOKEN", hub.read_token)
    words = {"language": "en", "license": "mit", "tags": "reviews", "model_name": "Critic", "tasks": "sentiment"}
    words |= {"finetuned_from": "org/bert", "dataset_tags": "org/glue", "dataset": "GLUE", "dataset_args": "sst2"}
    assert set(words) == set(inspect.signature(trainer.create_model_card).parameters)

    commit = trainer.push_to_hub("First", token=hub.token, revision="next", **words)

    card = ModelCard(hub.files("user/m", "next")["README.md"].decode())
    assert (commit.oid, commit.commit_message, begun) == (hub.repo("user/m").branches["next"], "First", [1])
    assert (card.data.license, card.data.language, card.data.base_model) == ("mit", ["en"], "org/bert")
    assert card.data.datasets == ["org/glue"] and {"hf-divbias", "reviews", "own", "sentiment"} <= set(card.data.tags)
    assert all(text in card.text for text in ("# Critic\n", "GLUE", "sst2"))


@pytest.mark.parametrize("arguments", [{"blocking": False}, {"privat": True}, {"repo_id": "user/other"}])
def test_a_push_refuses_what_it_cannot_do(hub, make, arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        make().push_to_hub(**arguments)
    assert not hub.repos


def test_an_evaluation_loop_can_give_the_loss_alone(make):
    trainer = make()
    assert trainer.evaluation_loop(trainer.get_eval_dataloader(), "Loss", True).predictions is None
    assert "eval_accuracy" in trainer.evaluate()


def test_model_init_gives_the_defaults_of_its_model_and_never_discards_a_tuned_backbone(tmp_path):
    def heads():
        return MultiHeadModel.from_backbone("none", labels=CLASSES, num_heads=2, pixel_shape=(3, 4, 4))

    rows = {"train_dataset": image_rows(8), "processing_class": pixel_processor((3, 4, 4))}
    trainer = IRMTrainer(model_init=heads, args=IRMConfig(tmp_path, penalty_weight=0), **rows)
    assert (trainer.args.learning_rate, trainer.pooled_batch_size) == (3e-3, 64)
    with pytest.raises(UserError, match="model_init would discard"):
        DiversityTrainer(model_init=heads, args=DiversityConfig(tmp_path, backbone_training="first"), **rows)


@pytest.mark.parametrize(
    ("words", "variable", "message"),
    [
        (["--fsdp", "full_shard"], None, "the setting fsdp"),
        (["--deepspeed", json.dumps({"zero_optimization": {"stage": 3}})], None, "the setting deepspeed"),
        ([], "ACCELERATE_USE_FSDP", "accelerate launch"),
        ([], "ACCELERATE_USE_DEEPSPEED", "accelerate launch"),
        (["--prediction_loss_only"], None, "prediction_loss_only"),
        (["--push_to_hub", "--hub_strategy", "checkpoint"], None, "hub_strategy"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(hub, tmp_path, monkeypatch, capsys, words, variable, message):
    if variable:
        monkeypatch.setenv(variable, "true")
    assert main(["train", "--dataset", "digits", "--output_dir", str(tmp_path / "run"), *words]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
