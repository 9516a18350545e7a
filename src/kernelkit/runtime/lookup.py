"""`kk.op` and `kk.ops`: the ops that the specs declare."""

import functools
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling

from kernelkit.core.errors import require_type
from kernelkit.core.paths import start
from kernelkit.spec import registry

if TYPE_CHECKING:
    import pandas as pd

    from kernelkit.runtime.operator import Operator
    from kernelkit.spec.cases import Case

rechecks = 0
"""Each op compares itself with the user's files at its first call after this has changed."""


def recheck() -> None:
    """Whatever is about to be checked or timed must run the files as they are, however it reaches an op."""
    global rechecks
    rechecks += 1


@functools.cache
def op_in(name: str, folder: str) -> "Operator":
    from kernelkit.runtime.operator import Operator  # Loads TileLang.

    return Operator(registry.find(name, Path(folder)), Path(folder))


_TRACED = ModuleType("traced_ops")
"""torch.compile can take text from a function that it does not trace, but an object only from where it is kept."""


def _keep_for_tracing(name: str) -> str:
    found = op_in(name, start())
    setattr(_TRACED, attribute := f"op_{id(found)}", found)
    return attribute


# This is all that `torch.compiler.assume_constant_result` does, after it has spent seconds importing torch._dynamo.
_keep_for_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def op(name: str) -> "Operator":
    """The op of this name, from your project or else the library, as a function of torch tensors."""
    if is_compiling():
        return getattr(_TRACED, _keep_for_tracing(name))
    if type(name) is not str:
        require_type("an op's name", name, str, "text")
    found = op_in(name, start())
    if found.live.own_files:
        found.live.refresh_if_saved()
    return found


def op_of(case: "Case") -> "Operator":
    """The op whose own kernels the case has."""
    return case.fused or op(case.op)


def is_op_of(case: "Case", kernel: Any) -> bool:
    """Whether it is that op. It goes by the type's name, since importing the type would load TileLang."""
    if case.fused:
        return kernel is case.fused
    return type(kernel).__name__ == "Operator" and kernel.name == case.op and bool(case.kernel_map)


def ops() -> "pd.DataFrame":
    """A table of all ops, with the columns `op`, `family`, `status`, `dtypes` and `ref_api`."""
    import pandas as pd

    rows = [
        (name, spec.family, spec.op.status, list(spec.op.dtypes), spec.op.ref_api or "")
        for name, spec in registry.specs().items()
        if spec.op
    ]
    table = pd.DataFrame(rows, columns=["op", "family", "status", "dtypes", "ref_api"])
    return table.sort_values(["family", "op"], ignore_index=True)
