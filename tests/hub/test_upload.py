import json
import os
import subprocess
import sys
import traceback
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, RepoCard, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError

from hf_divbias.errors import UserError
from hf_divbias.hub.upload import Destination, HubError, check_access, read_contents, upload

MODEL = ["README.md", "config.json", "encoder.py", "model.safetensors", "one_head.py", "tokenizer.json"]
HERE = Destination("user/m")


def folder_of(path, names):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(f"{path.name}: {name}")
    return path


@pytest.fixture
def model(tmp_path):
    return folder_of(tmp_path / "model", MODEL)


def test_only_the_allowed_files_leave_and_in_one_commit(hub, model, tmp_path):
    private = ["report.html", "run.yaml", "results.json", "training_args.bin", "rows.parquet", "notes.py"]
    folder_of(model, [*private, "checkpoint-5/model.safetensors", ".draft.safetensors"])
    bank = folder_of(tmp_path / "bank", ["config.json", "model.safetensors", "run.yaml"])

    url = upload(HERE, {"": model, "heads": bank}, "Add")

    assert set(hub.files("user/m")) == {*MODEL, "heads/config.json", "heads/model.safetensors"}
    assert hub.files("user/m")["heads/model.safetensors"] == b"bank: model.safetensors"
    _creation, commit = hub.repo("user/m").commits
    assert url == f"{hub.url}/user/m/commit/{commit}"


EARLIER = """
    model-00001-of-00002.safetensors model.safetensors.index.json model.fp16.safetensors
    pytorch_model.bin pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json rust_model.ot
    tf_model.h5 tf_model.h5.index.json flax_model.msgpack flax_model.msgpack.index.json 64.tflite model-q4.gguf
    saved_model/1/saved_model.pb saved_model/1/variables/variables.index
    model.onnx model.onnx_data ort_config.json onnx/model.onnx onnx/model_O4.onnx onnx/config.json onnx/tokenizer.json
    openvino_model.xml openvino/openvino_model.bin openvino/openvino_model_qint8_quantized.xml
    coreml/text-classification/float32_model.mlpackage/Manifest.json Model.mlpackage/Data/weights/weight.bin
    adapter_config.json adapter_model.bin adapter_model.safetensors
    modules.json sentence_bert_config.json config_sentence_transformers.json 1_Pooling/config.json
    2_Dense/model.safetensors config_setfit.json model_head.pkl
    vocab.txt merges.txt spiece.model special_tokens_map.json preprocessor_config.json
    modeling_old.py net.py layers.py words.py
""".split()  # noqa: SIM905
OWNERS = """
    LICENSE embeddings.safetensors train.py toy.py handler.py requirements.txt onnx/convert.py images/logo.png
    other/vocab.txt other/model.onnx 2024_Results/config.json runs/events.out.tfevents.1
""".split()  # noqa: SIM905


def test_every_form_of_an_earlier_model_goes_in_the_same_commit_and_is_named(hub, model, tmp_path, caplog):
    old = folder_of(tmp_path / "old", EARLIER + OWNERS)
    (old / "config.json").write_text(json.dumps({"auto_map": {"AutoModel": "user/m--net.Net"}}))
    (old / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}}))
    (old / "net.py").write_text("from .layers import Block")
    check_access(HERE)
    HfApi().upload_folder(repo_id="user/m", folder_path=old)
    commits = len(hub.repo("user/m").commits)

    upload(HERE, {"": model}, "Replace")

    assert set(hub.files("user/m")) == {*MODEL, *OWNERS}
    assert len(hub.repo("user/m").commits) == commits + 1
    deleted, kept = (record.message for record in caplog.records if record.name.startswith("hf_divbias"))
    assert all(name in deleted and name in hub.descriptions[-1] for name in EARLIER)
    assert kept.endswith(": other/model.onnx.")


def card_after(hub, model, old, new):
    check_access(HERE)
    repo = hub.repo("user/m")
    repo.commit("main", repo.at("main")[1] | {"README.md": f"---\n{old}\n---\nOld text".encode()})
    upload(HERE, {"": model}, "Replace", card=f"---\n{new}\n---\nNew text")
    return RepoCard(hub.files("user/m")["README.md"].decode())


def test_the_card_keeps_the_owners_metadata_and_drops_that_of_the_old_weights(hub, model):
    owners = {"license": "other", "license_name": "ours", "language": ["no", "de"], "base_model": "org/bert"}
    owners |= {"extra_gated_prompt": "Agree first", "extra_gated_fields": {"Company": "text"}, "inference": False}
    stale = {"library_name": "setfit", "model-index": [{"name": "old"}], "tags": ["onnx", "medical", "setfit"]}

    card = card_after(hub, model, json.dumps(owners | stale), "base_model: user/m\ntags: [hf-divbias, irm]")
    assert (card.data.to_dict(), card.text) == (owners | {"tags": ["hf-divbias", "irm", "medical"]}, "New text")

    upload(HERE, {"": model}, "Again", card="---\nlicense: mit\ntags: [hf-divbias, erm]\n---\n")
    again = RepoCard(hub.files("user/m")["README.md"].decode()).data.to_dict()
    assert (again["license"], again["tags"]) == ("mit", ["hf-divbias", "erm", "medical"])
    assert not {"license_name", "base_model"} & set(again)


def test_a_card_whose_licence_cannot_be_read_is_not_overwritten(hub, model):
    with pytest.raises(UserError, match="licence would be lost"):
        card_after(hub, model, "license: [mit", "tags: []")
    assert set(hub.files("user/m")) == {"README.md"}


def test_a_new_card_alone_deletes_nothing(hub, model, tmp_path):
    upload(HERE, {"": model}, "Add")
    upload(HERE, {"": folder_of(tmp_path / "card", ["README.md"])}, "Reword")
    assert set(hub.files("user/m")) == set(MODEL)


def test_stale_shards_go_and_other_configs_stay(hub, tmp_path):
    data = Destination("user/d", repo_type="dataset")
    old = folder_of(tmp_path / "old", ["train-0.parquet", "train-1.parquet"])
    upload(data, {"a": old, "b": old}, "Add")
    upload(data, {"a": folder_of(tmp_path / "new", ["train-0.parquet", "config.json"])}, "Replace")
    assert set(hub.files("user/d", repo_type="dataset")) == {
        "a/train-0.parquet",
        "b/train-0.parquet",
        "b/train-1.parquet",
    }


def test_a_private_branch_under_a_bare_name(hub, model):
    upload(Destination("m", private=True, revision="try/1"), {"": model}, "Add")

    assert hub.files("user/m") == {}
    assert set(hub.files("user/m", "try/1")) == set(MODEL)
    assert read_contents(Destination("user/m", revision="try/1")).card == "model: README.md"
    with pytest.raises(RepositoryNotFoundError):
        snapshot_download("user/m", revision="try/1", token=False)


def test_private_is_refused_for_a_public_repository(hub, model):
    check_access(HERE)
    with pytest.raises(HubError, match="exists and is public"):
        upload(Destination("user/m", private=True), {"": model}, "Add")
    assert hub.files("user/m") == {}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "message"),
    [("hf_wrong", "does not accept the token"), ("hf_loopbackReader", "no right"), ("hf_two\nlines", "characters")],
)
def test_a_bad_token_is_refused_and_never_shown(hub, exists, token, message):
    if exists:
        check_access(HERE)
    destination = Destination("user/m", token=token)
    with pytest.raises(HubError, match=message) as caught:
        check_access(destination)
    assert token.split()[0] not in "".join(traceback.format_exception(caught.value)) + repr(destination)


def test_no_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(HubError, match=r"none was found.*hf auth login"):
        check_access(HERE)


@pytest.mark.parametrize(
    ("repo_id", "message"), [("a/b/c", "not a Hub id"), ("", "not a Hub id"), ("other/m", "no right to write")]
)
def test_a_bad_repo_id(hub, repo_id, message):
    with pytest.raises(HubError, match=message):
        check_access(Destination(repo_id))
    assert not hub.repos


def test_a_folder_with_nothing_to_send(hub, tmp_path):
    with pytest.raises(UserError, match="holds no model files"):
        upload(HERE, {"": folder_of(tmp_path, ["run.yaml"])}, "Add")


def test_a_hub_that_is_down(hub):
    hub.down = True
    with pytest.raises(HubError, match="down or busy"):
        check_access(HERE)


def test_a_failure_halfway_commits_nothing_and_can_be_tried_again(hub, model):
    hub.fail_halfway = True
    with pytest.raises(HubError, match="not completed"):
        upload(HERE, {"": model}, "Add")
    assert hub.blobs
    assert hub.files("user/m") == {}

    hub.fail_halfway = False
    upload(HERE, {"": model}, "Add")
    assert set(hub.files("user/m")) == set(MODEL)


def test_a_second_push_leaves_no_heads_of_the_first(hub, model, tmp_path):
    weights = ["config.json", "model.safetensors", "tokenizer.json"]
    upload(HERE, {"": model, "heads": folder_of(tmp_path / "bank", weights)}, "Add")
    upload(HERE, {"": folder_of(tmp_path / "card", ["README.md"])}, "Reword")
    assert "heads/model.safetensors" in hub.files("user/m")
    upload(HERE, {"": model}, "Replace")
    assert set(hub.files("user/m")) == set(MODEL)


@pytest.mark.parametrize(("retry_after", "waits"), [(None, [1, 2, 4]), ("7", [7, 7, 7])])
def test_a_busy_hub_is_tried_again(hub, model, monkeypatch, retry_after, waits):
    slept = []
    monkeypatch.setattr("hf_divbias.hub.upload.time", SimpleNamespace(sleep=slept.append))
    hub.commit_refusals, hub.retry_after = [429, 500, 503], retry_after
    upload(HERE, {"": model}, "Add")
    assert (set(hub.files("user/m")), len(hub.repo("user/m").commits), slept) == (set(MODEL), 2, waits)


@pytest.mark.parametrize("path", ["/repos/create", "/auth-check", "/preupload/", "/commit/"])
@pytest.mark.parametrize(("header", "wait"), [('"api";r=0;t=300', 301), ('"api";r=40;t=300', 1)])
def test_a_rate_limit_is_waited_out(hub, model, monkeypatch, path, header, wait):
    slept = []
    monkeypatch.setattr("time.sleep", slept.append)
    hub.limited_path, hub.rate_limit = path, header
    upload(HERE, {"": model}, "Add")
    assert (set(hub.files("user/m")), slept) == (set(MODEL), [wait])


@pytest.mark.parametrize(("status", "retry_after"), [(400, "0"), (429, "3600")])
def test_a_refusal_that_will_not_pass_soon_is_not_tried_again(hub, model, status, retry_after):
    hub.commit_refusals, hub.retry_after = [status], retry_after
    with pytest.raises(HubError, match=f"HTTP {status}"):
        upload(HERE, {"": model}, "Add")


def test_a_commit_whose_answer_was_lost_is_made_once(hub, model, tmp_path):
    upload(HERE, {"": folder_of(tmp_path / "old", ["config.json", "vocab.txt"])}, "Add")
    hub.lost_answers = 1
    url = upload(HERE, {"": model}, "Replace", parent_commit=read_contents(HERE).commit)
    *earlier, commit = hub.repo("user/m").commits
    assert (len(earlier), set(hub.files("user/m")), url) == (2, set(MODEL), f"{hub.url}/user/m/commit/{commit}")


def test_a_dropped_connection(hub, model):
    hub.block_uploads = True
    hub.released.set()
    with pytest.raises(HubError, match="was not reached"):
        upload(HERE, {"": model}, "Add")


def test_a_branch_that_moved_on_is_left_alone(hub, model, tmp_path):
    seen = read_contents(check_access(HERE)).commit
    upload(HERE, {"": folder_of(tmp_path / "card", ["README.md"])}, "Meanwhile")
    with pytest.raises(HubError, match="changed by another commit"):
        upload(HERE, {"": model}, "Add", parent_commit=seen)


def test_a_killed_upload_commits_nothing(hub, model):
    hub.block_uploads = True
    code = f"from hf_divbias.hub.upload import *; upload(Destination('user/m'), {{'': Path({str(model)!r})}}, 'Add')"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | hub.env) as child:
        blocked = hub.blocked.wait(60)
        child.kill()
    assert blocked
    assert hub.files("user/m") == {}


def test_an_uploaded_timm_model_with_remote_code_runs_in_a_pipeline(hub, tmp_path):
    from PIL import Image
    from transformers import TimmWrapperConfig, TimmWrapperForImageClassification, pipeline

    preprocessing = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = TimmWrapperConfig(architecture="test_resnet", num_labels=2, pretrained_cfg=preprocessing)
    TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    saved["auto_map"] = {"AutoModelForImageClassification": "one_head.Remote"}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    (tmp_path / "one_head.py").write_text(
        "from transformers import TimmWrapperForImageClassification as Base\nclass Remote(Base): pass\n"
    )
    upload(Destination("user/m", private=True), {"": tmp_path}, "Add")

    classify = pipeline("image-classification", model="user/m", trust_remote_code=True)

    assert type(classify.model).__name__ == "Remote"
    assert len(classify(Image.new("RGB", (40, 40)))) == 2
