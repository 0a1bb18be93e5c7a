"""The settings that belong to no trainer. This module imports no large library, so that `--help` is quick."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from hf_divbias.coercion import coerce, require_ranges, setting
from hf_divbias.errors import UserError, suggestion


@dataclass
class Reading:
    """The flags, and keywords, of every command that reads rows."""

    text_column: str | None = setting(None, "The column of texts. Default: one with a usual name, such as text.")
    text_pair_column: str | None = setting(None, "The column with the second text of a pair, or none.")
    image_column: str | None = setting(None, "The column of images or of their file names, if there are several.")
    label_column: str | None = setting(None, "The column of labels. Default: one with a usual name, such as label.")
    environment_column: str | None = setting(
        None, "The column that says where a row comes from. auto infers it. Default: environment, env or domain."
    )
    group_column: str | None = setting(
        None, "Scores are also given for each label with each value of this column. Default: group."
    )
    encoding: str = setting("utf-8", "The encoding of text files, such as cp1252. For one file: a.csv=cp1252.")
    column_names: list[str] = setting([], "The columns of files that have no header, in their order.")
    image_folder: str | None = setting(None, "Where the images lie that tables name. Default: beside each table.")
    unnamed_columns: str | None = setting(
        None, "For cells with no column name after a text: join them to it, or ignore."
    )
    split_column: str | None = setting(None, "The column that assigns rows to splits, or none. Default: split.")
    split_values: list[str] = setting([], "What that column's values stand for, as in 0=train 1=test.")
    missing_labels: list[str | int] = setting([], "The labels that stand for no label, such as -1.")
    exact_labels: bool | None = setting(
        None, "Take each label as a class just as it is written. With false, merge spellings such as a and A."
    )
    skip_bad_rows: bool = setting(False, "Leave out and list the rows that cannot be used, rather than stop.")

    @staticmethod
    def of(keywords: Mapping[str, object]) -> "Reading":
        """Build it from a user's keywords, checking their names and types."""
        kinds = {found.name: found.type for found in fields(Reading)}
        for name in keywords.keys() - kinds.keys():
            raise UserError(f"There is no keyword {name!r}.{suggestion(name, kinds)}")
        return Reading(**{name: coerce(name, value, kinds[name]) for name, value in keywords.items()})


@dataclass
class Machine:
    """Where a trained model runs."""

    use_cpu: bool = setting(False, "Leave any GPU alone.")
    num_threads: int | None = setting(None, "CPU threads. Default: all cores.", least=1)

    def __post_init__(self) -> None:
        self.use_cpu = coerce("use_cpu", self.use_cpu, bool)
        self.num_threads = coerce("num_threads", self.num_threads, int | None)
        require_ranges(self)


@dataclass
class RunSettings(Reading):
    """The data and the model. A trainer is given these as objects, so its config does not hold them."""

    train_file: str | None = setting(None, "Your labelled rows: CSV, TSV, xlsx, JSON, Parquet or a folder of images.")
    validation_file: str | None = setting(None, "Labelled rows like the training ones.")
    target_file: str | None = setting(None, "Rows from where the model will be used. Their labels are never read.")
    selection_file: str | list[str] | None = setting(
        None, "A few labelled rows from there, in one file or several, to which the model is adapted."
    )
    new_classes: list[str] = setting([], "Classes that those rows have, and the training rows lack.")
    test_file: str | None = setting(None, "Labelled rows that are reported on, and never used for a choice.")
    dataset: str | None = setting(None, "In place of files, a Hub id, a folder or a built-in name.")
    dataset_config_name: str | None = setting(None, "The config of a Hub data set or folder.")
    dataset_options: dict = setting({}, "A built-in data set's options, as in '{stride: 2}' or stride=2.")
    data_root: str | None = setting(None, "Local copies of built-in data sets' sources. Default: HF_DIVBIAS_DATA.")
    method: str = setting(
        "adapt", "How the model is trained. Raw pixels, built-in data sets and settings of diverse heads imply diverse."
    )
    model_name_or_path: str | None = setting(None, "A transformers or timm model; none for raw pixels; or toy.")
    class_names: list[str] | dict[str, str] = setting(
        [],
        "Your names for a trained classifier's classes, in its order. With neither that nor training rows, the classes "
        "to start from, each as NAME or 'NAME: description'.",
    )
    fine_tune: bool = setting(
        True, "Let labels fine-tune a trained classifier of yours, where that clearly beats a new last layer."
    )
    teacher: str | None = setting(None, "The pretrained backbone that teaches it. Default: the default backbone.")
    ignore_words_file: str | None = setting(None, "A text file of further ignore_words, one to a line.")
    ignore_findings: list[int] = setting([], "The numbers of an audit's findings that the model is to ignore.")
    audit_file: str | None = setting(None, "The audit.json that has those findings.")
    num_heads: int = setting(64, "The number of diverse heads, beside the control.", least=1)
    head_hidden_sizes: list[int] = setting(
        [], "The widths of a head's hidden layers. Default: none (linear heads); on raw pixels 16 16."
    )
    pooling: str = setting("auto", "classifier (what the stock classifier reads), mean, cls or auto.")
    max_length: int | None = setting(
        None, "Tokens kept of each row. Default: a classifier's own limit, or else at most 512.", least=1
    )
    image_size: int | None = setting(
        None, "For raw pixels, the side of the square that images are resized to.", least=1
    )
    max_scored_train_rows: int = setting(
        20_000, "Under joint, train is scored on a sample of at most this size.", least=1
    )
    num_threads: int | None = setting(None, "CPU threads for each process. Default: its share of the cores.", least=1)
    head_figures: bool = setting(
        False, "With diverse heads on fixed features, draw their training curves and, on raw pixels, gradient maps."
    )
    audit: bool = setting(True, "With adapt or diverse, look for the control's shortcuts and name them in the report.")
    control: bool = setting(True, "With a method that makes one model, show plain training beside it.")
    groups_in_card: bool = setting(False, "Name the values of the group or environment column in the model card.")
    push_heads: bool = setting(False, "With push_to_hub, upload all heads too, under heads/.")

    def __post_init__(self) -> None:
        require_ranges(self)
