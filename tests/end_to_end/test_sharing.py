"""Exported models in other people's hands: from a folder or the Hub, by the card's snippet, without our package."""

import json
import re
import subprocess
import sys

import pytest
from huggingface_hub import HfApi, ModelCard
from PIL import Image
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_divbias import DiversityConfig, DiversityTrainer, IRMConfig, IRMTrainer, MultiHeadModel, Run
from hf_divbias.cli import main
from hf_divbias.models.checkpoints import load_processor, pixel_processor
from tests import children
from tests.builders.nli_sources import save_encoder, save_snli
from tests.tiny import CLASSES, ROOT, flags, results, text_rows

TEXT_FILES = {"README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
LOAD = """
import json, transformers
from PIL import Image
for folder, image, remote in {cases}:
    task = "Image" if image else "Sequence"
    loader = getattr(transformers, f"AutoModelFor{{task}}Classification")
    model = loader.from_pretrained(folder, trust_remote_code=remote)
    kind = "image" if image else "text"
    classify = transformers.pipeline(f"{{kind}}-classification", folder, trust_remote_code=remote, device="cpu")
    example = Image.open("image.png") if image else "south the film was awful"
    logits = model(**(classify.image_processor if image else classify.tokenizer)([example], return_tensors="pt")).logits
    scores = {{entry["label"]: entry["score"] for entry in classify(example, top_k=2)}}
    print("RESULT", json.dumps([logits[0].tolist(), scores]))
"""


@pytest.fixture
def quick(train, models, texts):
    usual = {"dataset": texts, "model_name_or_path": models("bert"), "num_heads": 3, "max_steps": 5}
    return lambda **flags: train(**usual | flags)


@pytest.fixture
def picture(tmp_path):
    Image.effect_noise((20, 30), 60).convert("RGB").save(tmp_path / "image.png")
    return Image.open(tmp_path / "image.png")


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def test_every_kind_of_export_repeats_its_head_without_our_package(quick, models, images, picture, tmp_path):
    kinds = [(kind, hidden) for kind in ("bert", "timm", "vit") for hidden in ([], [4])]
    cases, expected = [], []
    for number, (kind, hidden) in enumerate([*kinds, ("distilbert", []), ("sentence", []), ("none", [4])]):
        image = kind in ("timm", "vit", "none")
        name, data = "none" if kind == "none" else models(kind), {"dataset": images} if image else {}
        run = quick(out=f"run{number}", model_name_or_path=name, head_hidden_sizes=hidden, **data)
        bank = MultiHeadModel.from_pretrained(run / "heads")
        processor = pixel_processor((3, 12, 12)) if kind == "none" else load_processor(name)
        inputs = processor([picture if image else "south the film was awful"], return_tensors="pt")
        expected.append(bank(**inputs).head_logits[0, bank.head_index(results(run)["selections"]["selection"])])
        cases.append((str(run / "model"), image, bool(hidden)))
    output = children.without_our_package(LOAD.format(cases=cases), tmp_path)
    for line, wanted in zip(re.findall("RESULT (.*)", output), expected, strict=True):
        logits, scores = json.loads(line)
        assert logits == pytest.approx(wanted.tolist(), abs=2e-3)
        assert scores == pytest.approx(dict(zip(CLASSES, wanted.softmax(0).tolist(), strict=True)), abs=2e-3)


def test_our_own_classes_load_after_importing_auto(quick, train):
    import hf_divbias.auto  # noqa: F401

    for run in (quick(head_hidden_sizes=4, diversity_weight=1), train(out="toy", dataset="toy", max_steps=2)):
        model = AutoModelForSequenceClassification.from_pretrained(run / "model", trust_remote_code=False)
        assert type(model).__module__.startswith("hf_divbias.models")


def test_from_the_sources_to_a_pipeline_on_the_hub(hub, quick, models, images, picture, tmp_path):
    save_snli(tmp_path / "sources")
    build = [
        "--data_root",
        "sources",
        "--output_dir",
        "built",
        "--selection_rows",
        30,
        "--push_to_hub",
        "user/biased-snli",
    ]
    children.program(sys.executable, ROOT / "dataset_scripts/biased_snli.py", *build, cwd=tmp_path)
    words = flags(dataset="user/biased-snli", model_name_or_path=save_encoder(tmp_path / "encoder"), method="irm")
    words += flags(max_steps=4, num_threads=1, output_dir="nli", push_to_hub=True, hub_model_id="user/nli")
    children.program("accelerate", "launch", ROOT / "trainers/run.py", *words, cwd=tmp_path)
    quick(dataset=images, model_name_or_path=models("timm"), push_to_hub=True, hub_model_id="user/pictures")
    quick(out="mlp", head_hidden_sizes=4, push_to_hub=True, hub_model_id="user/mlp")

    cards = [hub.files(f"user/{name}")["README.md"].decode() for name in ("nli", "pictures", "mlp")]
    assert ModelCard(cards[0]).data.datasets == ["user/biased-snli"]
    assert "with 8 labels" in cards[1]
    output = children.without_our_package("\n".join(map(snippet, cards)), tmp_path)
    answers = re.findall(r"^\[?\{'label': '(\w+)'", output, re.MULTILINE)
    assert (
        answers[0] in ("entailment", "neutral", "contradiction") and {*answers[1:]} <= {*CLASSES} and len(answers) == 3
    )


def test_only_the_model_is_uploaded_and_it_holds_no_row_path_or_token(hub, quick, tmp_path, capsys):
    run = quick(push_to_hub=True, hub_model_id="user/model", hub_token=hub.token, save_steps=2, hub_private_repo=True)
    files = hub.files("user/model")
    assert set(files) == TEXT_FILES
    assert hub.repo("user/model").private
    assert (run / "run.yaml").exists()
    assert b"secretword" not in files["README.md"]
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())
    assert not any(hub.token.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert hub.token not in "".join(capsys.readouterr())


def test_a_run_that_was_meant_to_be_private_is_never_pushed_in_public(hub, quick, capsys):
    run = Run.open(quick(hub_private_repo=True))
    run.push_to_hub("user/later")
    assert hub.repo("user/later").private
    HfApi().create_repo("user/open")
    assert main(["push", str(run.path), "--hub_model_id", "user/open"]) == 2
    assert not quick(out="new", status=2, push_to_hub=True, hub_model_id="user/open", hub_private_repo=True).exists()
    assert capsys.readouterr().err.count("exists and is public") == 2
    assert not hub.files("user/open")


def test_files_that_were_put_beside_the_model_stay_behind(hub, quick):
    run = quick()
    for name in ("report.html", "run.yaml", "rows.csv"):
        (run / "model" / name).write_text("private")
    assert main(["push", str(run), "--hub_model_id", "user/model", "--hub_revision", "next", "--push_heads"]) == 0
    assert set(hub.files("user/model", "next")) == TEXT_FILES | {f"heads/{n}" for n in TEXT_FILES - {"README.md"}}
    assert not hub.files("user/model")
    assert MultiHeadModel.from_pretrained("user/model", subfolder="heads", revision="next").config.num_heads == 3


def test_the_card_has_valid_metadata_and_its_command_repeats_the_run(train, tmp_path):
    run = train(dataset="digits", max_steps=30, num_heads=4, seed=3)
    card, test = ModelCard.load(run / "model/README.md"), results(run)["splits"]["test"]
    assert card.data.pipeline_tag == "image-classification"
    assert {(r.dataset_split, r.metric_type): r.metric_value for r in card.data.eval_results}[
        "test", "accuracy"
    ] == pytest.approx(test["accuracy"], abs=1e-4)
    assert all(f"| {group} |" in card.text for group in test["groups"])
    assert all(
        words in card.text for words in ("# digits-diverse\n", "Control", "Evading the Simplicity Bias", "## Limits")
    )
    words = re.search(r"```bash\nhf-divbias (.*?) OUT", card.text, re.DOTALL)[1].replace("\\\n", "").split()
    assert main([*words, str(tmp_path / "again")]) == 0
    assert results(tmp_path / "again")["splits"] == results(run)["splits"]


def test_trainers_upload_from_python(hub, models, tmp_path):
    tokenizer, usual = AutoTokenizer.from_pretrained(models("bert")), {"max_steps": 3, "save_steps": 1}
    model = AutoModelForSequenceClassification.from_pretrained(models("bert"))
    args = IRMConfig(tmp_path / "irm-model", push_to_hub=True, **usual)
    (tmp_path / "irm-model").mkdir(exist_ok=True)
    (tmp_path / "irm-model/report.html").write_text("private")
    IRMTrainer(model, args, train_dataset=text_rows(20), processing_class=tokenizer).train()
    bank = MultiHeadModel.from_backbone(models("bert"), labels=CLASSES, num_heads=2)
    trainer = DiversityTrainer(bank, DiversityConfig(tmp_path / "b", **usual), None, text_rows(20), None, tokenizer)
    trainer.train()
    trainer.select(text_rows(9, 1, True)).push_to_hub("user/selected")
    assert set(hub.files("user/irm-model")) == set(hub.files("user/selected")) == TEXT_FILES


@pytest.mark.parametrize(
    ("fault", "words"), [("none", "needs a Hub token"), ("read", "no right to write"), ("down", "down or busy")]
)
def test_the_hub_is_checked_before_training(hub, quick, monkeypatch, capsys, fault, words):
    monkeypatch.setenv("HF_TOKEN", {"none": "", "read": hub.read_token}.get(fault, hub.token))
    hub.down = fault == "down"
    assert not quick(status=2, push_to_hub=True, hub_model_id="user/model").exists()
    assert words in capsys.readouterr().err


def test_an_upload_that_fails_halfway_gives_the_command_that_tries_again(hub, quick, capsys):
    hub.fail_halfway = True
    run = quick(status=2, push_to_hub=True, hub_model_id="user/model", hub_revision="next")
    assert results(run) and not hub.files("user/model", "next")
    hub.fail_halfway = False
    assert main(capsys.readouterr().err.splitlines()[-1].split()[1:]) == 0
    assert set(hub.files("user/model", "next")) == TEXT_FILES


def test_a_run_killed_in_its_upload_only_uploads_again(hub, quick, models, texts, tmp_path):
    hub.block_uploads = True
    words = flags(
        dataset=texts, model_name_or_path=models("bert"), num_heads=3, max_steps=5, output_dir=tmp_path / "run"
    )
    with subprocess.Popen([sys.executable, "-m", "hf_divbias", "train", *words, "--push_to_hub"]) as child:
        reached = hub.blocked.wait(200)
        child.kill()
    assert reached and not hub.files("user/run")
    hub.block_uploads, before = False, results(tmp_path / "run")
    assert results(quick(resume_from_checkpoint=True)) == before
    assert set(hub.files("user/run")) == TEXT_FILES
