"""Any trained classifier, ready to run on a user's rows."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from datasets import Dataset
from torch import Tensor

from hf_divbias.coercion import require_range
from hf_divbias.data.batches import Batches
from hf_divbias.data.layout import Layout
from hf_divbias.data.roles import Role, suffix
from hf_divbias.data.rows import Preprocessor, RawRows
from hf_divbias.data.spelling import value_key
from hf_divbias.data.text_checks import check_batches, check_texts
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.inference import BATCH_SIZE, Inference
from hf_divbias.models.labels import labels_of
from hf_divbias.models.saved import load_trained
from hf_divbias.objectives.irm import two_sided
from hf_divbias.settings.declarations import Machine, Reading
from hf_divbias.settings.loading import reader_for
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.migration import open_folder, reads_images_on_white

_ADVICE = "Its answers there cannot be trusted."


def check_class_names(names: Sequence[str], own: Sequence[str]) -> None:
    """Refuse names that cannot stand for a model's own classes, one for each."""
    if len(names) != len(own) or len(set(names)) < len(own):
        raise UserError(f"--class_names needs {len(own)} different names, in place of: {', '.join(own[:20])}.")


class Classifier:
    """A model from the Hub, a folder or a run, with the reader for its files.

    Args:
        name: A Hub id, a model's folder or a run's folder.
        reading: How to read the files.
        machine: Where the model runs.
        class_names: What the files call the model's classes, in the order of its outputs.
        max_length: Tokens kept of each row, if not as many as the model's tokenizer keeps.
    """

    def __init__(
        self,
        name: str,
        reading: Reading,
        class_names: Sequence[str] | None = None,
        machine: Machine | None = None,
        max_length: int | None = None,
    ) -> None:
        self.name, self.reading, self.max_length = name, reading, max_length
        path, self.machine = Path(name).expanduser(), machine or Machine()
        path = RunFolder(path).model() if RunFolder(path).recipe.is_file() else path
        in_run = path.name.startswith("model") and RunFolder(path.parent).recipe.is_file()
        self.run = open_folder(path.parent) if in_run else None
        self.results = self.run.read_results() if self.run else None
        layout = Layout(self.results.data.columns) if self.results else None
        source = str(path) if path.is_dir() else name
        self.model, self.processor = load_trained(source, self.machine.use_cpu, max_length)
        self.selection = Role.SELECTION + suffix(path.name)
        self.classes = labels_of(self.model.config)
        modality = "text" if self.model.main_input_name == "input_ids" else "image"
        if modality == "image" and not hasattr(self.model.config, "image_reading") and reads_images_on_white(source):
            self.processor.image_reading = "on_white"
        self.reader = reader_for(reading, modality, layout, self.classes)
        if class_names:
            self.rename(class_names)

    def rename(self, names: Sequence[str]) -> None:
        """Give the classes the user's names, in the order of the model's outputs."""
        check_class_names(names, self.classes)
        self.classes = self.reader.classes = list(names)

    def positive_index(self, name: str | None, wanted: Mapping[str, float]) -> int:
        """Return the index of the class that a threshold is for, after checking what is wanted of it."""
        for kind, value in wanted.items():
            require_range(kind, value, 0, 1)
            if len(self.classes) != 2:
                raise UserError(f"A {kind} needs a model of two classes, and this one has {len(self.classes)}.")
            if name is None:
                raise UserError(
                    f"Say with --positive_class which class the {kind} is for: {' or '.join(self.classes)}."
                )
        indices = {value_key(own): index for index, own in enumerate(self.classes)}
        if name is not None and value_key(str(name)) not in indices:
            require_choice("positive_class", name, self.classes)
        return indices.get(value_key(str(name)), 0)

    def logit_blocks(self, rows: Dataset, name: str) -> Iterator[Tensor]:
        """Yield the model's logits on rows that `reader` gave, in blocks of (rows, classes)."""
        return self.inference.blocks(self.source(rows), Path(name).name)

    def check_texts(self, files: Mapping[str, Dataset]) -> None:
        """Say how many of the rows that `reader` gave are cut, and warn if the model cannot read them."""
        check_texts(self._preprocessor, files, _ADVICE)

    def check_batches(self, batches: Batches) -> None:
        """Like `check_texts`, after checking the rows themselves."""
        check_batches(self._preprocessor, batches, _ADVICE)

    def source(self, rows: Dataset) -> RawRows:
        """Return rows that `reader` gave as the model's inputs."""
        return RawRows(rows, self._preprocessor)

    @property
    def inference(self) -> Inference:
        """What turns such inputs into logits."""
        return Inference(
            lambda **inputs: two_sided(self.model(**inputs).logits),
            (len(self.classes),),
            self.model.device,
            BATCH_SIZE,
            threads=self.machine.num_threads,
        )

    @property
    def _preprocessor(self) -> Preprocessor:
        assert self.reader.layout is not None
        return Preprocessor(self.processor, self.reader.layout.inputs, self.reader.layout.modality)
