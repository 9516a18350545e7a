"""What the panels say. Every piece of a user's text is escaped here."""

import json
import traceback
from html import escape

import pandas as pd

from kernelkit.core.errors import InputError, summary
from kernelkit.measure.checking.verdict import Verdict
from kernelkit.measure.comparison import Row
from kernelkit.reporting.figures.canvas import number
from kernelkit.reporting.figures.rows import rate

STYLE = """<style>
.kk-explorer .widget-html-content { line-height: 1.5; min-width: 0 }
.kk-explorer pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
.kk-explorer select[size] { font-family: var(--jp-code-font-family, monospace); font-size: 12px }
.kk-explorer .widget-tab-contents { padding: 8px; max-height: 480px }
.kk-explorer .widget-readout { min-width: 40px }
.kk-explorer .jupyter-matplotlib-canvas-div { border: none }
.kk-explorer .kk-map-label { justify-content: center; align-items: center; display: flex }
.kk-explorer .kk-cell.kk-winner { border-radius: 14px; box-shadow: 0 0 0 2px var(--jp-ui-font-color0, black) }
.kk-explorer .kk-cell.kk-current { outline: 2px dashed #D55E00; outline-offset: -3px }
.kk-badge { color: white; background: #B3261E; border-radius: 3px; padding: 1px 7px; font-weight: 600 }
.kk-badge.kk-ok { background: #00795A }
.kk-quiet { opacity: 0.7 }
.jp-OutputArea-child:has(.kk-live) + .jp-OutputArea-child { display: none }
</style>"""


def quiet(text: str) -> str:
    return f'<span class="kk-quiet">{escape(text)}</span>'


def heading(title: str, detail: str = "") -> str:
    return f"<b>{escape(title)}</b> {quiet(detail)}"


NO_COMPARISON = quiet("Pin a schedule, move to another, and press Compare.")


def code(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def error(raised: Exception) -> str:
    text = str(raised) if isinstance(raised, InputError) else "".join(traceback.format_exception(raised, limit=-3))
    return f'<span class="kk-badge">error</span>{code(text)}'


def refusal(name: str, value: object, raised: Exception) -> InputError:
    """One sentence, whatever was raised."""
    cause = str(raised) if isinstance(raised, InputError) else summary(raised)
    return InputError(f"{name}={value} was put back: {' '.join(cause.split())}")


def knobs(schedule: str) -> str:
    return " ".join(f"{name}={value}" for name, value in json.loads(schedule).items()) or "no knobs"


def verdict(found: pd.DataFrame) -> str:
    """Of the one row in `found`."""
    row = found.to_dict("records")[0]
    if row["status"] != "ok":
        return f'<span class="kk-badge">{escape(row["status"].replace("_", " "))}</span> {escape(row["reason"])}'
    column, factor, unit = rate(found)
    spread = f" (95%: {number(row['time_low_us'])} to {number(row['time_high_us'])})" if row["time_low_us"] > 0 else ""
    parts = [f"<b>{number(row['time_us'])} µs</b>{quiet(spread)}", f"{number(row[column] * factor)} {unit}"]
    if row["sol"] > 0:
        parts.append(f"{row['sol']:.1%} of the {row['ceiling']} {row['bound']} roof")
    if row["baseline"]:
        parts.append(f"speedup <b>{speedup(row)}</b> over {escape(row['baseline'])}{_certainty(row)}")
    parts += [escape(text) for text in (*row["flags"].split(";"), row["note"]) if text]
    if row["tolerance"] != "default":
        parts.append(escape(f"tolerance overridden: {row['tolerance']}"))
    return f'<span class="kk-badge kk-ok">correct</span> {" · ".join(parts)}'


def error_map(failed: Verdict | None) -> str:
    """The verdict's own HTML, less the reason, which is shown already."""
    return failed._repr_html_().partition("</p>")[2] if failed is not None else ""


def failed_baselines(rows: pd.DataFrame) -> str:
    failed = rows.loc[rows["status"] != "ok", ["tag", "status", "reason"]].itertuples()
    return "<br>".join(quiet(f"The baseline {row.tag} has no time ({row.status}): {row.reason}") for row in failed)


def speedup(row: Row) -> str:
    return f"{row['speedup']:#.3g}".rstrip(".") + "×" if row["speedup"] > 0 else ""


def _certainty(row: Row) -> str:
    if not row["speedup_low"] > 0:
        return "" if row["final"] else quiet(" (timed apart)")
    return quiet(f" (95%: {row['speedup_low']:.3g} to {row['speedup_high']:.3g}, a {row['outcome']})")


def line(row: Row) -> str:
    """A row of the list of trials, which is plain text."""
    outcome = f"{number(row['time_us'])} µs" if row["status"] == "ok" else row["status"].replace("_", " ")
    ratio = speedup(row) and f"speedup {speedup(row):<7}"
    return f"{outcome:>13}   {ratio:15} {'finalist' if row['final'] else '':8}   {knobs(row['schedule'])}"


def comparison(pair: pd.DataFrame, timed_again: bool) -> str:
    """The pinned row is the baseline of the other."""
    rows = (
        f"<tr><th>{name}</th><td><code>{escape(knobs(pair['schedule'][at]))}</code><br>{verdict(shown)}</td></tr>"
        for at, name, shown in ((0, "pinned", pair[:1].assign(baseline="")), (1, "current", pair[1:]))
    )
    note = quiet("Checked again and timed interleaved.") if timed_again else ""
    return f'{note}<table cellpadding="6">{"".join(rows)}</table>'


def copy_button(text: str) -> str:
    """Only the browser can reach the clipboard, so this one is no widget."""
    action = "navigator.clipboard.writeText(this.value).then(() => this.innerText = 'Copied')"
    traits = f'value="{escape(text)}" onclick="{action}"' if text else "disabled"
    return f'<button class="jupyter-button widget-button" style="width: 110px" {traits}>Copy winner</button>'
