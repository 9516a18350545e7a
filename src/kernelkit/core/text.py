"""The one reader of the text files that people write or save."""

import re
import tomllib
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from kernelkit.core.errors import InputError, SpecError

MAX_DEPTH = 16
MAX_TOML_BYTES = 1 << 20
# tomllib takes quadratic time over the parts of a dotted key.
_DEEP_KEY = re.compile(rf"""(?:^|[{{,\[])[ \t]*(?:[\w"'-]+[ \t]*\.[ \t]*){{{MAX_DEPTH}}}""", re.MULTILINE)
TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH} levels"


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """In the encoding that a byte order mark names, or else in UTF-8 or Windows-1252. Line ends stay as they are."""
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise SpecError(path, None, f"cannot read it: {error.strerror}") from None
    if max_bytes is not None and len(raw) > max_bytes:
        raise SpecError(path, 1, f"the file is larger than the limit of {max_bytes >> 10} KiB")
    if not raw:  # UnicodeDammit would log that it failed.
        return ""
    return UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces, and YAML refuses a tab even at the end of a line."""
    return "\n".join(line.rstrip(" \t") for line in re.split(r"\r\n?|\n", text.replace("\xa0", " ")))


def parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text := plain_spaces(text.removeprefix("\ufeff"))):
        raise InputError(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError as error:
        raise InputError(f"not valid TOML: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TOML_BYTES)
    try:
        return parse_toml(text)
    except InputError as error:
        raise SpecError(path, None, str(error)) from None
