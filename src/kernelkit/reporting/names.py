"""Short names for cases and values: what sets them apart, and no digest."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

LONG_NAME = 48
"""A longer name keeps only the parts that are needed to tell it from the others, and ends in an ellipsis."""
LONG_WORD = 44
"""In letters. Two columns of such names fit across the overview."""

_SEPARATOR = re.compile(r"[/,](?![^\[(]*[\])])")
_DIGEST = re.compile(r"(?:^|[#-])[0-9a-f]{8}$")
_UNREMARKABLE = re.compile(r"(?!validate=)\w+=(False|None|identity|)|validate=True|eps=.*")
"""An option that is off or empty, validation as every op has it by default, and an epsilon, which costs no time."""


def _parts(case_id: str) -> dict[str, str]:
    """The parts of `op/dtype/M=1,N=2/suffix` after the op. A setting goes by its name, and any other by itself."""
    parts = {}
    for part in _SEPARATOR.split(case_id)[1:]:
        if text := _DIGEST.sub("", part):
            parts[text.partition("=")[0] if "=" in text else f"={text}"] = text
    return parts


def _op(case_id: str) -> str:
    return _SEPARATOR.split(case_id)[0]


def case_title(case_ids: Iterable[str]) -> str:
    """What the cases share, as in `softmax · float16 · M=4096`, without the options that say nothing."""
    ids = list(dict.fromkeys(case_ids))
    ops, parts = list(dict.fromkeys(map(_op, ids))), list(map(_parts, ids))
    shared = [text for name, text in parts[0].items() if all(other.get(name) == text for other in parts)]
    words = [text for text in shared if "=" not in text]
    settings = [text for text in shared if "=" in text and len(ops) == 1 and not _UNREMARKABLE.fullmatch(text)]
    return " · ".join(
        filter(None, [", ".join(ops) if len(ops) <= 3 else f"{len(ops)} ops", *words, ", ".join(settings)])
    )


def case_names(case_ids: Iterable[str]) -> dict[str, str]:
    """A distinct name for each case, from the parts in which it differs from the others of its op."""
    by_op: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    for case_id in dict.fromkeys(case_ids):
        by_op[_op(case_id)][case_id] = _parts(case_id)
    names = {}
    for op, cases in by_op.items():
        for case_id, difference in zip(cases, _differences(list(cases.values())), strict=True):
            names[case_id] = f"{op} {difference}".strip() if len(by_op) > 1 or not difference else difference
    return numbered(names)


def _differences(cases: list[dict[str, str]]) -> list[str]:
    def values(name: str) -> tuple[str, ...]:
        return tuple(case.get(name, "").partition("=")[2] or case.get(name, "") for case in cases)

    # Dims that are equal in every case are written once, as M=N=K=4096.
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(dict.fromkeys(name for case in cases for name in case), key=lambda name: name[:1] != "="):
        if len(set(values(name))) > 1:
            groups[values(name)].append(name)

    def written(columns: list[tuple[str, ...]]) -> list[str]:
        prefixes = ["".join(f"{name}=" for name in groups[column] if name[:1] != "=") for column in columns]
        return [
            " ".join(prefix + column[at] for prefix, column in zip(prefixes, columns, strict=True) if column[at])
            for at in range(len(cases))
        ]

    kept = list(groups)
    for column in sorted(reversed(kept), key=lambda column: len(set(column))):
        others = [other for other in kept if other != column]
        if max(map(len, written(kept))) > LONG_NAME and len(set(written(others))) == len(set(written(kept))):
            kept = others
    dropped = written([column for column in groups if column not in kept])
    return [f"{name} …" if rest else name for name, rest in zip(written(kept), dropped, strict=True)]


def value_names(values: Iterable[str]) -> dict[str, str]:
    """A knob's value that is a function is stored as `name#digest`."""
    return numbered({value: re.sub(r"#[0-9a-f]{8}\b", "", value) for value in values})


def shortened(names: Sequence[str]) -> list[str]:
    """Very long words lose their middle, at underscores if they have any, unless that would make two names alike."""

    def cut(match: re.Match[str]) -> str:
        word = re.sub("_+", "_", match[0]).rstrip("_")
        if len(word) <= LONG_WORD:
            return word
        head, tail = word[: LONG_WORD // 2], word[1 - LONG_WORD // 2 :]
        return f"{head.rsplit('_', 1)[0]}…{tail.split('_', 1)[-1]}"

    short = {name: re.sub(rf"\S{{{LONG_WORD + 1},}}", cut, name) for name in names}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else name for name in names]


def numbered(names: Mapping[str, str]) -> dict[str, str]:
    """Equal names get a number each, in their order."""
    keys = defaultdict(list)
    for key, name in names.items():
        keys[name].append(key)
    return {key: f"{name} ({keys[name].index(key) + 1})" if keys[name][1:] else name for key, name in names.items()}
