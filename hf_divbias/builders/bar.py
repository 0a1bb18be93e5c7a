"""BAR, Biased Action Recognition (Nam et al., NeurIPS 2020): six actions, each tied to one place in training."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict, Features, Image

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.domains import ShiftedOptions, shifted_splits
from hf_divbias.builders.sources import BAR
from hf_divbias.coercion import setting
from hf_divbias.data.loading import open_dataset
from hf_divbias.disk import cache_folder, cache_key, lock, staged
from hf_divbias.errors import UserError

ACTIONS = ("climbing", "diving", "fishing", "pole vaulting", "racing", "throwing")


@dataclass
class BarOptions(ShiftedOptions):
    """The options of `bar`."""

    repository: str = setting("https://github.com/alinlab/BAR", "What git clones if no data root is given.")


def build(options: BarOptions, context: Context) -> Built:
    """Return the official splits, and the test images once more, divided into selection and test rows."""
    folder = BAR.local_copy(context.data_root) if context.data_root else _clone(options.repository)
    if folder is None:
        raise UserError(
            f"{context.data_root} holds no bar/. Clone {BarOptions.repository} into it, or leave data_root unset."
        )
    source = _read_official(folder) if (folder / "train").is_dir() else open_dataset(str(folder))
    return Built(DatasetDict(train=source["train"], **shifted_splits(source["test"], options, context.seed)))


def _clone(repository: str) -> Path:
    path = cache_folder("bar") / cache_key(repository)
    with lock(path):
        if not path.exists():
            with staged(path) as draft:
                command = ["git", "clone", "--depth=1", "--", repository, str(draft)]
                try:
                    subprocess.run(command, check=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
                except (OSError, subprocess.CalledProcessError) as error:
                    raise UserError(
                        f"git could not clone {repository}. Put a copy in a folder as bar/, and give that as data_root."
                    ) from error
    return path


def _read_official(folder: Path) -> DatasetDict:
    """Read flat folders in which each file's name starts with its class."""
    features = Features(image=Image(), label=ClassLabel(names=list(ACTIONS)))
    splits = {}
    for split in ("train", "test"):
        paths = sorted(path for path in (folder / split).glob("[!.]*") if path.suffix.lower() in (".jpg", ".png"))
        names = [path.stem.rpartition("_")[0].replace("_", " ").lower() for path in paths]
        odd = [path for path, name in zip(paths, names, strict=True) if name not in ACTIONS]
        if odd or not paths:
            raise UserError(f"{odd[0] if odd else folder / split} is not as in BAR, which has train/climbing_0.jpg.")
        images = [str(path.absolute()) for path in paths]
        splits[split] = Dataset.from_dict({"image": images, "label": names}, features=features)
    return DatasetDict(splits)


BUILDER = Builder(
    name="bar",
    description=(
        "Biased Action Recognition: six actions, each shown in one kind of place in `train` and elsewhere in `test`. "
        "`selection_shifted` and `test_shifted` divide the images of `test` between them."
    ),
    task="image-classification",
    options=BarOptions,
    build=build,
    sources=(BAR,),
    preset={"model_name_or_path": "timm/resnet50.a1_in1k"},
)
