"""Months of real texts, as features of the default backbone. A seed draws the classes and the rows.

No row of a month's test lies in any target of the same draw.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset, load_dataset

from hf_divbias.data.rows import Preprocessor, RawRows
from hf_divbias.features.store import FeatureStore
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.models.checkpoints import load_processor
from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.run.backbones import DEFAULT_BACKBONES

_INTENTS, _ROWS_PER_INTENT = 30, 110


@dataclass(frozen=True)
class Months:
    """Training rows, and for each month its target rows (with labels, to answer questions from) and its test rows."""

    train: LabelledRows
    targets: list[LabelledRows]
    tests: list[LabelledRows]


def _table(root: Path, folder: str, split: str, most: int | None = None) -> pd.DataFrame:
    rows = load_dataset(str(root / folder))[split]
    table = rows.to_pandas().assign(name=rows.features["label"].int2str(rows["label"][:])).drop_duplicates("text")
    return table.sample(min(most or len(table), len(table)), random_state=0)


def _encoded(table: pd.DataFrame, backbone: str = "text") -> pd.DataFrame:
    name = DEFAULT_BACKBONES[backbone]
    model = MultiHeadModel.from_backbone(name, labels=["a", "b"], num_heads=0)
    rows = RawRows(Dataset.from_dict({"text": list(table.text)}), Preprocessor(load_processor(name), ("text",), "text"))
    features = FeatureStore(model, 64, "auto", True).features(rows, "rows")
    return table.assign(features=list(np.array(features))).reset_index(drop=True)


@cache
def _read(root: Path, folder: str, split: str, most: int | None = None) -> pd.DataFrame:
    return _encoded(_table(root, folder, split, most))


@cache
def _banking(root: Path, part: int) -> pd.DataFrame:
    """Return one of two sets of intents that do not overlap."""
    table = pd.concat([_table(root, "banking77", split) for split in ("train", "test")]).drop_duplicates("text")
    sizes = table.label.value_counts()
    intents = np.random.default_rng(0).permutation(sorted(sizes.index[sizes >= _ROWS_PER_INTENT]))
    own = table[table.label.isin(intents[part * _INTENTS :][:_INTENTS])]
    return _encoded(own.sample(frac=1, random_state=0).groupby("label").head(_ROWS_PER_INTENT))


@cache
def _language(root: Path, language: str) -> pd.DataFrame:
    table = _table(root, "tweets_languages", "train")
    return _encoded(table[table.language == language][:900], "multilingual text")


def _months(train: pd.DataFrame, targets: list[pd.DataFrame], tests: list[pd.DataFrame]) -> Months:
    """Number the classes: those of the training rows first."""
    names = list(dict.fromkeys(name for table in (train, *targets, *tests) for name in sorted({*table.name})))

    def rows(table: pd.DataFrame, classes: int = len(names)) -> LabelledRows:
        return LabelledRows(np.stack(table.features), np.array([names.index(name) for name in table.name]), classes)

    return Months(rows(train, train.name.nunique()), [*map(rows, targets)], [*map(rows, tests)])


def _halved(train: pd.DataFrame, months: list[pd.DataFrame], rng: np.random.Generator) -> Months:
    months = [month.sample(frac=1, random_state=rng) for month in months]
    return _months(train, [month[::2] for month in months], [month[1::2] for month in months])


def _some_intents(table: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    return table[table.name.isin(rng.permutation(sorted({*table.name}))[:count])].sample(frac=1, random_state=rng)


def _tickets(part: int, root: Path, rng: np.random.Generator, rerouted: bool = False) -> Months:
    """Train on the 5 shortest tickets of each of 20 intents. Each month's are longer than the last one's.

    With `rerouted`, three intents go to each of five teams, and from the second month on, five of them to another.
    """
    table = _some_intents(_banking(root, part), 15 if rerouted else 20, rng)
    table = table.iloc[np.argsort(table.text.str.len(), kind="stable")]
    month = (table.groupby("name").cumcount() - 5) // ((_ROWS_PER_INTENT - 5) // 3)
    if rerouted:
        intent = pd.factorize(table.name)[0]
        table = table.assign(name=(intent + ((intent < 5) & (month > 0))) % 5)
    return _halved(table[month < 0], [table[month == number] for number in range(3)], rng)


def _moderation(root: Path, rng: np.random.Generator) -> Months:
    """Train on tweets. Each month has HateCheck's sentences about two other groups, and a third of those about none."""
    table = _read(root, "davidson", "test")
    groups = rng.permutation(sorted({*table.target_identity.dropna()} - {""}))
    month = table.target_identity.map({group: number // 2 for number, group in enumerate(groups)})
    month = month.fillna(pd.Series(rng.integers(3, size=len(table))))
    return _halved(_read(root, "davidson", "train", 1500), [table[month == number] for number in range(3)], rng)


def _forum(root: Path, rng: np.random.Generator) -> Months:
    table = _read(root, "stormfront", "train", 1800).sample(frac=1, random_state=rng)
    return _halved(_read(root, "davidson", "train", 1500), [table[number::3] for number in range(3)], rng)


def _languages(root: Path, rng: np.random.Generator) -> Months:
    arabic, german = (_language(root, name).sample(frac=1, random_state=rng) for name in ("arabic", "german"))
    return _halved(_language(root, "english"), [arabic[::2], german, arabic[1::2]], rng)


def _bot(folder: str, root: Path, rng: np.random.Generator) -> Months:
    """Train on what the bot's builders wrote. Few of its users' rows fit an intent, so months share a test."""
    train, users = _read(root, folder, "train"), _read(root, folder, "test").sample(frac=1, random_state=rng)
    users = users[users.name.isin(train.name)]
    test, rest = users[: len(users) // 3], users[len(users) // 3 :]
    return _months(train, [rest[number::3] for number in range(3)], [test] * 3)


def _new_intent(part: int, root: Path, rng: np.random.Generator) -> Months:
    """Train on 20 tickets of each of nine intents. The target has 45 of each, and as many of a tenth."""
    table = _some_intents(_banking(root, part), 10, rng)
    rank = table.groupby("name").cumcount()
    train = table[(rank < 20) & (table.name != table.name.iloc[0])]
    return _months(train, [table[rank.between(20, 64)]], [table[rank > 64]])


def _with_none(folder: str, root: Path, rng: np.random.Generator) -> Months:
    """All of a bot's users' rows, of which many fit no intent."""
    train, users = _read(root, folder, "train"), _read(root, folder, "test")
    return _halved(train, [users[users.name.isin([*train.name, "none"])]], rng)


def _other_intents(part: int, root: Path, rng: np.random.Generator) -> Months:
    """Train on 10 tickets of each of 15 intents. Half of the target is about 15 others, which are all `none`."""
    table = _some_intents(_banking(root, part), 30, rng)
    rank, known = table.groupby("name").cumcount(), table.name.isin(table.name.unique()[:15])
    users = table.assign(name=table.name.where(known, "none"))[rank.between(10, 49)]
    return _halved(table[known & (rank < 10)], [users], rng)


def _mostly_other(root: Path, rng: np.random.Generator) -> Months:
    """Train on the 6 shortest tickets of each of 24 intents, which are unevenly common. Six others are `none`."""
    table = _some_intents(_banking(root, 0), 30, rng)
    order = pd.Series(pd.factorize(table.name)[0], table.index)
    short, known = table.text.str.len().groupby(table.name).rank(method="first") <= 6, order < 24
    users = table[~short & (~known | (rng.random(len(table)) < 0.7 / (order + 2) ** 0.7))]
    return _halved(table[known & short], [users.assign(name=users.name.where(known, "none"))], rng)


Task = Callable[[Path, np.random.Generator], Months]
MONTHS: dict[str, Task] = {
    "tickets": partial(_tickets, 1),
    "moderation": _moderation,
    "games": partial(_bot, "bot_games"),
}
NEW_CLASS: dict[str, Task] = {"new intent": partial(_new_intent, 1)}
NONE: dict[str, Task] = {f"{bot} with none": partial(_with_none, f"bot_{bot}") for bot in ("mattress", "games")}
DEVELOPMENT: dict[str, dict[str, Task]] = {
    "months": {
        "other tickets": partial(_tickets, 0),
        "rerouted": partial(_tickets, 0, rerouted=True),
        "mattress": partial(_bot, "bot_mattress"),
        "forum": _forum,
        "languages": _languages,
    },
    "classes": {"other new intent": partial(_new_intent, 0)},
    "none": {"tickets with none": partial(_other_intents, 0), "mostly none": _mostly_other},
}
"""Settings were chosen on these."""
