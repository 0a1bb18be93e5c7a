"""Which columns of a user's table hold the input, the label, the environment and the group."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_divbias.data.columns import USUAL_NAMES, USUAL_PAIRS, find_column, find_texts, named, require_column
from hf_divbias.data.images import ENDINGS
from hf_divbias.data.spelling import cell_text, column_key
from hf_divbias.data.table import Table
from hf_divbias.errors import UserError

ROLES = ("text", "text_pair", "image", "label", "environment", "group")
ASKED = "asked_row"  # The column by which a file that `ask` wrote is known.

_NEVER_INPUTS = ("id", "index", "row", "number", ASKED)


@dataclass(frozen=True)
class Layout:
    """The name of each role's column, where there is one."""

    columns: Mapping[str, str]

    @property
    def modality(self) -> str:
        """`text` or `image`."""
        return "image" if "image" in self.columns else "text"

    @property
    def inputs(self) -> tuple[str, ...]:
        """The image column, or the one or two text columns."""
        return tuple(self.columns[role] for role in ROLES[:3] if role in self.columns)


def expected_names(*chosen: Mapping[str, str | None]) -> set[str]:
    """Return the keys of all names that a header is likely to hold."""
    names = [*USUAL_NAMES.values(), *USUAL_PAIRS, *(roles.values() for roles in chosen), [ASKED]]
    return {column_key(name) for group in names for name in group if name}


def find_layout(table: Table, given: Mapping[str, str | None], modality: str | None, like: Layout | None) -> Layout:
    """Take the columns that the user named, or else those called as in `like`, or else those with usual names.

    An environment or group column may be missing although it is named: not every file needs one.
    """
    names = list(table.columns)
    chosen = {role: name for role, name in given.items() if name}
    if like:
        modality = like.modality
        chosen = {role: name for role, name in chosen.items() if name != like.columns.get(role)}
        chosen = {role: name for role, name in like.columns.items() if named(name, names)} | chosen
    if ASKED in names:
        chosen["label"] = "label"
    try:
        found = {"label": find_column("label", names, chosen.get("label")), **_find_extras(names, given, like)}
        found |= _find_inputs(table, chosen, modality, taken=set(found.values()), alone=like is None)
    except UserError as error:
        headed = expected_names(given) & set(map(column_key, names))
        hint = "" if headed else " A row above the data must name the columns."
        raise UserError(f"{table.path}: {error}{hint}") from None
    layout = Layout({role: name for role, name in found.items() if name})
    if like and len(layout.inputs) != len(like.inputs):
        if len(layout.inputs) < len(like.inputs) or "text" not in chosen:
            raise UserError(
                f"{table.path} needs the input columns {', '.join(like.inputs)}; it has: {', '.join(names)}."
            )
        return Layout({role: name for role, name in layout.columns.items() if role != "text_pair"})
    return layout


def _find_extras(names: list[str], given: Mapping[str, str | None], like: Layout | None) -> dict[str, str | None]:
    wanted = {role: given.get(role) or (like.columns.get(role) if like else None) for role in ROLES[4:]}
    found = {role: named(name, names) if name else find_column(role, names) for role, name in wanted.items()}
    if not found["environment"] and not given.get("environment"):
        found["environment"] = find_column("environment", names)
    alike = len({*wanted.values()}) == 1 if wanted["group"] else not found["group"]
    return found | ({"group": found["environment"]} if alike else {})


def _find_inputs(
    table: Table, chosen: Mapping[str, str], modality: str | None, taken: set[str | None], alone: bool
) -> dict[str, str | None]:
    names = list(table.columns)
    texts = "text" in chosen or "text_pair" in chosen
    if "image" in chosen and texts:
        raise UserError("A model reads text or images, not both. Give --image_column or --text_column.")
    pictured = [name for name in names if _holds_images(table.columns[name])]
    if "image" in chosen or (not texts and modality == "image" and len(pictured) != 1):
        return {"image": require_column("image", names, chosen.get("image"))}
    if not texts and (modality == "image" or (pictured and not modality)):
        return {"image": pictured[0] if len(pictured) == 1 else require_column("image", pictured)}
    if table.path.is_dir():
        raise UserError("It is a folder of images, but the model reads text.")
    rest = [name for name in names if name not in taken and column_key(name) not in _NEVER_INPUTS]
    if alone and not texts and len(rest) == 1 and any(taken):
        return {"text": rest[0]}
    return dict(zip(ROLES[:2], find_texts(names, chosen.get("text"), chosen.get("text_pair")), strict=False))


def _holds_images(cells: list[Any]) -> bool:
    sample = [cell for cell in cells[:50] if cell is not None]
    pictures = sum(is_embedded(cell) or cell_text(cell).lower().endswith(ENDINGS) for cell in sample)
    return 2 * pictures > len(sample)


def is_embedded(cell: Any) -> bool:
    """Say whether a cell holds an image itself, as Parquet files may, rather than its path."""
    return isinstance(cell, bytes) or (isinstance(cell, dict) and {*cell} == {"bytes", "path"})
