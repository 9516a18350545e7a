import gc
import itertools
import subprocess
import sys
import weakref
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from kernelkit.core.errors import InputError
from kernelkit.reporting.figures import roofline, save
from kernelkit.reporting.table import best, tabulate
from kernelkit.reporting.tablefile import read_table, write_csv

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture
def sweep(trial):
    """`block` doubles the time and `stages` adds a quarter."""
    grid = itertools.product([(128, 1), (64, 2)], [(4, 1), (2, 1.25)])
    rows = [trial(200 * a * b, schedule={"block": block, "stages": stages}) for (block, a), (stages, b) in grid]
    return [*rows, trial(250, "torch"), trial(schedule={"block": 256, "stages": 4}, status="compile_error")]


def words(figure):
    figure.draw_without_rendering()
    return "\n".join(text.get_text() for text in figure.findobj(Text))


def points(ax, marker=None):
    lines = [line for line in ax.lines if line.get_linestyle() == "None" and marker in (None, line.get_marker())]
    return sorted(tuple(point) for line in lines for point in line.get_xydata().round(3).tolist())


def test_counted_bytes_put_a_point_beside_the_ideal_one_under_an_l2_roof(sweep):
    sweep[0] |= {"dram_bytes": 2e8, "l2_to_sm_bytes": 8e8, "l2_peak_gbps": 5000}
    figure = roofline(tabulate(sweep), size=6)
    lines = [line.get_xydata().round(3).tolist() for line in figure.axes[0].lines]
    assert [[1000, 500], [500, 500]] in lines and [[1000, 500], [125, 500]] in lines
    assert [[160, 800], [250, 800]] in [line[1:] for line in lines]
    assert "L2 roof, 5,000 GB/s" in words(figure) and "by counted DRAM bytes" in words(figure)


def test_a_sweep_shows_every_schedule_under_labelled_ceilings(sweep):
    figure = roofline(tabulate(sweep))
    ax = figure.axes[0]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert points(ax) == [(1000, tflops) for tflops in (200, 250, 400, 400, 500)]
    assert points(ax, "*") == [(1000, 500)]
    text = words(figure)
    for expected in (
        "Test GPU", "measured 800 TFLOP/s", "datasheet 1,000 TFLOP/s", "measured 3,200 GB/s", "250 FLOP/byte",
        "62.5% of measured roof", "torch: 400 TFLOP/s", "1 compile error", "block=128, stages=4", "1.250× torch",
    ):  # fmt: skip
        assert expected in text
    assert text.index("block: costs up to 50%") < text.index("stages: costs up to 20%")


def test_the_star_is_the_row_that_best_chooses(sweep, trial):
    table = tabulate([*sweep, trial(160, schedule={"block": 32, "stages": 4}, final=False)])
    winner = best(table).query("tag == 'kernelkit'")
    assert points(roofline(table).axes[0], "*") == [(1000, winner["tflops"].item())]


def test_an_op_with_no_flops_shows_its_natural_rate(trial):
    sort = trial(op="sort", flop=0, item_name="keys", item_count=8e6)
    assert "40G keys/s" in words(roofline(tabulate([sort])))
    assert "40G keys/s" in words(roofline(tabulate([sort, trial()])))


def test_listed_cases_are_named_by_what_sets_them_apart(trial):
    text = words(roofline(tabulate([trial(dims={"M": 7, "N": n}) for n in (64, 128)])))
    assert {"N=64", "N=128"} <= set(text.split("\n"))


def test_null_is_a_value_of_a_knob(trial):
    text = words(roofline(tabulate([trial(200, schedule={"swizzle": None}), trial(400, schedule={"swizzle": 8})])))
    assert "swizzle=None" in text
    assert "swizzle: costs up to 50%" in text


def test_no_labels_overlap_in_a_library(trial):
    rng, rows = np.random.default_rng(0), []
    for at in range(100):
        flop, peak = 1e8 * 10 ** rng.uniform(-1, 3) * (at % 10 > 0), [800, 400, 60][at % 3]
        time = max(flop / peak / 1e6, 1e8 / 3.2e6) / rng.uniform(0.5, 1)
        rows.append(trial(time, op=f"op_{at}", flop=flop, peak_tflops=peak, datasheet_tflops=1.2 * peak))
    figure = roofline(tabulate(rows))
    assert {row["op"] for row in rows} <= set(words(figure).split("\n"))
    assert [len(points(ax)) for ax in figure.axes[:2]] == [10, 90]
    boxes = [text.get_window_extent().padded(-1) for ax in figure.axes for text in ax.texts if not text.get_rotation()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_ops_without_flops_are_drawn_against_bandwidth_on_given_axes(trial):
    ax = Figure().add_subplot()
    assert roofline(tabulate([trial(), trial(50, op="transpose", flop=0)]), ax) is ax.figure
    assert ax.figure.axes == [ax]
    assert (points(ax), points(ax.child_axes[0])) == ([(1000, 500)], [(1e8, 2000)])


def test_devices_are_never_mixed(trial):
    table = tabulate([trial(), trial(1e6, device="CPU (test)", peak_tflops=0.2, datasheet_tflops=None)])
    figure = roofline(table)
    assert [points(ax) for ax in figure.axes] == [[(1000, 100)], [(1000, 500)]]
    assert [ax.get_ylabel() for ax in figure.axes] == ["Throughput (GFLOP/s)", "Throughput (TFLOP/s)"]
    assert words(figure).count("CPU timings") == 1
    with pytest.raises(InputError, match="one device and mode"):
        roofline(table, Figure().add_subplot())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"status": "wrong"}, "No trial passed"),
        ({"mode": "wrapper"}, "no place on a roofline"),
        ({"flags": "estimated flop"}, "hollow: estimated counts"),
        ({"flags": "throttled;impossible time: too fast"}, "6 flagged impossible time"),
        ({"tag": r"_my $\kernel$"}, r"_my \$\kernel\$, best"),
    ],
)
def test_the_figure_says_what_is_unusual(sweep, changes, expected):
    assert expected in words(roofline(tabulate(row | changes for row in sweep)))


def test_other_tables_are_refused():
    with pytest.raises(InputError, match="lacks case_id"):
        roofline(pd.DataFrame({"tag": ["a"]}))


def test_saving_is_repeatable_and_leaves_nothing_behind(trial, tmp_path):
    before = matplotlib.rcParams.copy()
    figure = roofline(tabulate([trial()]))
    first, again = (save(figure, tmp_path / name) for name in ("v1.0", "again"))
    assert [file.name for file in first] == ["v1.0.png", "v1.0.svg"]
    assert [file.read_bytes() for file in first] == [file.read_bytes() for file in again]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="unknown figure format"):
        save(figure, tmp_path / "other", ["docx"])
    alive = weakref.ref(figure)
    del figure
    gc.collect()
    assert alive() is None
    assert dict.__eq__(matplotlib.rcParams, before)


def test_a_folder_is_redrawn_without_torch_or_pyplot(sweep, tmp_path):
    write_csv(tabulate(sweep), tmp_path / "matmul.csv")
    command = [sys.executable, "-X", "importtime", "-m", "kernelkit.plots", tmp_path]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert (tmp_path / "matmul.png").read_bytes().startswith(b"\x89PNG")
    assert not {"torch", "tilelang", "matplotlib.pyplot"} & set(imports)


@pytest.mark.parametrize("column", ["flop", "mem_bytes"])
def test_a_deleted_column_of_counts_is_named(sweep, column):
    assert f"The table has no {column}, which a roofline needs." in words(
        roofline(tabulate(sweep).drop(columns=column))
    )


def test_a_shared_ceiling_has_the_datasheet_peak_of_what_was_measured(trial):
    sheets = {"float16": 134, "float32": 67}
    rows = [trial(case_id=dtype, dtype=dtype, peak_tflops=52, datasheet_tflops=peak) for dtype, peak in sheets.items()]
    assert "datasheet 67 TFLOP/s" in words(roofline(tabulate(rows)))


def test_a_rate_that_markers_would_cover_is_shortened(trial):
    counts = {"flop": 0, "item_name": "long samples", "item_count": 1e6}
    rows = [trial(time, tag, f"op{n}", **counts) for n in range(25) for time, tag in ((50, "mine"), (100, "torch"))]
    assert "20G/s" in words(roofline(tabulate(rows)))


def test_rivals_are_told_apart_by_shape_and_by_name(trial):
    times = {"mine": (300, 400), "triton": (200, 500)}
    figure = roofline(tabulate(trial(time, tag, schedule={"block": time}) for tag in times for time in times[tag]))
    assert {"best, of triton: block=200", "The knobs of triton"} <= set(words(figure).splitlines())
    legend = figure.axes[0].get_legend()
    shapes = {text.get_text(): line.get_marker() for text, line in zip(legend.texts, legend.get_lines(), strict=True)}
    assert shapes["mine, best"] != shapes["triton, best"]


def test_the_winners_speed_is_written_in_one_column_too():
    table = read_table(Path(__file__).parents[3] / "figures/matmul-sweep.csv")
    assert any(text.get_text().startswith("best:") for text in roofline(table, size=3.3).axes[0].texts)
