"""The public data that builders start from: where each lives, who made it, and on what terms."""

from dataclasses import dataclass
from pathlib import Path

from datasets import DatasetDict

from hf_divbias.data.loading import open_dataset
from hf_divbias.errors import UserError


@dataclass(frozen=True)
class Source:
    """One public data set.

    Attributes:
        folder: The name of its copy under `--data_root`.
        credit: Its authors, and who labelled it.
        hub_id: None where the Hub has no known copy.
        data_files: Patterns that keep the Hub's unused splits from being fetched.
    """

    title: str
    folder: str
    credit: str
    terms: str
    hub_id: str | None = None
    config: str | None = None
    revision: str | None = None
    data_files: dict[str, str] | None = None

    def local_copy(self, data_root: Path | None) -> Path | None:
        """Return its folder under `data_root`, which official archives name in capitals."""
        paths = [data_root / name for name in (self.folder, self.folder.upper())] if data_root else []
        return next((path for path in paths if path.is_dir()), None)

    def is_available(self, data_root: Path | None) -> bool:
        """Say whether `load` has a place to read from."""
        return self.local_copy(data_root) is not None if data_root else self.hub_id is not None

    def load(self, data_root: Path | None) -> DatasetDict:
        """Open the copy under `data_root` if that is given, and otherwise the Hub's."""
        if not self.is_available(data_root):
            raise UserError(f"{self.title} was not found. Set --data_root to a folder that holds {self.folder}/.")
        if data_root:
            return open_dataset(str(self.local_copy(data_root)))
        return open_dataset(str(self.hub_id), self.config, revision=self.revision, data_files=self.data_files)


MNIST = Source("MNIST", "mnist", "LeCun, Cortes and Burges", "its authors' terms", "ylecun/mnist")
FASHION_MNIST = Source(
    "Fashion-MNIST", "fashion_mnist", "Xiao, Rasul and Vollgraf", "MIT", "zalando-datasets/fashion_mnist"
)
CIFAR10 = Source("CIFAR-10", "cifar10", "Krizhevsky, Nair and Hinton", "its authors' terms", "uoft-cs/cifar10")
SVHN = Source(
    "SVHN",
    "svhn",
    "Netzer et al.",
    "non-commercial use only",
    "ufldl-stanford/svhn",
    data_files={"train": "cropped_digits/train-*", "test": "cropped_digits/test-*"},
)
BAR = Source("BAR", "bar", "Nam et al.", "research use only")
PACS = Source("PACS", "pacs", "Li, Yang, Song and Hospedales", "research use only", "flwrlabs/pacs")
VLCS = Source("VLCS", "vlcs", "Fang, Xu and Rockmore, after Torralba and Efros", "the terms of its four collections")
DIGITS = Source(
    "Optical Recognition of Handwritten Digits, as bundled with scikit-learn",
    "digits",
    "Alpaydin and Kaynak",
    "CC BY 4.0",
)
SNLI = Source("SNLI", "snli", "Bowman et al.; labelled by crowd workers", "CC BY-SA 4.0", "stanfordnlp/snli")
SNLI_HARD = Source("SNLI-hard", "snli_hard", "Gururangan et al.; a part of SNLI's test set", "CC BY-SA 4.0")
MNLI = Source("MultiNLI", "mnli", "Williams, Nangia and Bowman", "mostly the OANC licence", "nyu-mll/multi_nli")
HANS = Source("HANS", "hans", "McCoy, Pavlick and Linzen", "MIT", "jhu-cogsci/hans", revision="refs/convert/parquet")
