import numpy as np
import pytest
from matplotlib.figure import Figure

import kernelkit as kk
from kernelkit.core.errors import InputError
from kernelkit.reporting.table import tabulate


@pytest.fixture
def sweep(trial):
    def row(m, n, time=200, stages=2, **changes):
        return trial(time, schedule={"m": m, "n": n, "stages": stages}, **changes)

    return [
        row(64, 16, 400), row(64, 16, 250, stages=3), row(128, 16, 200), row(256, 16, 125, final=False),
        row(64, 32, status="wrong"), row(128, 32, status="pruned"), trial(100, "torch"),
    ]  # fmt: skip


def marks(ax, label):
    return [line.get_xydata().tolist() for line in ax.lines if line.get_label() == label]


def test_a_cell_has_its_best_trial_and_the_ring_is_on_the_winner(sweep):
    ax = kk.heatmap(tabulate(sweep), x="m", y="n", value="tflops").axes[0]
    np.testing.assert_array_equal(ax.collections[0].get_array().filled(0), [[400, 500, 800], [0, 0, 0]])
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["64", "128", "256"]
    assert (marks(ax, "failed"), marks(ax, "pruned")) == ([[[0, 1]]], [[[1, 1]]])
    assert [list(ring.center) for ring in ax.patches] == [[1, 0]]  # A finalist, as `best` chooses.
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["winner", "failed", "pruned", "not tried"]


def test_cases_are_never_mixed_in_one_map(sweep, trial):
    table = tabulate([*sweep, trial(50, dims={"N": 8}, schedule={"m": 64, "n": 16})])
    assert [ax.get_title() for ax in kk.heatmap(table, "m", "n").axes] == ["N=4096", "N=8"]
    with pytest.raises(InputError, match="one axes takes one map"):
        kk.heatmap(table, "m", "n", ax=Figure().add_subplot())


def test_a_sweep_in_which_nothing_passed_has_a_map(sweep):
    ax = kk.heatmap(tabulate(sweep[4:6]), "m", "n").axes[0]
    assert (marks(ax, "failed"), len(ax.patches)) == ([[[0, 0]]], 0)


@pytest.mark.parametrize(
    ("names", "cause"),
    [(("m", "stage"), "did you mean 'stages'"), (("m", "m"), "different"), (("m", "n", "tag"), "unknown value")],
)
def test_bad_names_are_refused(sweep, names, cause):
    with pytest.raises(InputError, match=cause):
        kk.heatmap(tabulate(sweep), *names)


def test_a_map_of_two_dims_has_no_winner(trial):
    table = tabulate([trial(50, dims={"M": m, "N": 8}, schedule={"m": 64}) for m in (1, 2)])
    assert [len(kk.heatmap(table, "M", y).axes[0].patches) for y in ("N", "m")] == [0, 2]


def test_rivals_share_a_colour_scale_and_sizes_do_not(trial):
    def scales(**second):
        rows = [trial(time, schedule={"m": time, "n": 1}) for time in (10, 20)]
        rows += [trial(10 * m, schedule={"m": m, "n": 1}, **second) for m in (10, 20)]
        return [ax.collections[0].get_clim() for ax in kk.heatmap(tabulate(rows), "m", "n", "time_us").axes]

    assert scales(tag="triton") == [(10, 200), (10, 200)]
    assert scales(dims={"N": 8}) == [(10, 20), (100, 200)]


@pytest.mark.parametrize(("value", "better", "colours"), [("ms", None, "viridis_r"), ("ms", "higher", "viridis")])
def test_brighter_is_better_in_an_own_column(sweep, value, better, colours):
    table = tabulate(sweep).assign(ms=lambda rows: rows["time_us"] / 1e3)
    assert kk.heatmap(table, "m", "n", value, better=better).axes[0].collections[0].cmap.name == colours
