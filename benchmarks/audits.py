"""How often an audit names a planted or a known shortcut, how often it claims one that is not there, and its cost.

python benchmarks/audits.py --data_root DATA --output_dir runs/audits [--parts planted clean evidence real]

Each model is audited three times: on its training rows alone, with unlabelled target rows, and with labelled test rows.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from audit_plants import CONFIRMED, DEVELOPED, TEXT_MODEL, Plant, Probe, draw, source
from datasets import Dataset, load_dataset
from runs import data_flags, print_table
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_divbias import audit
from hf_divbias.auditing.records import Audit, Shortcut
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts

MODES = ("train", "target", "test")
TRAIN_ROWS, USE_ROWS = 4000, 2000
NEGATION = re.compile(r"\b(not|never|no|only|incapable|refused|failed|unable|yet)\b|n't", re.IGNORECASE)

# For each task: the folder to train on, the folder whose test split is shifted, and what a finding must be.
REAL: dict[str, tuple[str, str, Callable[[Shortcut, Path], bool]]] = {
    "davidson": (
        "davidson",
        "davidson",
        lambda one, root: one.class_name == "hateful" and bool({*map(str.lower, one.words[:1])} & groups(root)),
    ),
    "fever": ("fever_symmetric", "fever_symmetric", lambda one, _: one.class_name == "REFUTES" and negates(one)),
    "mrpc": ("mrpc_paws", "mrpc_paws", lambda one, _: one.kind == "overlap" and one.class_name == "paraphrase"),
    "snli": ("snli", "cad_snli", lambda one, _: one.cue == "the hypothesis alone"),
}


def negates(found: Shortcut) -> bool:
    return found.kind == "words" and bool(NEGATION.search(found.cue))


@cache
def groups(root: Path) -> set[str]:
    """Return HateCheck's slurs and names of groups: the words that it uses often, and for one group only."""
    rows, counts = load_dataset(str(root / "davidson"))["test"].to_pandas(), defaultdict(Counter)
    for text, group in rows.dropna(subset="target_identity")[["text", "target_identity"]].itertuples(index=False):
        for word in {*re.findall(r"\w+", text.lower())}:
            counts[word][group] += 1
    return {word for word, count in counts.items() if len(count) == 1 and count.total() >= 5}


def kept(path: Path, make: Callable[[], dict[str, Audit]]) -> dict[str, Audit]:
    """Return one model's audits, which are made unless they are stored."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({mode: found.stored() for mode, found in make().items()}))
    return {mode: Audit(**found) for mode, found in json.loads(path.read_text()).items()}


def as_given(mode: str, use: Sample) -> dict[str, Sample]:
    return {"train": {}, "target": {"target": replace(use, labels=None)}, "test": {"test": use}}[mode]


def probed(root: Path, out: Path, form: str, seed: int, name: str, plant: Plant | None, share: float = 1) -> dict:
    """Return the audits of a linear head that was fitted with the plant."""

    def make() -> dict[str, Audit]:
        train, use = draw(root, form, seed, plant, share)
        model, classes = Probe(train), source(root, form)[2]
        audited = partial(find_shortcuts, train, classes, model.logits, features=model.features, seed=seed)
        return {mode: audited(**as_given(mode, use)) for mode in MODES}

    return kept(out / f"{name}-{share}-{seed}.json".replace(" ", "-"), make)


def planted(root: Path, out: Path, seeds: list[int]) -> Iterator[dict[str, str]]:
    """Count the cases in which one of the first three findings names the plant and its class."""
    for (name, plant), share in product((DEVELOPED | CONFIRMED).items(), (1, 0.8)):
        counts, classes = Counter(), source(root, plant.form)[2]
        for seed in seeds:
            for mode, found in probed(root, out, plant.form, seed, name, plant, share).items():
                cues = [(one, classes.index(one.class_name)) for one in found.shortcuts[:3]]
                right = [one for one, cue in cues if plant.names(one, cue)]
                counts.update({mode: bool(right), f"{mode} shown": any(one.status == "shown" for one in right)})
        cells = {f"First three, {mode}": counts[mode] for mode in MODES}
        cells |= {f"Shown, {mode}": counts[f"{mode} shown"] for mode in MODES[1:]}
        first = {"Plant": name, "Used to": "develop" if name in DEVELOPED else "confirm", "Share": f"{share:.0%}"}
        yield first | {title: f"{count} of {len(seeds)}" for title, count in cells.items()}


def clean(root: Path, out: Path, seeds: list[int]) -> Iterator[dict[str, str]]:
    """Count the claims where nothing is planted, and the rows of use are drawn like the training rows."""
    for form, mode in product(("text", "image"), MODES[1:]):
        runs = [probed(root, out, form, seed, f"clean {form}", None)[mode] for seed in seeds]
        cells = {
            "Shift claimed": sum(found.shift.detected for found in runs),
            "Shortcut shown": sum(bool(found.shown) for found in runs),
            "Any suspected": sum(bool(found.suspected) for found in runs),
        }
        yield {"Rows": form, "Given": mode} | {title: f"{count} of {len(seeds)}" for title, count in cells.items()}


def harmless_shifts(root: Path, use: Sample) -> dict[str, Sample]:
    """Return rows of use that differ from the training reviews, though words of praise and blame still hold."""
    rows = load_dataset(str(root / "cad_sentiment"))["test"].to_pandas().query("variant == 'revised'")
    mostly = np.flatnonzero((use.labels == 1) | (np.arange(len(use)) % 8 == 0))
    return {
        "revised reviews, whole": Sample([[text] for text in rows.text], rows.label.to_numpy()),
        "the last 15 words": Sample([[" ".join(text.split()[-15:])] for (text,) in use.rows], use.labels),
        "nine in ten positive": Sample([use.rows[index] for index in mostly], use.labels[mostly]),
    }


def evidence(root: Path, out: Path, seeds: list[int]) -> Iterator[dict[str, str]]:
    """List the words that are shown to be shortcuts under such shifts. Those of praise or blame are mistakes."""

    def make(seed: int) -> dict[str, Audit]:
        train, use = draw(root, "text", seed)
        given = product(harmless_shifts(root, use).items(), MODES[1:])
        audited = partial(find_shortcuts, train, source(root, "text")[2], Probe(train).logits, seed=seed)
        return {f"{name}; {mode}": audited(**as_given(mode, rows)) for (name, rows), mode in given}

    runs = [kept(out / f"evidence-{seed}.json", partial(make, seed)) for seed in seeds]
    for name in runs[0]:
        words = [one for run in runs for one in run[name].shortcuts + run[name].cleared if one.words]
        shown = ", ".join(one.cue for one in words if one.status == "shown") or "none"
        leaned_on = sum(one.status != "unused" for one in words)
        yield {"Rows of use": name, "Words that sway the model": str(leaned_on), "Shown": shown}


def some_rows(root: Path, folder: str, split: str, count: int, seed: int) -> Dataset:
    rows = load_dataset(str(root / folder))[split]
    rows = rows.select_columns([*rows.column_names[: rows.column_names.index("label")], "label"]).shuffle(seed)
    return rows.select(np.flatnonzero(np.array(rows["label"][:]) >= 0)[:count])


def fine_tune(rows: Dataset, folder: Path, seed: int) -> None:
    """Train all but the embeddings for two epochs, with balanced classes."""
    torch.manual_seed(seed)
    names, labels = rows.features["label"].names, torch.tensor(rows["label"][:])
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL, model_max_length=96)
    model = AutoModelForSequenceClassification.from_pretrained(
        TEXT_MODEL, id2label=dict(enumerate(names)), attention_probs_dropout_prob=0.0, hidden_dropout_prob=0.0
    )
    model.base_model.embeddings.requires_grad_(False)
    optimiser, weights = torch.optim.AdamW(model.parameters(), 3e-4), 1 / labels.bincount()
    texts = [rows[column][:] for column in rows.column_names[:-1]]
    batches = torch.tensor([sum(map(len, row)) for row in zip(*texts, strict=True)]).argsort().split(32)
    for batch in (batches[index] for _ in range(2) for index in torch.randperm(len(batches))):
        inputs = tokenizer(*([column[n] for n in batch] for column in texts), padding=True, truncation=True)
        logits = model(**inputs.convert_to_tensors("pt")).logits
        torch.nn.functional.cross_entropy(logits, labels[batch], weights).backward()
        optimiser.step()
        optimiser.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def real_audits(root: Path, out: Path, task: str, seed: int) -> dict[str, Audit]:
    def make() -> dict[str, Audit]:
        train, model = some_rows(root, REAL[task][0], "train", TRAIN_ROWS, seed), out / f"{task}-{seed}"
        use = some_rows(root, REAL[task][1], "test", USE_ROWS, seed)
        if not (model / "model.safetensors").exists():
            fine_tune(train, model, seed)
        return {mode: audit(model, **{mode: use} | {"train": train}, seed=seed) for mode in MODES}

    return kept(out / f"{task}-{seed}.json", make)


def real(root: Path, out: Path, seeds: list[int]) -> Iterator[dict[str, str]]:
    """Give the rank and status of the first finding that names the known shortcut, for each seed."""
    for task, (*_, names) in REAL.items():
        runs, line = [real_audits(root, out, task, seed) for seed in seeds], {"Task": task}
        for mode in MODES:
            ranks = [[(n, one) for n, one in enumerate(run[mode].shortcuts, 1) if names(one, root)] for run in runs]
            line[mode] = ", ".join(f"{rank[0][0]} {rank[0][1].status}" if rank else "missed" for rank in ranks)
        yield line


def main() -> None:
    parts = {"planted": (planted, range(11, 15)), "clean": (clean, range(101, 121))}
    parts |= {"evidence": (evidence, range(11, 15)), "real": (real, range(11, 13))}
    parser = data_flags(__doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="Finished audits in it are kept.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", help="Default: others than 0 to 3, which served to develop.")
    flags = parser.parse_args()
    for part, seeds in map(parts.get, flags.parts):
        print_table(list(part(flags.data_root, flags.output_dir, flags.seeds or list(seeds))))
    runs = [run for path in flags.output_dir.glob("*.json") for run in json.loads(path.read_text()).values()]
    passes = [run["model_rows"] / sum(run["rows"].values()) for run in runs]
    print(f"Passes of the model, in {len(runs)} audits: {np.median(passes):.2f} typically, {max(passes):.2f} at most.")


if __name__ == "__main__":
    main()
