"""Rebuild the cues that an audit has stored, for a repair."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.records import Audit, Shortcut
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import KINDS
from hf_divbias.errors import UserError, first_line

FINDINGS = "audit.json"


def read_findings(path: Path, numbers: Sequence[int]) -> list[Shortcut]:
    """Return the findings with these numbers, from an `audit.json` or from the folder that holds it."""
    path = path / FINDINGS if path.is_dir() else path
    try:
        audit = Audit.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. hf-divbias audit --output_dir writes it.") from error
    except (ValidationError, UnicodeError) as error:
        raise UserError(f"{path} is no {FINDINGS}. Give the one that hf-divbias audit --output_dir wrote.") from error
    known = {found.number: found for found in (*audit.shortcuts, *audit.cleared)}
    for number in numbers:
        if number not in known:
            held = f"Its findings are numbered from 1 to {len(known)}" if known else "That audit found nothing"
            raise UserError(f"{path} has no finding {number}. {held}.")
        if not known[number].words and not known[number].definition:
            raise UserError(f"{path} is from an earlier release, and does not define finding {number}. Audit again.")
    return [known[number] for number in dict.fromkeys(numbers)]


def restore_cue(definition: Mapping[str, Any], train: Sample, device: torch.device | None = None) -> Cue:
    """Return the cue of a finding's `definition`, or refuse one that these training rows cannot have."""
    values = {key: value for key, value in definition.items() if key != "name"}
    kind = {one.kind: one for one in KINDS}.get(values.pop("kind", None))
    if kind is None:
        raise UserError("A cue to ignore has no known kind. Name findings with --ignore_findings and --audit_file.")
    if train.form not in kind.forms or values.get("column") not in (None, *range(len(train.rows[0]))):
        raise UserError(
            f"A finding to ignore ({kind.checked}) does not fit training rows of the form {train.form}. "
            "Give the audit of these rows as --audit_file."
        )
    try:
        cue = kind.restore(values, train, device)
        cue.present(train)
    except UserError:
        raise
    except (TypeError, KeyError, ValueError, IndexError) as error:
        raise UserError(f"A finding to ignore ({kind.checked}) is damaged: {first_line(error)} Audit again.") from error
    return cue
