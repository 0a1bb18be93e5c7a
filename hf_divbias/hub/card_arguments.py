"""The arguments of `Trainer.create_model_card`, applied to our model card."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from huggingface_hub import RepoCard

from hf_divbias.errors import UserError
from hf_divbias.hub.model_card import escaped, hub_id

Names = str | Sequence[str] | None


@dataclass
class CardArguments:
    """What a caller of `push_to_hub` wants the card to say. The names and meanings are those of `Trainer`."""

    language: Names = None
    license: str | None = None
    tags: Names = None
    model_name: str | None = None
    finetuned_from: str | None = None
    tasks: Names = None
    dataset_tags: Names = None
    dataset: Names = None
    dataset_args: Names = None

    @classmethod
    def of(cls, given: Mapping[str, Any], model_tags: Sequence[str]) -> Self:
        """Check the keywords, and add the tags that `add_model_tags` has put on the model."""
        known = [one.name for one in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise UserError(
                f"push_to_hub has no argument {unknown[0]!r}. The repository is named by hub_model_id in the training "
                f"arguments, and the card takes: {', '.join(known)}."
            )
        return cls(**{**given, "tags": [*_listed(given.get("tags")), *model_tags]})

    def apply(self, path: Path) -> None:
        """Write the arguments into the card at `path`."""
        card = RepoCard.load(path)
        metadata = {
            "language": _listed(self.language),
            "license": self.license,
            "tags": list(dict.fromkeys([*card.data.get("tags", []), *_listed(self.tags), *_listed(self.tasks)])),
            "base_model": hub_id(self.finetuned_from),
            "datasets": _listed(self.dataset_tags),
        }
        for key, value in metadata.items():
            card.data[key] = value or card.data.get(key)
        if self.model_name:
            card.data["model_name"] = self.model_name
            card.text = re.sub(r"(?m)^# .*", lambda _: f"# {escaped(self.model_name)}", card.text, count=1)
        data = {"Data set": _listed(self.dataset), "Configuration": _listed(self.dataset_args)}
        if lines := [f"- {name}: {escaped(', '.join(values))}\n" for name, values in data.items() if values]:
            card.text = f"{card.text.rstrip()}\n\n## Training data\n\n{''.join(lines)}"
        card.save(path)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or [])
