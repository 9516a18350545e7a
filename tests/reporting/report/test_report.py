import html
import re
import resource
import signal
import zipfile

import pytest

from kernelkit.core.errors import InputError
from kernelkit.reporting.report import write_report
from kernelkit.reporting.table import tabulate
from kernelkit.reporting.tablefile import write_csv


@pytest.fixture
def report(tmp_path):
    def write(rows, old=None):
        write_csv(tabulate(rows), tmp_path / "new" / "results.csv")
        if old:
            write_csv(tabulate(old), tmp_path / "old.csv")
        return write_report([tmp_path / "new"], tmp_path / "out", tmp_path / "old.csv" if old else None)

    return write


def texts(report):
    """The HTML, the Markdown and the LaTeX."""
    return [file.read_text(encoding="utf-8") for file in report.files[:3]]


def test_statistics_count_each_case_once_and_keep_devices_apart(report, result):
    rows = [result(100, "torch", op) for op in "abcd"]
    rows += [result(25, op="a"), result(900, op="a", schedule='{"slow":1}'), result(200, op="b"), result(100, op="c")]
    rows += [result(1, op="d", status="wrong"), result(10, op="a", device="Y"), result(30, "torch", "a", device="Y")]
    markdown = texts(report(rows))[1]
    assert "| maps | mine | 4 | 3 | 1 | 1.260 | 0.500 | 4.000 | 1 | 1 | 1 |" in markdown
    assert "| maps | mine | 1 | 1 | 0 | 3.000 | 3.000 | 3.000 | 1 | 0 | 0 |" in markdown
    assert "| a/1 | mine | wrapper | warm | 25 | 10 |" in markdown


def test_a_history_reports_its_latest_run_and_its_drift(report, result):
    written = report(
        [result(time * n, n=n, day=day, mode="kernel") for day, time in ((9, 12), (2, 10)) for n in (1, 2)]
    )
    page, markdown, _ = texts(written)
    assert "| add/1 | mine | ok | 12 |" in markdown
    assert "| 10 | 12 | +20.0% |" in markdown
    names = ["1-1-roofline", "1-2-add-against-size", "1-3-drift"]
    assert [file.name for file in written.files[4:]] == [f"{name}.{kind}" for name in names for kind in ("svg", "pdf")]
    assert [link[:5] for link in re.findall(r'(?:src|href)="([^"#]+)"', page)] == ["data:"] * 3


def test_shapes_of_one_size_get_no_figure_against_size(report, result):
    rows = [result(10, case_id=f"add/{m}", dims=f'{{"M":{m},"N":{64 // m}}}') for m in (2, 4)]
    assert not report(rows).files[4:]
    rows += [result(10, case_id="add/8", dims='{"M":8,"N":8}'), result(10, n=2, dims='{"M":64,"N":2}')]
    assert not report(rows).files[4:]


def test_cases_of_different_kinds_get_no_figure_against_size(report, result):
    rows = [result(10, n=n, dims=f'{{"BANDED":{flag}}}') for n, flag in ((1, "false"), (2, "true"))]
    assert not report(rows).files[4:]
    rows = [
        result(10, n=n, case_id=f"add/{n},{flag}", dims=f'{{"N":{n},"BANDED":{flag}}}')
        for n in (1, 2)
        for flag in ("false", "true")
    ]
    assert report(rows).files[4].name == "1-1-add-against-size.svg"


def test_only_failures_and_slowdowns_beyond_the_noise_are_regressions(report, result):
    new = [
        result(120, op="slower"), result(103, op="slight"), result(120, op="noisy", noise=0.2), result(50, op="faster"),
        result(1, op="broken", status="crashed", cache=""), result(200, "torch", op="slower"),
    ]  # fmt: skip
    written = report(new, [result(100, row["tag"], row["op"]) for row in new] + [result(100, op="gone")])
    assert written.regressions == (
        "broken/1, mine (X, wrapper mode): crashed",
        "slower/1, mine (X, wrapper mode): 100.0 to 120.0 µs, +20.0%",
    )
    assert "| gone/1 | mine | X | wrapper | warm | missing | 100 |" in texts(written)[1]


def test_results_of_another_device_do_not_pass_as_no_regression(report, result):
    with pytest.raises(InputError, match="nothing to compare"):
        report([result(100)], [result(10, device="Y")])


def test_names_and_reasons_stay_text(report, result):
    tag, reason = r"=1+1 a_b $x$ \input|α", "{=A1}<script>alert(1)</script>"
    written = report([result(1, tag), result(1, tag, op="@b", status="wrong", reason=reason)])
    page, markdown, latex = texts(written)
    assert (page.count("<script"), markdown.count("<script")) == (1, 0)
    assert reason in html.unescape(page)
    assert r"=1+1 a\_b \$x\$ \\input\|" in markdown
    assert r"=1+1 a\_b \$x\$ \textbackslash{}input\textbar{}" in latex and r"\alpha" in latex and latex.isascii()
    with zipfile.ZipFile(written.files[3]) as book:
        sheets = "".join(book.read(name).decode() for name in book.namelist() if "worksheets/" in name)
    assert not re.search("<f[ >]", sheets)
    assert f"<t>{tag}</t>" in sheets


def test_bad_paths_are_named(tmp_path, result):
    with pytest.raises(InputError, match=r"cannot read .*results\.csv"):
        write_report([tmp_path], tmp_path)
    write_csv(tabulate([result(1)]), tmp_path / "results.csv")
    with pytest.raises(InputError, match="cannot write"):
        write_report([tmp_path], tmp_path / "results.csv")


def test_two_runs_that_share_an_id_show_the_later_one_and_the_drift(tmp_path, result):
    for name, time, day in (("a", 10, 1), ("b", 12, 2)):
        write_csv(
            tabulate([result(time, day=day, run="digest"), result(2 * time, "torch", day=day, run="digest")]),
            tmp_path / name,
        )
    markdown = texts(write_report([tmp_path / name for name in "bab"], tmp_path / "out"))[1]
    assert "| add/1 | mine | ok | 12 |" in markdown
    assert re.search(r"\| add/1 \| mine \| 2 \|.*\| 10 \| 12 \| \+20.0% \|", markdown)


def test_a_second_report_leaves_no_figure_of_the_first(report, tmp_path, result):
    assert report([result(10, day=1), result(12, day=2)]).files[4:]
    (tmp_path / "out/figures/1-1-mine.svg").touch()
    report([result(10)])
    assert [file.name for file in (tmp_path / "out/figures").iterdir()] == ["1-1-mine.svg"]


def test_a_disk_that_fills_under_the_workbook_is_one_message(report, tmp_path, result):
    written = report([result(n, schedule=f'{{"a":{n}}}') for n in range(1, 200)])
    before = written.files[3].read_bytes()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # The page fits, and the sheet of trials does not.
    try:
        with pytest.raises(InputError, match=r"cannot write .*report\.xlsx"):
            write_report([tmp_path / "new"], tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert written.files[3].read_bytes() == before


def test_the_latex_names_cases_as_the_figures_do(report, result):
    rows = [result(1, n=n, case_id=f"add/float32/N={n}/0123abcd", flags="estimated flop;estimated x") for n in (1, 2)]
    latex = texts(report(rows))[2]
    assert re.search(r"caption.Cases: add .* float32", latex)
    assert re.search(r"\nN=2 & mine & ok & .* & estimated \\", latex)
