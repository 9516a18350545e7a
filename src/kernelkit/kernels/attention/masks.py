"""Which keys a query sees."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from kernelkit.core.errors import InputError, unknown
from kernelkit.kernels.common.sizes import Size, is_static

ALIGNMENTS = ("start", "end")
WIDEST_WINDOW = 2**30
"""Keeps the window's first key within 32 bits."""


@dataclass(frozen=True)
class Mask:
    keys: Size
    causal: bool
    """A query then sees the keys up to the one at which it stands."""
    window: int | None = None
    """It sees only the last so many of those."""
    shift: Size = 0
    """Query i stands at key i + shift."""
    may_be_empty: bool = False
    """Whether `keys` may be 0, as in a packed sequence."""

    @property
    def is_plain(self) -> bool:
        """Whether every query sees the first key. Otherwise some may see none."""
        return not self.may_be_empty and self.window is None and is_static(self.shift) and self.shift == 0

    def key_end(self, queries: Any) -> Any:
        """Where the keys that the first `queries` queries see come to an end."""
        return T.min(queries + self.shift, self.keys) if self.causal else self.keys

    def first_key(self, query: Any) -> Any:
        return 0 if self.window is None else T.max(query + self.shift - self.window + 1, 0)

    def last_key(self, query: Any) -> Any:
        return T.min(query + self.shift, self.keys - 1) if self.causal else self.keys - 1

    def sees(self, query: Any, key: Any) -> Any:
        before = key <= self.last_key(query)
        return before if self.window is None else T.And(before, key >= self.first_key(query))

    def kv_steps(self, row: Any, block_m: int, block_n: int) -> Any:
        """The tile of queries from `row` on need visit no tile of keys from this one on. It is at least 1."""
        end = self.key_end(row + block_m)
        return T.ceildiv(end if self.is_plain else T.max(end, 1), block_n)

    def first_step(self, row: Any, kv_steps: Any, block_n: int) -> Any:
        """Nor need it visit those before this one. That leaves at least one."""
        return 0 if self.window is None else T.min(self.first_key(row) // block_n, kv_steps - 1)

    def query_steps(self, key: Any, keys: int, queries: Size, step: int) -> tuple[Any, Any]:
        """The range of the tiles of queries that see some of so many keys from `key` on. It is never empty."""
        end = T.ceildiv(queries, step)
        if not self.causal:
            return 0, end
        first = T.min(T.max(key - self.shift, 0) // step, end - 1)
        if self.window is None:
            return first, end
        return first, T.clamp(T.ceildiv(key + keys - self.shift + self.window - 1, step), first + 1, end)


def mask_of(queries: Size, keys: Size, causal: bool, window: int | None = None, align: str = "start") -> Mask:
    """From an op's options. A window ends where its query stands, and so is causal."""
    if align not in ALIGNMENTS:
        raise InputError(f"attention: {unknown('align', align, ALIGNMENTS)}")
    if window is not None and (type(window) is not int or window < 1):
        raise InputError(f"attention: window must be a whole number of keys, at least 1, or None; not {window!r}")
    causal = causal or window is not None
    return Mask(keys, causal, window and min(window, WIDEST_WINDOW), keys - queries if causal and align == "end" else 0)


@T.macro
def apply(mask: Mask, scores: Any, row: Any, column: Any, group: int = 1) -> None:
    """Sets the hidden scores of the tile at (`row`, `column`) to -inf. A tile that hides none costs one comparison.

    Each query has `group` rows in turn.
    """
    block_m, block_n = map(int, scores.shape)
    if column + block_n > mask.key_end(row // group + 1):
        for i, j in T.Parallel(block_m, block_n):
            last = mask.last_key((row + i) // group)
            scores[i, j] = T.Select(j <= last - column, scores[i, j], -T.infinity("float32"))
    if mask.window is not None:  # noqa: SIM102 (This is decided while tracing, and the next at run time.)
        if column < mask.first_key((row + block_m - 1) // group):
            for i, j in T.Parallel(block_m, block_n):
                first = mask.first_key((row + i) // group)
                scores[i, j] = T.Select(j >= first - column, scores[i, j], -T.infinity("float32"))
