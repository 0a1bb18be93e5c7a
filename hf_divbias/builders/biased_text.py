"""Any labelled text data set with a planted shortcut, to test a model's appetite for one."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from datasets import ClassLabel, DatasetDict

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.injection import choose_tokens, find_classes, number_labels, read_columns
from hf_divbias.builders.pairs import CPU_PRESET, keep_usable
from hf_divbias.builders.rows import Rows, count, finish, generator, stratified_order, strings, take
from hf_divbias.builders.token_bias import TokenBias, TokenBiasOptions
from hf_divbias.coercion import setting
from hf_divbias.data.loading import open_dataset
from hf_divbias.errors import UserError, suggestion

HELD_OUT_PART = 10  # A missing validation or test split takes one training row in this many.


@dataclass
class BiasedTextOptions(TokenBiasOptions):
    """The options of `biased-text`."""

    source: str | None = setting(None, "Required: a Hub id, a folder, or a folder's name under the data root.")
    source_config: str | None = setting(None, "The source's configuration, if it has several.")
    text_column: str = setting("text", "The source's text column.")
    text_pair_column: str | None = setting(None, "Its second text column, if any, which then gets the token.")
    label_column: str = setting("label", "Its label column: classes, integers or strings.")
    train_split: str = setting("train", "Its split to train on.")
    validation_split: str | None = setting(
        None, "Its split to validate on. Default: `validation`, or else a tenth of train."
    )
    test_split: str | None = setting(
        None, "Its split to test on. Default: `test` if labelled, or else a tenth of train."
    )
    tokens: list[str] | None = setting(None, "One token for each class, in their order. Default: <0>, <1>, and so on.")

    def __post_init__(self) -> None:
        super().__post_init__()
        columns = [self.text_column, self.text_pair_column, self.label_column]
        if len(set(columns)) < len(columns):
            raise UserError("text_column, text_pair_column and label_column must name different columns.")


def build(options: BiasedTextOptions, context: Context) -> Built:
    """Plant the tokens in the source, whose columns become `text`, `text_pair` and `label`."""
    opened = _open(options, context.data_root)
    names = _split_names(opened, options)
    texts = {"text": options.text_column} | (
        {"text_pair": options.text_pair_column} if options.text_pair_column else {}
    )
    read = {
        role: read_columns(opened[name], list(texts.values()), options.label_column) for role, name in names.items()
    }
    feature = opened[options.train_split].features[options.label_column]
    classes = find_classes(feature, read["train"][options.label_column])
    tokens = choose_tokens(options.tokens, len(classes))
    usable, notes = {}, []
    for role, columns in read.items():
        rows = _rows(columns, texts, number_labels(columns[options.label_column], classes))
        usable[role], note = keep_usable(rows, list(texts), f"The source's split {names[role]}")
        notes.append(note)
    for role in ("validation", "test"):
        if role not in usable or not count(usable[role]):
            usable[role], usable["train"] = _hold_out(usable["train"], generator(context.seed, f"hold out {role}"))
            notes.append(f"The source has no usable {role} rows, so {count(usable[role]):,} were taken out of train.")
    labels = feature.names if isinstance(feature, ClassLabel) else [str(label) for label in classes]
    notes.append(f"Tokens: {', '.join(f'`{token}` for {label}' for token, label in zip(tokens, labels, strict=True))}.")
    splits = TokenBias(list(texts)[-1], tokens, options, context.seed).splits(**usable)
    return finish(splits, list(texts), labels, notes)


def _open(options: BiasedTextOptions, data_root: Path | None) -> DatasetDict:
    if not options.source:
        raise UserError("biased-text needs the option source: the Hub id or folder of a labelled text data set.")
    local = data_root / options.source if data_root else None
    return open_dataset(str(local) if local and local.is_dir() else options.source, options.source_config)


def _split_names(opened: DatasetDict, options: BiasedTextOptions) -> dict[str, str]:
    asked = {"train": options.train_split, "validation": options.validation_split, "test": options.test_split}
    names = {role: name for role, name in asked.items() if name is not None}
    for role, name in names.items():
        if name not in opened:
            known = list(opened)
            raise UserError(
                f"{role}_split is {name!r}, but the source has {', '.join(known)}.{suggestion(name, known)}"
            )
    if len(set(names.values())) < len(names):
        raise UserError("train_split, validation_split and test_split must name different splits.")
    return names | {role: role for role in asked if role not in names and role in opened and role not in names.values()}


def _rows(columns: dict[str, list], texts: dict[str, str], labels: np.ndarray) -> Rows:
    return {**{new: strings([text or "" for text in columns[old]]) for new, old in texts.items()}, "label": labels}


def _hold_out(rows: Rows, rng: np.random.Generator) -> tuple[Rows, Rows]:
    held, kept = np.split(stratified_order(rows["label"], rng), [count(rows) // HELD_OUT_PART])
    return take(rows, np.sort(held)), take(rows, np.sort(kept))


BUILDER = Builder(
    name="biased-text",
    description=(
        "A labelled text data set with a planted shortcut. A token in front of the text names a label. It is right "
        "with strength p, which differs between the training environments, and is present on a share α of their rows. "
        "The test splits hold the same rows at several strengths, down to a token that is always wrong. The rows come "
        "from the data set named in the option `source`, and keep its authors' terms."
    ),
    task="text-classification",
    options=BiasedTextOptions,
    build=build,
    preset=CPU_PRESET,
)
