"""A large Parquet file gives what a small one gives."""

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from hf_divbias.data.batches import read_sample
from hf_divbias.data.files import FileReader
from hf_divbias.data.parquet import LargeFile
from hf_divbias.errors import UserError

ROWS = pd.DataFrame(
    {
        "text": [f"row number {n}" for n in range(300)],
        "label": pd.Categorical(["a", "b", "c"] * 100),
        "split": ["train"] * 200 + ["test"] * 100,
    }
)


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_divbias.data.parquet.BATCH_ROWS", 32)
    ROWS.to_parquet(tmp_path / "rows.parquet", row_group_size=70)
    return tmp_path / "rows.parquet"


def test_batches_hold_every_row_once_whatever_the_row_groups(large):
    batches = list(LargeFile.of(large, ()).batches())
    assert list(map(len, batches)) == [32] * 8 + [44]
    assert [text for batch in batches for text in batch.columns["text"]] == list(ROWS.text)
    assert [number for batch in batches for number in batch.numbers] == list(range(1, 301))


def test_long_rows_come_in_smaller_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_divbias.data.parquet._BATCH_BYTES", 10**5)
    parquet.write_table(pa.table({"text": ["long " * 2000] * 40}), tmp_path / "rows.parquet")
    assert list(map(len, LargeFile.of(tmp_path / "rows.parquet", ()).batches())) == [8] * 5


@pytest.mark.parametrize(("split", "first", "total"), [(None, 0, 300), ("test", 200, 100), ("target", 0, 300)])
def test_a_sample_is_the_same_from_every_format(large, monkeypatch, split, first, total):
    monkeypatch.setattr("hf_divbias.data.formats.MOST_TABLE_BYTES", 10)  # So the file cannot be read whole.
    found, expected = (read_sample(FileReader(), data, 40, seed=3, split=split) for data in (large, ROWS))
    assert (found.total, len({*found.positions})) == (total, 40)
    assert found.read.rows[:] == expected.read.rows[:]
    assert found.read.rows[:]["text"] == [f"row number {first + n}" for n in found.positions]
    assert found.positions != read_sample(FileReader(), large, 40, seed=4, split=split).positions


def test_a_bad_row_of_a_sample_is_named_by_its_number_in_the_file(large):
    ROWS.assign(text=ROWS.text.mask(ROWS.index == 250, "")).to_parquet(large)
    with pytest.raises(UserError, match="row 251: the column 'text' is empty"):
        read_sample(FileReader(), large, 1000)
    assert 250 not in read_sample(FileReader(skip_bad_rows=True), large, 1000).positions
