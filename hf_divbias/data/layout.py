"""Which columns of a user's table hold the input, the label, the environment and the group."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hf_divbias.data.columns import (
    NO_COLUMN,
    USUAL_NAMES,
    USUAL_PAIRS,
    asks_to_infer,
    find_column,
    find_texts,
    named,
    require_column,
)
from hf_divbias.data.image_files import ImageFinder, mostly_image_names
from hf_divbias.data.spelling import cell_text, column_key, is_number
from hf_divbias.data.table import Cells, Table, cells_of, is_categorical, is_embedded, is_prose, sample_texts
from hf_divbias.errors import UserError

logger = logging.getLogger(__name__)

ROLES = ("text", "text_pair", "image", "label", "environment", "group")
ASKED = "asked_row"  # The column by which a file that `ask` wrote is known.
ASKED_IMAGE = "asked_image"  # There, an image's whole path, beside the name that the user's table has for it.
LABELLED = "labelled_row"  # The column by which a table that `labels` wrote is known.
WAS_ASKED = "asked"  # There, whether a run picked the row for labelling.

_NEVER_INPUTS = ("id", "index", "row", "number", ASKED, LABELLED, WAS_ASKED)
_ID_NAME = re.compile(r"(.*_|image|img)?(id|uid|uuid|guid|hash)")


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
    names = [*USUAL_NAMES.values(), *USUAL_PAIRS, *(roles.values() for roles in chosen), [ASKED, LABELLED]]
    return {column_key(name) for group in names for name in group if name and name != NO_COLUMN}


def find_layout(
    table: Table, given: Mapping[str, str | None], modality: str | None, like: Layout | None, finder: ImageFinder
) -> Layout:
    """Find each role's column: the one that the user named, or that `like` has, or one with a usual name.

    An environment or group column may be missing although it is named: not every file needs one.
    """
    names, chosen = list(table.columns), _chosen(table, given, like)
    try:
        found = {"label": find_column("label", names, chosen.get("label")), **_find_extras(names, given, like)}
        taken = set(found.values())
        found |= _find_inputs(table, chosen, like.modality if like else modality, taken, like is None, finder)
    except UserError as error:
        headed = expected_names(given, like.columns if like else {}) & set(map(column_key, names))
        if headed or table.dialect.width is None:
            raise UserError(f"{table.path}: {error}") from None
        _refuse_headless(table)
        hint = "A first row must name the columns, or else --column_names."
        raise UserError(f"{table.path}: {error} {hint}") from None
    layout = Layout({role: name for role, name in found.items() if name})
    if _label_is_a_value(table, layout):
        _refuse_headless(table)
    if like and len(layout.inputs) != len(like.inputs):
        if len(layout.inputs) < len(like.inputs) or "text" not in chosen:
            raise UserError(
                f"{table.path} needs the input columns {', '.join(like.inputs)}; it has: {', '.join(names)}."
            )
        return Layout({role: name for role, name in layout.columns.items() if role != "text_pair"})
    return layout


def label_column(table: Table, given: Mapping[str, str | None], like: Layout | None) -> str | None:
    """Return the column that holds the labels, if the table has it."""
    name, names = _chosen(table, given, like).get("label"), list(table.columns)
    return named(name, names) if name else find_column("label", names)


def role_columns(table: Table, given: Mapping[str, str | None], like: Layout | None) -> set[str]:
    """Return the columns that have a role, given by the user or by a usual name."""
    names = list(table.columns)
    found = [named(name, names) for name in _chosen(table, given, like).values()]
    found += [label_column(table, given, like), *_find_extras(names, given, like).values()]
    return {name for name in found if name}


def _chosen(table: Table, given: Mapping[str, str | None], like: Layout | None) -> dict[str, str]:
    chosen = {role: name for role, name in given.items() if name}
    if like:
        chosen = {role: name for role, name in chosen.items() if name != like.columns.get(role)}
        own = {role: name for role, name in like.columns.items() if named(name, list(table.columns))}
        chosen = ({"label": table.label} if table.label else {}) | own | chosen
    elif table.label:
        chosen.setdefault("label", table.label)
    if ASKED in table.columns:  # A sheet has its own names, unless the user names another of its columns.
        asked = [("label", "label"), ("label", given.get("label")), ("image", ASKED_IMAGE)]
        chosen |= {role: name for role, name in asked if name and named(name, list(table.columns))}
    if LABELLED in table.columns:  # So has a table of labels, and flags that name other columns are for other files.
        chosen = {role: name for role, name in chosen.items() if name == NO_COLUMN or named(name, list(table.columns))}
    return chosen


def _find_extras(names: list[str], given: Mapping[str, str | None], like: Layout | None) -> dict[str, str | None]:
    wanted = {role: given.get(role) or (like.columns.get(role) if like else None) for role in ROLES[4:]}
    found = {role: named(name, names) if name else find_column(role, names) for role, name in wanted.items()}
    if not found["environment"] and asks_to_infer(given.get("environment") or "auto"):
        found["environment"] = find_column("environment", names)
    if LABELLED in names and not found["group"] and (group := named("group", names)):
        return found | {"group": group}
    alike = len({*wanted.values()}) == 1 if wanted["group"] else not found["group"]
    return found | ({"group": found["environment"]} if alike else {})


def _find_inputs(
    table: Table,
    chosen: Mapping[str, str],
    modality: str | None,
    taken: set[str | None],
    alone: bool,
    finder: ImageFinder,
) -> dict[str, str | None]:
    names = list(table.columns)
    if "text" in chosen or chosen.get("text_pair", NO_COLUMN) != NO_COLUMN:
        if "image" in chosen:
            raise UserError("A model reads text or images, not both. Give --image_column or --text_column.")
        return dict(zip(ROLES[:2], find_texts(names, chosen.get("text"), chosen.get("text_pair")), strict=False))
    if "image" in chosen:
        return {"image": require_column("image", names, chosen["image"])}
    if table.path.is_dir() and modality == "text":
        raise UserError("It is a folder of images, but the model reads text.")
    free = [name for name in names if name not in taken]
    worded = _has_text(table, free)
    pictured = _image_columns(table, free, worded and modality != "image", finder)
    if modality == "image" or (pictured and not modality):
        return {"image": pictured[0] if len(pictured) == 1 else require_column("image", pictured or names)}
    rest = [name for name in free if column_key(name) not in _NEVER_INPUTS]
    if not worded:
        _refuse_ids(table, (rest or free) if alone else (), pictured)
    if alone and len(rest) == 1 and any(taken):
        return {"text": rest[0]}
    usable = free if _has_usual_text(free) else names  # A label that is called `evidence` is no second text.
    return dict(zip(ROLES[:2], find_texts(usable, None, chosen.get("text_pair")), strict=False))


def _has_usual_text(names: Sequence[str]) -> bool:
    return bool(find_column("text", names)) or any(all(named(name, names) for name in pair) for pair in USUAL_PAIRS)


def _has_text(table: Table, names: Sequence[str]) -> bool:
    samples = (sample_texts(table.columns[name]) for name in names)
    prose = (is_prose(texts) and 4 * len({*texts}) > min(len(texts), 100) for texts in samples)
    return _has_usual_text(names) or any(prose)


def _image_columns(table: Table, names: Sequence[str], worded: bool, finder: ImageFinder) -> list[str]:
    """Return the columns that hold images or their names. Beside a text, neither an id nor a web address is one."""
    found = []
    for name in names:
        cells, texts = [cell for cell in table.columns[name][:50] if cell], sample_texts(table.columns[name])
        linked = worded and all(text.startswith(("http://", "https://")) for text in texts)
        if 2 * sum(map(_is_picture, cells)) > len(cells) or (mostly_image_names(texts) and not linked):
            found.append(name)
    if table.path.is_dir():
        return found[:1] or list(names[:1])
    if found or worded:
        return found
    found = [name for name in names if finder.names_images(name)]
    return [name for name in found if column_key(name) not in _NEVER_INPUTS] or found


def _is_picture(cell: object) -> bool:
    """Say whether a cell holds an image. Bytes as short as a hash or a UUID do not count."""
    return is_embedded(cell) and not (isinstance(cell, bytes) and len(cell) <= 32)


def _refuse_ids(table: Table, names: Sequence[str], pictured: Sequence[str]) -> None:
    if pictured:
        raise UserError(
            f"The column {pictured[0]!r} names images, and is not text. Give a model for images with "
            "--model_name_or_path, or name a column of text with --text_column."
        )
    if len(names) == 1 and _holds_ids(names[0], table.columns[names[0]]):
        raise UserError(
            f"No text column was found: {names[0]!r} holds ids, and no images of those names lie beside the table. If "
            "they name images, give their folder with --image_folder. To learn from the ids themselves, give "
            f"--text_column {names[0]}."
        )


def _holds_ids(name: str, cells: Cells) -> bool:
    texts = sample_texts(cells)
    coded = sum(bool(re.fullmatch(r"(?=.*\d)[\w./-]+", text, re.ASCII)) for text in set(texts))
    return bool(_ID_NAME.fullmatch(column_key(name)) or named(name, USUAL_NAMES["image"])) or coded > 0.8 * len(texts)


def _label_is_a_value(table: Table, layout: Layout) -> bool:
    """Detect a headerless first row such as `Great film,review`, whose label is also a usual column name."""
    label = layout.columns.get("label")
    unnamed = not any(column_key(name) in expected_names() for name in layout.inputs)
    gridded = table.dialect.width is not None
    return label is not None and gridded and unnamed and label in sample_texts(table.columns[label], 2000)


def _refuse_headless(table: Table) -> None:
    """Stop if the row that was taken for the header looks like the rows below it."""
    names = list(table.columns)
    if len(names) == 1 or any(_is_value(name, table.columns[name]) for name in names):
        shown = ", ".join(name[:40] for name in names[:6])
        other = " If that row is its header, name the column with --text_column." if len(names) == 1 else ""
        raise UserError(
            f"{table.path} seems to have no header: a first row must name the columns, and it holds: {shown}. To read "
            f"the file as it is, name its columns in their order, as in --column_names {_likely_names(table)}.{other}"
        )


def _likely_names(table: Table) -> str:
    spare = {"label": ["label"], "text": ["text", "text_pair"], "image": ["image"], "other": []}
    names = []
    for index, (_, column) in enumerate(table.original.items(), 1):
        cells = cells_of(column)
        worded = "text" if is_prose(cells) or len(table.columns) == 1 else "label" if is_categorical(cells) else "other"
        left = spare["image" if mostly_image_names(sample_texts(cells)) else worded]
        names.append(left.pop(0) if left else f"column_{index}")
    return " ".join(names)


def _is_value(name: str, cells: Cells) -> bool:
    return is_number(name) or is_prose([name]) or mostly_image_names([name]) or name in sample_texts(cells, 2000)


def check_lone_text(table: Table, layout: Layout, labels: Sequence[int], named_text: bool) -> None:
    """Stop if identical texts often have different labels, and an unread text column explains the difference."""
    others = [name for name in table.columns if name not in layout.columns.values() and is_prose(table.columns[name])]
    if len(layout.inputs) > 1 or layout.modality != "text" or not others:
        return
    column = layout.inputs[0]
    texts = list(map(cell_text, table.columns[column]))
    conflicts = _conflicts(texts, labels)
    for other in others if conflicts >= 0.2 * len(labels) else ():
        if _conflicts(zip(texts, map(cell_text, table.columns[other]), strict=True), labels) <= conflicts / 4:
            raise UserError(
                f"{table.path}: the same {column!r} often stands under several labels, and the column {other!r} tells "
                f"them apart. To read both, give {'' if named_text else f'--text_column {column} '}--text_pair_column "
                f"{other}. To read {column!r} alone, give --text_pair_column {NO_COLUMN}."
            )
    logger.info(f"{table.path}: {others[0]!r} holds text too, and is not read. To read it, give --text_pair_column.")


def _conflicts(inputs: Iterable[Hashable], labels: Sequence[int]) -> int:
    """Count the rows that no model of these inputs could get right."""
    groups: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for key, label in zip(inputs, labels, strict=True):
        groups[key][label] += label >= 0
    return sum(counts.total() - max(counts.values()) for counts in groups.values())
