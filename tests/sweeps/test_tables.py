import csv
import json
import math

import pytest
from PIL import Image
from rich.console import Console

from hf_divbias.sweeps.plots import write_plot
from hf_divbias.sweeps.tables import Row, console_table, default_figures, read_figures, write_tables


def test_the_default_figures_are_the_test_accuracies(tmp_path):
    splits = {name: {"accuracy": 0.5, "heads": {"accuracy": 1}} for name in ("validation", "test", "test_p00")}
    (tmp_path / "results.json").write_text(json.dumps({"method": "irm", "splits": splits}))
    rows = [Row({}, [read_figures(tmp_path / "results.json")])]
    assert default_figures(rows) == ["splits.test.accuracy", "splits.test_p00.accuracy"]


def test_tables_hold_the_population_deviation_and_no_formula(tmp_path):
    rows = [
        Row({"name": "=1+1|[/b]", "weight": -1}, [{"a": 0.5}, {"a": 0.7}]),
        Row({"name": "\t@x", "weight": 2}, []),
    ]
    write_tables(rows, ["a"], tmp_path)

    assert (tmp_path / "table.md").read_text().splitlines()[2:] == [
        r"| =1+1\|[/b] | -1 | 0.600 ± 0.100 | 2 |",
        "| @x | 2 |  | 0 |",
    ]
    header, first, second = csv.reader((tmp_path / "table.csv").read_text().splitlines())
    assert header == ["name", "weight", "a mean", "a std", "seeds"]
    assert first[:2] == ["'=1+1|[/b]", "-1"]
    assert list(map(float, first[2:])) == pytest.approx([0.6, 0.1, 2])
    assert second == ["'@x", "2", "", "", "0"]
    console = Console(record=True)
    console.print(console_table(rows, ["a"]))
    assert "=1+1|[/b]" in console.export_text()


def test_a_seed_that_diverged_is_not_hidden():
    assert math.isnan(Row({}, [{"a": 1.0}, {"a": math.nan}]).spread("a")[0])


@pytest.mark.parametrize("values", [[1, "1e3"], [[0.7, 0.9], "$_$"]])
def test_the_plot_has_a_line_for_each_method_despite_a_failed_cell(tmp_path, values):
    runs = iter([[{"a": 0.1}], [], [{"a": 0.5}], [{"a": 0.6}, {"a": 0.8}]])
    rows = [Row({"method": method, "x": value}, next(runs)) for method in ("erm", "irm") for value in values]
    write_plot(rows, ["a"], "x", tmp_path / "plot.png")

    image = Image.open(tmp_path / "plot.png").convert("RGB")
    panel = image.crop((0, 0, image.width, image.height * 4 // 5))
    assert {(31, 119, 180), (255, 127, 14)} <= {colour for _, colour in panel.getcolors(1 << 20)}
