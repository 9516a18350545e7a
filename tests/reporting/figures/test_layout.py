"""What holds for every figure."""

import io
import itertools
import pickle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text

import kernelkit as kk
from kernelkit.core.errors import InputError
from kernelkit.reporting.figures import change_figure
from kernelkit.reporting.figures.labels import Labels
from kernelkit.reporting.table import tabulate
from kernelkit.reporting.tablefile import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def changes(table):
    rows = table.drop_duplicates("case_id")
    change = np.linspace(-0.3, 0.4, len(rows))
    outcome = np.where(change > 0, "slower", "faster")
    return rows.assign(change=change, change_low=change, change_high=change, outcome=outcome, tolerance=0.05, by="time")


FIGURES = {
    "roofline": lambda table, **options: kk.roofline(table, **options),
    "lines": lambda table, **options: kk.plot(table, "N", **options),
    "bars": lambda table, **options: kk.plot(table, "case", "speedup", **options),
    "heatmap": lambda table, **options: kk.heatmap(table, "N", "block", **options),
    "change": lambda table, **options: change_figure(changes(table), **options),
}


@pytest.fixture
def results(trial):
    def make(cases):
        rows = []
        for n in range(1, cases + 1):
            counts = {
                "dims": {"BATCH": 32, "HEADS": 128, "N": 256 * n},
                "flop": 2e9 * n,
                "device": "NVIDIA H100 80GB HBM3",
            }
            rows += [trial(100 + n + block, schedule={"block": block}, **counts) for block in (16, 32)]
            rows.append(trial(150 + n, "torch", **counts))
        return tabulate(rows)

    return make


def shown(figure):
    """The boxes of the texts that are drawn."""
    boxes = {}
    with pytest.MonkeyPatch.context() as patch:
        figure.draw_without_rendering()
        patch.setattr(Text, "draw", lambda text, _: boxes.update({text: Text.get_window_extent(text)}))
        figure.draw_without_rendering()
    return {text: box.padded(-1) for text, box in boxes.items() if text.get_visible() and text.get_text()}


def assert_clear(figure):
    boxes = shown(figure)
    assert not [text for text, box in boxes.items() if figure.bbox.count_contains(box.get_points()) < 2]
    assert min(text.get_size() for text in boxes) >= 6
    level = [text for text in boxes if text.get_rotation() % 90 == 0]
    assert not [(a, b) for a, b in itertools.combinations(level, 2) if boxes[a].overlaps(boxes[b])]
    legends = [ax.get_legend().get_window_extent() for ax in figure.axes if ax.get_legend()]
    assert not any(box.overlaps(ax.bbox) for box in legends for ax in figure.axes)


def crossed(figure):
    """The level labels that a line touches."""
    figure.set_dpi(144)
    labels = {text: box for text, box in shown(figure).items() if text.axes and text in text.axes.texts}
    return [
        text.get_text()
        for text, box in labels.items()
        for line in text.axes.lines
        if not text.get_rotation() and line.get_linestyle() != "None"
        if line.get_path().transformed(line.get_transform()).intersects_bbox(box.padded(1 + line.get_lw()), False)
    ]


@pytest.mark.parametrize(("cases", "size"), [(1, 7), (6, (3.3, 2.8)), (50, 3.3)])
@pytest.mark.parametrize("draw", FIGURES.values(), ids=FIGURES)
def test_nothing_is_clipped_or_covered(results, draw, cases, size):
    figure = draw(results(cases), size=size)
    assert tuple(figure.get_size_inches())[: np.size(size)] == tuple(np.atleast_1d(size))
    assert_clear(figure)


@pytest.mark.parametrize("cases", [1, 6])
def test_the_overview_is_clear_at_its_own_size_and_at_another(results, cases):
    figure = kk.roofline(results(cases), title="Mine")
    assert_clear(figure)
    assert "Mine" in [text.get_text() for text in shown(figure)]
    figure.set_size_inches(3.3, 3)
    assert_clear(figure)


@pytest.mark.parametrize(("name", "layout"), [*((name, None) for name in FIGURES), ("roofline", "constrained")])
def test_given_axes_get_the_title_and_no_type_3_font(results, name, layout):
    figure, axes = plt.subplots(1, 2, figsize=(7, 3), layout=layout)
    plt.close(figure)
    for ax in axes:
        assert FIGURES[name](results(3), ax=ax, title="Cost in $ and $") is figure
    assert axes[0].get_title() == r"Cost in \$ and \$"
    assert_clear(figure)
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/Type3" not in pdf.getvalue() and b"/CIDFontType2" in pdf.getvalue()


@pytest.mark.parametrize("dpi", [170, 300])
def test_a_long_name_is_not_clipped_at_another_resolution(trial, dpi):
    figure = kk.roofline(tabulate(trial(op=f"residual_rmsnorm_{n}") for n in range(25)))
    figure.set_dpi(dpi)
    assert min(box.x0 for box in shown(figure).values()) >= 0


@pytest.mark.parametrize("name", ["bars", "change"])
def test_names_of_many_digits_are_not_clipped_at_another_resolution(trial, name):
    table = tabulate(trial(dims={"M": 4096 + n, "K": 4096 + n, "N": 14336 + n}) for n in range(6))
    figure = FIGURES[name](table.assign(speedup=1.0), size=3.3)
    for dpi in (72, 144):
        figure.set_dpi(dpi)
        assert min(box.x0 for box in shown(figure).values()) >= 0


def test_tight_layout_keeps_legends_off_the_axes_below(results):
    figure, (above, below) = plt.subplots(2, 1, figsize=(3.3, 6))
    plt.close(figure)
    kk.plot(results(2), "N", ax=above)
    kk.plot(results(2), "case", ax=below)
    figure.tight_layout()
    assert_clear(figure)


def test_panels_of_a_constrained_grid_leave_each_other_alone(results):
    figure, axes = plt.subplots(3, 1, figsize=(3.3, 7.5), layout="constrained")
    plt.close(figure)
    first = kk.roofline(results(6), ax=axes[0]).axes[0].bbox.extents
    FIGURES["heatmap"](results(6), ax=axes[1])
    FIGURES["bars"](results(6), ax=axes[2])
    assert_clear(figure)
    assert axes[0].bbox.extents == pytest.approx(first, abs=1)
    figure.suptitle("Three panels")
    axes[2].get_legend().remove()
    assert_clear(pickle.loads(pickle.dumps(figure)))
    assert_clear(figure)
    assert axes[2].get_legend() is None


def test_three_panels_across_a_page_keep_room_for_their_data(results):
    figure, axes = plt.subplots(1, 3, figsize=(7, 2.4), layout="constrained")
    plt.close(figure)
    for name, ax in zip(("roofline", "change", "lines"), axes, strict=True):
        FIGURES[name](results(6), ax=ax)
    assert_clear(figure)
    assert min(ax.get_position().height for ax in axes) > 0.33
    assert axes[0].get_title().endswith("\nNVIDIA H100 80GB HBM3")


def test_a_leader_does_not_run_through_other_points():
    ax = Figure((2, 2)).add_subplot(xlim=(0, 1), ylim=(0, 1))
    ax.plot([0.5] * 9, np.linspace(0.5, 0.3, 9), "o")
    labels = Labels(ax)
    assert labels.place("top", [(0.5, 0.5)], [(0, -1)], gap=36) is None
    assert labels.place("top", [(0.5, 0.5)], [(0, 1)], gap=36) == (0.5, 0.5)


def test_a_name_with_a_leader_stands_beside_no_other_point():
    ax = Figure((2, 2)).add_subplot(xlim=(0, 1), ylim=(0, 1))
    ax.plot([0.5, 0.32], [0.9, 0.53], "o")
    labels = Labels(ax)
    assert labels.place("name", [(0.5, 0.9)], [(0, -1)], gap=36) is None
    assert labels.place("name", [(0.5, 0.9)], [(0, -1)], gap=66) == (0.5, 0.9)


def test_a_label_keeps_off_each_stretch_of_a_bent_line():
    ax = Figure((2, 2)).add_subplot(xlim=(0, 1), ylim=(0, 1))
    ax.plot([0, 0.3, 1], [0, 0.9, 0.9])
    labels = Labels(ax)
    assert labels.place("on", [(0.45, 0.9)], [(1, 0)], gap=0) is None
    assert labels.place("off", [(0.45, 0.5)], [(1, 0)], gap=0) == (0.45, 0.5)


@pytest.mark.parametrize(("name", "size"), [("notebook-serving", None), ("memory-bound", 3.3), ("library", 7)])
def test_no_label_touches_a_roof(name, size):
    assert not crossed(kk.roofline(read_table(Path(__file__).parents[3] / "figures" / f"{name}.csv"), size=size))


def test_no_way_of_saving_embeds_a_type_3_font(results):
    figure, files = kk.plot(results(1), "N"), [io.BytesIO() for _ in range(3)]
    figure.savefig(files[0], format="pdf", bbox_inches="tight")
    pickle.loads(pickle.dumps(figure)).canvas.print_figure(files[1], format="pdf")
    with PdfPages(files[2]) as pages:
        pages.savefig(figure)
    assert [(file.getvalue()[:4], b"/Type3" in file.getvalue()) for file in files] == [(b"%PDF", False)] * 3


def test_a_tag_keeps_its_colour_and_differs_from_others_in_shape(trial):
    def looks(*tags):
        lines = kk.plot(tabulate(trial(tag=tag) for tag in tags), "N", "time_us").axes[0].lines
        return {line.get_label(): (line.get_color(), line.get_marker()) for line in lines}

    together = looks("mine", "a", "triton", "torch", "kernelkit")
    assert (looks("mine") | looks("torch", "triton")).items() <= together.items()
    assert [len(set(column)) for column in zip(*together.values(), strict=True)] == [5, 5]


def test_the_change_figure_shows_each_change_and_what_failed(results):
    table = changes(results(3)).reset_index(drop=True)
    table.loc[1, ["outcome", "change"]] = ["failing", np.nan]
    ax = change_figure(table, size=3.3).axes[0]
    assert [text.get_text() for text in ax.texts] == ["−30%", "failing", "+40%"]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["N=256", "N=512", "N=768"]


@pytest.mark.parametrize("options", [{"size": 0}, {"size": "wide"}, {"size": (3, 3, 3)}, {"title": 3}, {"ax": "left"}])
@pytest.mark.parametrize("draw", FIGURES.values(), ids=FIGURES)
def test_bad_options_are_named(results, draw, options):
    with pytest.raises(InputError, match=next(iter(options))):
        draw(results(1), **options)


@pytest.mark.parametrize("kind", ["line", "bar"])
def test_seven_variants_are_clear_in_one_column(trial, kind):
    cases = [{"B": 2**b, "N": 256 << n} for b in range(7) for n in range(6 if kind == "line" else 2)]
    figure = kk.plot(tabulate(trial(dims=dims) for dims in cases), "N", kind=kind, size=3.3)
    assert_clear(figure)
    low, high = figure.axes[-1].get_xlim()
    assert sum(low <= tick <= high for tick in figure.axes[-1].get_xticks()) > 1


def test_names_on_their_sides_are_clear(trial):
    assert_clear(kk.plot(tabulate(trial(op=f"operation_{n}") for n in range(30)), "op", size=(7, 2.5)))


def test_a_long_legend_is_not_clipped_at_another_resolution(trial):
    figure = kk.plot(
        tabulate(trial(tag=f"a_kernel_with_a_long_name_{n}") for n in range(12)), "N", kind="line", size=3.3
    )
    for dpi in (72, 120):
        figure.set_dpi(dpi)
        assert min(box.y0 for box in shown(figure).values()) >= 0


def test_a_hundred_long_names_are_listed_in_columns(trial):
    name = "conv_transposed_2D_asymmetric_input_asymmetric_kernel_strided__grouped____padded____dilated__"
    figure = kk.roofline(tabulate(trial(40 + 3 * n, op=f"{n}_{name}") for n in range(100)))
    assert_clear(figure)
    listed = [len(ax.get_yticks()) for ax in figure.axes[1:]]
    assert sum(listed) == 100 and max(listed) <= 50
    assert "≥200%" in [text.get_text() for text in shown(figure)]
