"""The audit that ends a run."""

import json

import pytest

from hf_divbias import Run
from hf_divbias.auditing import control as control_audit
from tests.tiny import results, text_rows


def trained(models, folder, **settings):
    rows = {"train": text_rows(400), "target": text_rows(200, 1, shifted=True)}
    quick = {"model_name_or_path": models("sentence"), "num_heads": 2, "max_steps": 5, "disable_tqdm": True}
    return Run.train(output_dir=folder, **rows | quick | settings)


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    return trained(models, tmp_path_factory.mktemp("audited") / "run", test=text_rows(40, 2, shifted=True))


def test_the_report_names_the_cues_and_the_card_only_their_kinds(run):
    stored, page = json.loads((run.path / "rows/audit.json").read_text()), (run.path / "report.html").read_text()
    assert stored["rows"] == {"train": 400, "target": 200} and 0 < stored["model_rows"] <= 600 // 4
    cue = results(run.path)["audit"]["shortcuts"][0]["cue"]
    assert cue in ("north", "south", "awful", "great") and f"<mark>{cue}</mark>" in page
    assert "words, marks and phrases" in (run.path / "model/README.md").read_text()
    shared = [path for part in ("model", "heads") for path in (run.path / part).glob("*") if "token" not in path.name]
    assert not any(cue.encode() in path.read_bytes() for path in shared)
    assert "secretword" not in json.dumps(results(run.path)["audit"])


def test_select_keeps_the_findings_without_another_audit(run, monkeypatch):
    monkeypatch.delattr(control_audit, "find_shortcuts")
    before = (run.path / "rows/audit.json").read_text(), results(run.path)["audit"]
    Run.open(run.path).select(text_rows(8, 3, shifted=True))
    assert ((run.path / "rows/audit.json").read_text(), results(run.path)["audit"]) == before
    assert "<mark>" in (run.path / "report.html").read_text()


def test_it_can_be_turned_off_and_changes_no_weight(run, models, tmp_path):
    plain = trained(models, tmp_path / "off", audit=False, test=text_rows(40, 2, shifted=True))
    assert "audit" not in results(plain.path) and not (plain.path / "rows/audit.json").exists()
    assert "checked for shortcuts" not in (plain.path / "model/README.md").read_text()
    assert plain.results.splits["test"].control == run.results.splits["test"].control
