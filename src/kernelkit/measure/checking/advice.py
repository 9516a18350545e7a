"""What a verdict suggests, where the fault may lie in the case and not in the kernel."""

from collections.abc import Sequence

import torch

from kernelkit.measure.checking.casts import is_integer
from kernelkit.measure.checking.factors import TF32, factor_of
from kernelkit.measure.checking.slices import in_slices
from kernelkit.measure.checking.trace import Trace
from kernelkit.spec.cases import Case

ZEROED = (
    "it passes if its outputs start as zeros, so if it adds into them, build it with zeroed=True, "
    "or use torch.zeros where your own code allocates them"
)
COMPARE = "if several results are right, say what must agree with kk.case(..., compare=)"
TORCH_TOO = (
    "PyTorch's own result is about as far from the float64 truth, so the cause is likely a formula that loses digits "
    "on these inputs; to accept that, pass rtol= and atol="
)
OPTIONS = "a check passes only a case's tensors and options; bind other values, or add them to kk.case(..., options=)"


def on_exception(error: Exception) -> str:
    return OPTIONS if isinstance(error, TypeError) and "required" in str(error) else ""


def on_errors(
    case: Case,
    trace: Trace,
    round_name: str,
    failures: Sequence[tuple[torch.Tensor, torch.Tensor, float]],
    some_passed: bool,
) -> str:
    """`failures` has each wrong output with its truth and its error ratio."""
    if case.compare is None and not case.kernel_map and not case.forward:
        only_indices = all(is_integer(y.dtype) and y.element_size() >= 4 for y, _, _ in failures)
        if only_indices and (some_passed or "ties" in round_name):
            return f"only indices differ, as they may among ties; {COMPARE}"
        if all(_is_reordered(y, truth) for y, truth, _ in failures):
            return f"it has the right values in another order; {COMPARE}"
    if trace.depth and case.compute_dtype is None and case.dtype == "float32":
        worst = max(ratio for _, _, ratio in failures) * factor_of(case, trace, torch.float32).floor
        if TF32 / 16 < worst <= TF32:
            return 'errors this small may be TF32\'s, which kk.case(..., compute_dtype="tfloat32") allows'
    return ""


def _is_reordered(output: torch.Tensor, truth: torch.Tensor) -> bool:
    rows = in_slices(*torch.atleast_2d(output, truth))
    return all(torch.equal(*(x.to(output.dtype).double().sort().values for x in pair)) for pair in rows)
