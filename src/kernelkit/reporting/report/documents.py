"""The report as text: HTML, Markdown and LaTeX. In each, a name or a reason stays plain text."""

import base64
import hashlib
import re
from pathlib import Path

import jinja2
import pandas as pd

from kernelkit.core.paths import write_atomically
from kernelkit.reporting.figures.canvas import number
from kernelkit.reporting.latex import escape as latex_escape
from kernelkit.reporting.names import case_names, case_title, shortened
from kernelkit.reporting.outcomes import RESOURCES
from kernelkit.reporting.report.figures import Drawing
from kernelkit.reporting.report.summary import Summary, heading

PAGE_ROWS = 1000
PAPER_TABLES = ["Overall", "By family", "By op", "Cases"]
PAPER_OMITS = ["ceiling", "speedup_low", "speedup_high", "outcome", "schedule", *RESOURCES]


def write_documents(summary: Summary, figures: dict[str, list[Drawing]], out: Path) -> list[Path]:
    texts = {"report.html": _html(summary, figures), "report.md": _markdown(summary), "tables.tex": _latex(summary)}
    for name, text in texts.items():
        write_atomically(out / name, text)
    return [out / name for name in texts]


def _grid(table: pd.DataFrame) -> tuple[list[bool], list[list[str]]]:
    """Which columns hold numbers, and the cells as text, headings first."""
    titles, kinds = zip(*map(heading, table.columns), strict=True)
    body = [list(map(_cell, row, kinds)) for row in table.itertuples(index=False)]
    return list(map(bool, kinds)), [list(titles), *body]


def _cell(value: float | str, kind: str) -> str:
    if isinstance(value, str):
        return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", value).split())
    return "" if pd.isna(value) else number(value) if kind == "n" else format(value, kind)


def _html(summary: Summary, figures: dict[str, list[Drawing]]) -> str:
    """The page's policy lets only its own script run, which it knows by a digest."""
    folder = Path(__file__).parent
    loader = jinja2.FileSystemLoader(folder)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters["embed"] = lambda path: "data:image/svg+xml;base64," + base64.b64encode(path.read_bytes()).decode()
    script = (folder / "tables.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return pages.get_template("page.html").render(
        summary=summary, figures=figures, grid=_grid, most=PAGE_ROWS, script=script, digest=digest
    )


def _markdown(summary: Summary) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]|$~#]", r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;")

    def blocks(tables: dict[str, pd.DataFrame], level: str) -> list[str]:
        found = []
        for name, table in tables.items():
            numeric, rows = _grid(table)
            lines = [" | ".join(map(escape, row)) for row in rows]
            lines.insert(1, " | ".join("--:" if right else "---" for right in numeric))
            found += [f"{level} {name}", "\n".join(f"| {line} |" for line in lines)]
        return found

    parts = ["# Kernel report", escape(summary.verdict), *blocks(summary.opening, "##")]
    for section in summary.sections:
        parts += [f"## {escape(section.title)}", escape(section.remarks), *blocks(section.tables, "###")]
    return "\n\n".join(filter(None, parts)) + "\n"


def _for_paper(table: pd.DataFrame) -> pd.DataFrame:
    """Narrow enough for a landscape page: cases and ops are named as in the figures, and flags by their first word."""
    table = table.drop(columns=PAPER_OMITS, errors="ignore")
    if "case_id" in table:
        table["case_id"] = shortened(list(table["case_id"].map(case_names(table["case_id"]))))
    if "op" in table:
        table["op"] = shortened(list(table["op"]))
    if "flags" in table:
        table["flags"] = [", ".join(dict.fromkeys(re.findall(r"(?:^|;)\s*(\w+)", text))) for text in table["flags"]]
    return table


def _latex(summary: Summary) -> str:
    lines = [r"% Needs \usepackage{booktabs,longtable}."]
    for section in summary.sections:
        subject = latex_escape(f"{case_title(section.rows['case_id'])} · {section.title}")
        for name in filter(section.tables.__contains__, PAPER_TABLES):
            numeric, rows = _grid(_for_paper(section.tables[name]))
            head, *body = (" & ".join(map(latex_escape, row)) + r" \\" for row in rows)
            lines += [
                "",
                r"{\footnotesize",
                r"\begin{longtable}{" + "".join("r" if right else "l" for right in numeric) + "}",
                rf"\caption{{{name}: {subject}}} \\",
                r"\toprule",
                head,
                r"\midrule",
                r"\endhead",
                *body,
                r"\bottomrule",
                r"\end{longtable}}",
            ]
    return "\n".join(lines) + "\n"
