import shutil
import subprocess

import pytest

import kernelkit as kk
from kernelkit.core.errors import InputError
from kernelkit.reporting.table import tabulate

AWKWARD = ["a_b & 50% #1 $x^2$ {~}", r"\input{x}", "α-β µs é → ≤", '[x] <y> | "z" `w` --', "*star", "漢 😀"]


def body(text):
    return text.partition("\\midrule\n")[2].partition("\n\\bottomrule")[0].split("\n")


@pytest.fixture
def table(trial):
    times = {(64, "mine"): 12.345, (64, "torch"): 20, (1024, "mine"): 1234.5, (1024, "torch"): 999.96}
    return tabulate(trial(time, tag, dims={"N": n}) for (n, tag), time in times.items())


def test_the_best_of_a_row_is_bold_whichever_way_is_better(table):
    text = kk.latex(table, rows="N", columns="tag", value="time_us")
    assert text.startswith("\\begin{tabular}{rrr}\n\\toprule")
    assert body(text) == [r"64 & \textbf{12.3} & 20.0 \\", r"1024 & 1234 & \textbf{1000} \\"]
    assert body(kk.latex(table, "N", "tag", "gbps")) == [
        r"64 & \textbf{8100} & 5000 \\",
        r"1024 & 81.0 & \textbf{100} \\",
    ]


def test_cells_that_print_alike_are_marked_alike(trial):
    table = tabulate(trial(time, tag) for tag, time in {"a": 12.31, "b": 12.34, "c": 12.36}.items())
    assert body(kk.latex(table, "N")) == [r"4096 & \textbf{12.3} & \textbf{12.3} & 12.4 \\"]
    assert body(kk.latex(table, "N", digits=4)) == [r"4096 & \textbf{12.31} & 12.34 & 12.36 \\"]


def test_tags_compete_even_as_rows(table):
    assert body(kk.latex(table, "tag", "N")) == [r"mine & \textbf{12.3} & 1234 \\", r"torch & 20.0 & \textbf{1000} \\"]


def test_a_cell_has_its_winner_its_failure_or_a_dash(trial):
    rows = [trial(time, "a", dims={"N": 1}, schedule={"k": time}) for time in (5, 3)]
    rows += [trial(1, "b", dims={"N": 1}, status="compile_error"), trial(7, "b", dims={"N": 2})]
    assert body(kk.latex(tabulate(rows), "N")) == [
        r"1 & \textbf{3.00} & \textit{compile error} \\",
        r"2 & -- & \textbf{7.00} \\",
    ]


def test_cases_that_would_share_a_cell_get_rows_of_their_own(trial):
    text = kk.latex(tabulate(trial(m, dims={"M": m, "N": 8}) for m in (1, 2)), "N")
    assert [line.partition(" & \\")[0] for line in body(text)] == ["1 & 8", "2 & 8"]
    assert "\nM & N & kernelkit" in text


@pytest.mark.parametrize(("rows", "heading"), [("case", "dtype"), ("N", "dtype & N")])
def test_a_column_of_dtypes_is_headed_so(trial, rows, heading):
    table = tabulate(trial(dtype=dtype, case_id=f"matmul/{dtype}/N=4096") for dtype in ("float16", "float32"))
    assert f"\n{heading} & kernelkit" in kk.latex(table, rows)


def test_a_dim_that_an_op_lacks_is_a_dash(trial):
    rows = [trial(op="a", dims={"N": 8}), *(trial(op="b", dims={"M": m, "N": 8}) for m in (16, 2))]
    stubs = [line.partition(" & 8")[0] for line in body(kk.latex(tabulate(rows), "N"))]
    assert stubs == [r"a & \textendash{}", "b & 2", "b & 16"]


def test_text_is_escaped_into_ascii(trial):
    text = kk.latex(tabulate(trial(tag=tag) for tag in AWKWARD), "tag", "N")
    assert text.isascii()
    for expected in (r"a\_b \& 50\% \#1 \$x", r"\textbackslash{}input\{x\}", r"\ensuremath{\alpha}", "{[}x{]}"):
        assert expected in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_real_tex_compiles_it(trial, tmp_path):
    text = kk.latex(tabulate(trial(tag=tag) for tag in AWKWARD), "tag", "N")
    document = "\\documentclass{article}\\usepackage{booktabs}\\begin{document}\n" + text + "\\end{document}"
    (tmp_path / "t.tex").write_text(document)
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_units_need_no_font_that_tex_may_have_only_as_a_bitmap(table):
    assert r"Time (\ensuremath{\mu}s)" in kk.latex(table)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rows": "n"}, "did you mean 'N'"),
        ({"value": "gbs"}, "did you mean 'gbps'"),
        ({"rows": "tag"}, "different names"),
        ({"digits": 0}, "digits"),
        ({"better": "low"}, "did you mean 'lower'"),
    ],
)
def test_bad_arguments_are_named(table, options, cause):
    with pytest.raises(InputError, match=cause):
        kk.latex(table, **options)


def test_ops_with_a_dtype_each_share_a_row(trial):
    table = tabulate([trial(20, op="linear"), trial(10, op="scaled", dtype="float8_e4m3fn")])
    assert body(kk.latex(table, "N", "op")) == [r"4096 & 20.0 & \textbf{10.0} \\"]


@pytest.mark.parametrize(
    ("column", "better", "bold"),
    [
        ("ms", None, 0), ("Latency", None, 0), ("per_token_us", None, 0), ("val_loss", None, 0), ("cost", "lower", 0),
        ("tflops_per_w", None, 1), ("bytes_per_sec", None, 1), ("items", None, 1), ("saved_ms", "higher", 1),
    ],
)  # fmt: skip
def test_an_own_column_is_judged_by_its_name_or_as_told(trial, column, better, bold):
    table = tabulate([trial(1, "a"), trial(2, "b")]).assign(**{column: [1.5, 2.5]})
    (line,) = body(kk.latex(table, "N", value=column, better=better))
    assert ["textbf" in cell for cell in line.split("&")[1:]] == [bold == 0, bold == 1]


def test_a_dim_that_follows_another_is_shown(trial):
    table = tabulate(trial(dims={"M": 64 // n, "N": n}) for n in (2, 8))
    assert [line.partition(" & \\")[0] for line in body(kk.latex(table, "N"))] == ["2 & 32", "8 & 8"]
    assert "by N, M goes from 32 to 8}" in kk.latex(table, "tag", "N")


def test_an_op_leads_and_is_named_once(trial):
    rows = [trial(op="a"), *(trial(op="b", case_id=f"b/bfloat16/N=4096/{kind}") for kind in ("even", "odd"))]
    stubs = [line.partition(" & \\textbf")[0] for line in body(kk.latex(tabulate(rows), "op"))]
    assert stubs == [r"a & \textendash{}", "b & even", "b & odd"]


def test_no_flops_is_a_dash_and_a_count_has_no_decimals(trial):
    table = tabulate([trial(op="copy", flop=0), trial(op="matmul")]).assign(registers=[78.0, 168.0])
    assert body(kk.latex(table, "op", value="tflops")) == [r"copy & -- \\", r"matmul & \textbf{500} \\"]
    assert body(kk.latex(table, "op", value="registers")) == [r"copy & \textbf{78} \\", r"matmul & \textbf{168} \\"]
