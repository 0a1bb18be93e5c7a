"""Whether the audit finds backgrounds, on BAR and where they are planted, and what ignoring its findings gains.

python benchmarks/regions.py --data_root DATA --output_dir runs/regions [--parts bar alone planted]

BAR's test images are halved. The audit reads one half with its labels, and the models are scored on the other.
"""

import json
import logging
import re
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from audit_plants import Probe
from datasets import Dataset, load_dataset
from PIL import Image
from runs import flags, print_table, spread
from scipy.ndimage import binary_fill_holes

from hf_divbias import Run, audit
from hf_divbias.auditing.definitions import restore_cue
from hf_divbias.auditing.patches import CELLS, REGION_MODEL, patch_reader
from hf_divbias.auditing.records import Audit, Shortcut
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.data.images import encoded

QUIET = {"disable_tqdm": True, "resume_from_checkpoint": True, "save_strategy": "no", "audit": False}
OBJECTS, SCENES = ("dog", "guitar", "house"), ("climbing", "diving", "racing")
SIDE, OBJECT_SIDE, EACH = 128, 72, 60  # EACH images are made of every object with every scene.


def audited(model: Run, folder: Path, seed: int, **rows: Dataset) -> Audit:
    """Return an audit, which is made unless it is stored, and print its first findings."""
    if not (folder / "audit.json").exists():
        audit(model, **rows, output_dir=folder, seed=seed)
    found = Audit.model_validate_json((folder / "audit.json").read_bytes())
    print_table([{folder.name: one.cue, "Class": one.class_name, "Is": one.status} for one in found.shortcuts[:5]])
    return found


def alone(root: Path, out: Path, seeds: list[int]) -> None:
    """Print the first findings on BAR's training rows, with no other rows."""
    train = load_dataset(str(root / "bar"))["train"]
    for seed in seeds:
        audited(Run.train(train=train, output_dir=out / "plain", **QUIET), out / f"alone-{seed}", seed, train=train)


def bar(root: Path, out: Path, seeds: list[int]) -> None:
    """Print the scores before and after the repair that the audit offers."""
    data, scores = load_dataset(str(root / "bar")), []
    read, scored = map(data["test"].select, np.array_split(np.random.default_rng(0).permutation(len(data["test"])), 2))
    plain = Run.train(train=data["train"], output_dir=out / "plain", **QUIET)
    for seed in seeds:
        found = audited(plain, folder := out / f"audit-{seed}", seed, train=data["train"], test=read)
        numbers = json.loads(re.search(r"ignore_findings=(\[.*?\])", found.next_steps[0].line)[1])
        ignored = {"ignore_findings": numbers, "audit_file": folder, "output_dir": out / f"blind-{seed}"}
        test = Run.train(train=data["train"], test=scored, **ignored, **QUIET).results.splits["test"]
        scores.append([[own.accuracy, own.balanced_accuracy] for own in (test.control, test)])
        print(f"Seed {seed}, control and blind:", np.round(scores[-1], 3).tolist(), flush=True)
    metrics = zip(("Accuracy", "Balanced accuracy"), np.transpose(scores), strict=True)
    print_table(
        [{"Metric": n, "Control": spread(a), "Blind": spread(b), "Gain": spread(b - a)} for n, (a, b) in metrics]
    )


@cache
def pasted(root: Path) -> dict[tuple[int, int], list[tuple[dict, np.ndarray]]]:
    """Return, by object and scene, PACS's cartoons on corners of BAR's photos, each with its object's patches."""
    pacs, photos = load_dataset(str(root / "pacs"))["train"], load_dataset(str(root / "bar"))["train"]
    rng, made = np.random.default_rng(0), {}

    def drawn(rows: Dataset, name: str, allowed: np.ndarray | bool = True) -> list[int]:
        own = np.array(rows["label"][:]) == rows.features["label"].str2int(name)
        return rng.permutation(np.flatnonzero(own & allowed)).tolist()

    objects = [drawn(pacs, name, np.array(pacs["domain"][:]) == "cartoon") for name in OBJECTS]
    scenes = [drawn(photos, name) for name in SCENES]
    for label, place, n in product(range(3), range(3), range(EACH)):
        cartoon = pacs[objects[label][(place * EACH + n) % len(objects[label])]]["image"].convert("RGB")
        cartoon, photo = cartoon.resize((OBJECT_SIDE,) * 2), photos[scenes[place][label * EACH + n]]["image"]
        outline = Image.fromarray(binary_fill_holes(np.asarray(cartoon).min(2) < 235))
        corner = min(photo.size) * 2 // 5
        image = photo.convert("RGB").crop((0, photo.height - corner, corner, photo.height)).resize((SIDE, SIDE))
        at, mask = tuple(rng.integers(SIDE - OBJECT_SIDE, size=2).tolist()), Image.new("L", image.size)
        image.paste(cartoon, at, outline)
        mask.paste(255, at, outline)
        covered = np.asarray(mask.resize((CELLS, CELLS), Image.Resampling.BOX)) > 127
        made.setdefault((label, place), []).append(({"bytes": encoded(image), "path": None}, covered))
    return made


def drawn_set(root: Path, seed: int, planted: bool) -> tuple[Sample, Sample, np.ndarray]:
    """Return training rows, test rows whose scenes are independent of the class, and the training objects' patches."""
    rng, train, test = np.random.default_rng(seed), [], []
    own = rng.permutation(3)
    for (label, place), made in pasted(root).items():
        order, count = rng.permutation(EACH), (40 if place == own[label] else 2) if planted else 15
        train += [(*made[n], label) for n in order[:count]]
        test += [(*made[n], label) for n in order[-20:]]
    samples = (
        Sample([[one[0]] for one in rows], np.array([one[2] for one in rows]), ["image"], None, None, reader)
        for rows, reader in ((train, patch_reader(REGION_MODEL)), (test, None))
    )
    return *samples, np.array([one[1] for one in train])


def audited_set(root: Path, out: Path, seed: int, planted: bool) -> tuple[Audit, list[Shortcut]]:
    """Return a linear head's audit, and those of its regions of which four fifths lie off the pasted objects."""
    train, test, objects = drawn_set(root, seed, planted)
    if not (path := out / f"{'planted' if planted else 'clean'}-{seed}.json").exists():
        found = find_shortcuts(train, OBJECTS, Probe(train).logits, test=test, seed=seed)
        path.write_text(found.model_dump_json())
    found = Audit.model_validate_json(path.read_bytes())

    def is_background(one: Shortcut) -> bool:
        region = restore_cue(one.definition, train)
        return objects[region._masks(train.patches(region.reader))].mean() < 0.2

    return found, [one for one in found.shortcuts if one.kind == "region" and is_background(one)]


def plants(root: Path, out: Path, seeds: list[int]) -> None:
    """Count the planted backgrounds that are found in 10 sets, and the shortcuts that are shown in 20 clean ones."""
    first = seeds[0]
    planted = [audited_set(root, out, seed, True) for seed in range(first, first + 10)]
    tests = {
        "Found": lambda _: True,
        "Shown": lambda one: one.status == "shown",
        "In the first five": lambda one: one.number <= 5,
    }
    counts = {
        name: sum(len({one.class_name for one in own if test(one)}) for _, own in planted)
        for name, test in tests.items()
    }
    wrong = sum(one.kind == "region" and one not in own for found, own in planted for one in found.shown)
    print_table([{name: f"{count} of 30" for name, count in counts.items()} | {"Objects shown": str(wrong)}])
    clean = [audited_set(root, out, seed, False) for seed in range(first + 100, first + 120)]
    cells = {"Any shortcut shown": sum(bool(found.shown) for found, _ in clean)}
    cells["A background suspected"] = sum(bool(own) for _, own in clean)
    print_table([{name: f"{count} of 20" for name, count in cells.items()}])


PARTS = {"bar": bar, "alone": alone, "planted": plants}


def main() -> None:
    """Print the tables."""
    parser = flags(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    given = parser.parse_args()
    logging.getLogger("hf_divbias").setLevel(logging.ERROR)
    given.output_dir.mkdir(parents=True, exist_ok=True)
    for part in given.parts:
        PARTS[part](given.data_root, given.output_dir, given.seeds)


if __name__ == "__main__":
    main()
