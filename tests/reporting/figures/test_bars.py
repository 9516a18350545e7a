import pytest

import kernelkit as kk
from kernelkit.reporting.table import tabulate


def bars(figure):
    return {bars.get_label(): bars.datavalues.round(3).tolist() for bars in figure.axes[0].containers}


def test_an_ops_bar_is_the_geometric_mean_of_its_cases(trial):
    cases = [("add", {"N": 1}, 50), ("add", {"N": 2}, 12.5), ("softmax", {"M": 1, "B": 2}, 200)]
    rows = [trial(time, op=op, dims=dims) for op, dims, time in cases]
    rows += [trial(100, "torch", op, dims) for op, dims, _ in cases]
    figure = kk.plot(tabulate(rows), x="op", y="speedup", kind="bar")
    assert bars(figure) == {"kernelkit": [4, 0.5]}
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["kernelkit", "the baseline"]
    assert bars(kk.plot(tabulate(rows), "case", "time_us")) == {"kernelkit": [50, 12.5, 200], "torch": [100] * 3}


def test_a_failure_is_written_where_its_bar_would_be(trial):
    rows = [trial(op="a"), trial(op="b", status="wrong"), trial(op="a", dims={"N": 1}, status="crashed")]
    assert [text.get_text() for text in kk.plot(tabulate(rows), "op").axes[0].texts] == ["500 (1 of 2)", "wrong"]


@pytest.mark.parametrize(("slowest", "scale"), [(20, "linear"), (2000, "log")])
def test_times_far_apart_get_a_logarithmic_axis(trial, slowest, scale):
    ax = kk.plot(tabulate([trial(10, op="a"), trial(slowest, op="b")]), "op", "time_us").axes[0]
    assert ax.get_yscale() == scale
    assert ax.get_ylim()[0] < 10 < slowest < ax.get_ylim()[1]


def test_a_value_covers_no_bar_of_its_neighbours(trial):
    rows = [trial(1000 - 100 * at, tag) for at, tag in enumerate("abcde")]
    ax = kk.plot(tabulate(rows), "N", "time_us", kind="bar", size=3.3).axes[0]
    ax.figure.draw_without_rendering()
    boxes = [bar.get_window_extent() for bar in ax.patches]
    assert [text.get_window_extent().count_overlaps(boxes) for text in ax.texts] == [0] * 5


def test_tags_may_be_categories(trial):
    table = tabulate([trial(10), trial(20, "torch")]).astype({"tag": "category", "status": "category"})
    assert bars(kk.plot(table, "case", "time_us")) == {"kernelkit": [10], "torch": [20]}


def test_bars_against_a_size_show_each_ones_roof(trial):
    table = tabulate(trial(dims={"N": n}, flop=flop) for n, flop in ((1, 1e10), (2, 1e11)))
    ax = kk.plot(table, "N", kind="bar").axes[0]
    assert [line[0, 1] for line in ax.collections[0].get_segments()] == pytest.approx([320, 800])
    assert [text.get_text() for text in ax.get_legend().texts] == ["kernelkit", "measured roof"]


def test_baselines_get_bars_of_speedup_only_if_the_cases_have_several(trial):
    rows = [trial(tag=tag, op=op) for op in "abc" for tag in ("kernelkit", "torch")]
    table = tabulate([*rows, trial(100, "torch.compile", "a", role="baseline")])
    assert list(bars(kk.plot(table, "op", "speedup"))) == ["kernelkit"]
    assert list(bars(kk.plot(table.query("op == 'a'"), "op", "speedup"))) == ["kernelkit", "torch", "torch.compile"]


def test_an_op_with_no_flops_gets_no_bar_of_throughput(trial):
    figure = kk.plot(tabulate([trial(op="copy", flop=0), trial()]), "op")
    assert bars(figure) == {"kernelkit": [500]}
    assert figure.axes[0].get_legend().get_title().get_text() == "cases with no FLOPs left out: 1"


def test_a_low_figure_names_every_bar_or_says_that_it_does_not(trial):
    table = tabulate(trial(op=f"operation_{n}") for n in range(30))
    wide, narrow = (kk.plot(table, "op", size=(across, 2.5)).axes[0] for across in (7, 3.3))
    assert [tick.get_text() for tick in wide.get_xticklabels()] == list(table["op"])
    notes = [ax.get_legend().get_title().get_text() for ax in (wide, narrow)]
    assert notes == ["", "no room to name all 30"]
