import pytest

from kernelkit.core.errors import InputError
from kernelkit.reporting.figures import plot
from kernelkit.reporting.table import tabulate


def lines(figure):
    ax = figure.axes[0]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    return {label: line.get_xydata().round(3).tolist() for label, line in zip(labels, ax.lines, strict=True)}


def test_a_line_per_tag_with_intervals(trial):
    sizes = [(2, 200), (1, 400)]
    figure = plot(
        tabulate(trial(time, tag, dims={"M": n, "N": n}) for n, time in sizes for tag in ("_a", "torch")), "N"
    )
    speeds = [[1, 250], [2, 500]]
    assert lines(figure) == {"_a": speeds, "torch": speeds, "measured roof": [[1, 800], [2, 800]]}
    assert figure.axes[0].collections[0].get_segments()[0][:, 1] == pytest.approx([250 / 1.01, 250 / 0.99])


def test_against_a_knob_the_best_trial_counts_and_a_baseline_is_a_level(trial):
    rows = [trial(100 * rows + other, schedule={"rows": rows, "other": other}) for rows in (1, 2) for other in (7, 3)]
    drawn = lines(plot(tabulate([*rows, trial(150, "torch")]), "rows", "time_us"))
    assert drawn == {"kernelkit": [[1, 103], [2, 203]], "torch": [[0, 150], [1, 150]]}


def test_devices_and_free_dims_get_their_own_lines(trial):
    rows = [trial(dims={"B": b, "N": n}, device=device) for b in (1, 8) for n in (1, 2, 3) for device in "XY"]
    names = {f"kernelkit, {device}, B={b}" for device in "XY" for b in (1, 8)}
    assert set(lines(plot(tabulate(rows), "N"))) == {*names, "measured roof"}


def test_an_option_that_is_no_number_is_a_category(trial):
    rows = [trial(case_id=flag, options=f'{{"causal":{flag}}}') for flag in ("true", "false")]
    assert [tick.get_text() for tick in plot(tabulate(rows), "causal").axes[0].get_xticklabels()] == ["False", "True"]


@pytest.mark.parametrize(
    ("changes", "x", "y", "message"),
    [
        ({}, "n", "tflops", "did you mean 'N'"),
        ({}, "N", "tflop", "did you mean 'tflops'"),
        ({"mode": "wrapper"}, "N", "tflops", "wrapper mode has only time_us"),
        ({"status": "crashed"}, "N", "tflops", "no trial passed.*1 crashed"),
    ],
)
def test_what_cannot_be_plotted_is_named(trial, changes, x, y, message):
    with pytest.raises(InputError, match=message):
        plot(tabulate([trial(**changes)]), x, y)


def test_large_sizes_are_not_written_as_an_offset_or_a_power(trial):
    ax = plot(tabulate(trial(dims={"N": n}) for n in (50_000_000, 70_000_000)), "N").axes[0]
    assert "60M" in [tick.get_text() for tick in ax.get_xticklabels()]


def test_throughput_against_size_shows_its_roof(trial):
    rows = [trial(dims={"N": n}, flop=flop) for n, flop in ((1, 1e10), (2, 1e11))]
    assert lines(plot(tabulate(rows), "N"))["measured roof"] == [[1, 320], [2, 800]]


@pytest.mark.parametrize("run", ["first", "second"])
def test_of_two_runs_the_last_is_drawn_and_the_figure_says_so(trial, run):
    table = tabulate([trial(400, run=run, timestamp="2026-02-01T00:00:00+00:00"), trial(200)])
    figure = plot(table, "N", "time_us")
    assert lines(figure) == {"kernelkit": [[4096, 400]]}
    assert figure.axes[0].get_legend().get_title().get_text() == "the last of 2 runs"
    assert [time for _, time in plot(table, "timestamp", "time_us").axes[0].lines[0].get_xydata()] == [200, 400]


def test_many_series_get_a_legend_of_tags_and_variants(trial):
    rows = [trial(tag=tag, dims={"B": b, "N": n}) for tag in "xyz" for b in (2, 4, 1) for n in (1, 2)]
    ax = plot(tabulate(rows), "N", "time_us").axes[0]
    key = {text.get_text(): line for text, line in zip(ax.get_legend().texts, ax.get_legend().get_lines(), strict=True)}
    assert list(key) == ["x", "y", "z", "B=1", "B=2", "B=4"] and len(ax.lines) == 9
    for line in ax.lines:
        tag, variant = line.get_label().split(", ")
        assert (line.get_color(), line.get_linestyle()) == (key[tag].get_color(), key[variant].get_linestyle())


def test_many_variants_get_a_panel_each_on_one_scale(trial):
    cases = [{"B": 2**b, "N": n} for b in range(7) for n in (1, 2)]
    table = tabulate(trial(100 * dims["B"], tag, dims=dims) for dims in cases for tag in ("mine", "torch"))
    figure = plot(table, "N", size=3.3)
    assert [ax.get_title() for ax in figure.axes] == [f"B={2**b}" for b in range(7)]
    assert len({ax.get_ylim() for ax in figure.axes}) == 1
    assert [text.get_text() for text in figure.legends[0].texts] == ["mine", "torch", "measured roof"]
    assert len(plot(table, "N", size=(3.3, 2.5)).axes) == 1


def test_variants_too_many_to_match_are_not_named(trial):
    legend = (
        plot(tabulate(trial(op=f"op{n}", dims={"N": n}) for n in range(1, 31)), "N", "time_us").axes[0].get_legend()
    )
    assert [text.get_text() for text in legend.texts] == ["kernelkit"]
    assert legend.get_title().get_text() == "30 cases, not named"


def test_markers_that_would_pile_up_become_named_bars(trial):
    def names(figure):
        return [tick.get_text() for tick in figure.axes[0].get_xticklabels()]

    tags = tabulate(trial(tag=tag) for tag in "abcdefg")
    assert names(plot(tags, "N")) == list("abcdefg")
    assert plot(tags, "N").axes[0].get_legend() is None
    assert names(plot(tags, "N", kind="line")) == ["4096"]
    shapes = tabulate(trial(dims={"M": m, "N": 8}) for m in (64, 32, 16, 8, 4, 2, 1))
    assert names(plot(shapes, "N")) == [f"N=8, M={2**m}" for m in range(7)]


def test_at_a_tie_neither_line_hides_the_other(trial):
    ours, theirs, _ = plot(tabulate([trial(tag="torch"), trial()]), "N").axes[0].lines
    assert ours.get_zorder() > theirs.get_zorder() and ours.get_markersize() < theirs.get_markersize()


@pytest.mark.parametrize(
    ("others", "note"),
    [
        ({"M": (8, 4, 2)}, "M goes from 8 to 2"),
        ({"M": (1, 2, 3), "K": (1, 2, 3)}, "M=K=N"),
        ({"M": (1, 2, 3), "K": (5, 9, 7)}, "M=N; the cases also differ in K"),
        ({"M": (5, 5, 5)}, ""),
    ],
)
@pytest.mark.parametrize("kind", ["line", "bar"])
def test_dims_that_change_along_with_x_are_named(trial, others, note, kind):
    rows = [trial(dims={name: sizes[at] for name, sizes in others.items()} | {"N": at + 1}) for at in range(3)]
    assert plot(tabulate(rows), "N", kind=kind).axes[0].get_legend().get_title().get_text() == note


def test_the_legend_speaks_only_of_the_cases_that_have_x(trial):
    rows = [trial(op="copy", dims={"KEPT": n}, flop=0) for n in (1, 2)] + [trial(dims={"N": n}) for n in (1, 2)]
    notes = [plot(tabulate(rows), x).axes[0].get_legend().get_title().get_text() for x in ("KEPT", "N")]
    assert notes == ["no FLOPs; see gbps", ""]
