"""Watches a reference in the case's own dtypes, to learn what an honest kernel for it may lose."""

import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelkit.measure.checking.casts import is_fp8, is_real, rounded_argument

_MOVES = {
    "cat", "clone", "constant_pad_nd", "copy_", "embedding", "flip", "gather", "index", "index_select",
    "masked_fill", "repeat", "roll", "stack", "_unsafe_view", "where",
}  # fmt: skip
_DEQUANTISES = {*_MOVES, "_to_copy", "mul", "mul_", "div", "div_"}
_ELEMENTWISE = {*_DEQUANTISES, "round", "round_", "clamp", "clamp_"}
PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "convolution": 0, "addmm": 1, "baddbmm": 1}
"""Each with the position of its first factor."""
SOFTMAXES = {"_softmax", "_safe_softmax"}
_JUMPS = re.compile(
    "(gt|ge|lt|le|sign|argmax|argmin|topk|sort|kthvalue|bucketize|searchsorted|floor_divide|remainder|fmod|frac)_?"
    r"|_?fake_quantize\w+"
)
_ELIMINATIONS = {"linalg_inv_ex", "_linalg_solve_ex", "linalg_lu_solve"}
_STATISTICS = re.compile("sum|mean|var|std|norm|avg")


def computed(func: Any, args: Any, result: Any) -> torch.Tensor | None:
    """The float result of an operation that rounds, and does not only make, move or select values."""
    name = func.overloadpacket.__name__
    first = result[0] if isinstance(result, tuple | list) and result else result
    reads = any(isinstance(arg, torch.Tensor) for arg in args) and not name.endswith("_like") and "new_" not in name
    rounds = reads and not func.is_view and name not in _MOVES
    return first if rounds and isinstance(first, torch.Tensor) and is_real(first) and not is_fp8(first.dtype) else None


class Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.coarsest = torch.float64
        """Of the results. A cast to FP8 is the reference's meaning and no loss, so it does not count."""
        self.narrow_steps = 0
        """The operations whose result has 16 bits."""
        self.feeds_product = False
        """Whether a computed value enters a matrix product: tensor cores need it rounded to 16 bits."""
        self.depth = 0
        """The terms in the longest sum of a product."""
        self.fp8_depth = 0
        """The same for the products of two FP8 tensors, scaled or not."""
        self.roundings: list[bool] = []
        """For each rounding to whole numbers or to FP8, whether a product came before it."""
        self.computes_on_rounded = False
        """Whether anything that could sum their results follows those."""
        self.jumps = False
        """Whether it compares, ranks or cuts floats, so that a rounding error may change a result by any amount."""
        self.reads_bits = False
        """Whether it views a float64 as another dtype."""
        self.writes_out_softmax = False
        """Whether it takes `exp` of what comes from a product, as attention written by hand does."""
        self.has_fp8_scores = False
        """Whether it takes a softmax or `exp` after a product of two FP8 tensors."""
        self.eliminates = False
        """Whether it inverts or solves by elimination, which errs by a row's largest value and not by each element."""
        self.takes_statistics = False
        self.uses_autograd = False
        self._computed = False
        self._dequantised: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.uses_autograd |= torch._C._current_graph_task_id() != -1
        self.reads_bits |= func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64 != args[1]
        self.jumps |= _is_jump(name, args, kwargs or {})
        self.eliminates |= name in _ELIMINATIONS
        if rounded_argument(func, args, kwargs or {}):
            self.roundings.append(self.depth > 0 or self.feeds_product)
        self.computes_on_rounded |= bool(self.roundings) and name not in _ELEMENTWISE and not func.is_view
        if name in PRODUCTS:
            self._note_product(_depth(name, args), *args[PRODUCTS[name] :][:2])
        if not func.is_view and _is_dense(result):
            address = result.untyped_storage().data_ptr()
            if name in _DEQUANTISES and any(map(self._holds_fp8, args)):
                self._dequantised.add(address)
            else:
                self._dequantised.discard(address)
        if (value := computed(func, args, result)) is not None:
            self.feeds_product |= "attention" in name or (name in PRODUCTS and self._computed)
            self.writes_out_softmax |= name in ("exp", "exp2") and self.depth > 0
            self.has_fp8_scores |= name in ("exp", "exp2", *SOFTMAXES) and self.fp8_depth > 0
            self.takes_statistics |= bool(_STATISTICS.search(name))
            self._computed |= name != "_to_copy"
            self.narrow_steps += value.element_size() < 4
            self.coarsest = max(self.coarsest, value.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        return result

    def _note_product(self, depth: int, a: torch.Tensor, b: torch.Tensor) -> None:
        self.depth = max(self.depth, depth)
        if self._holds_fp8(a) and self._holds_fp8(b):
            self.fp8_depth = max(self.fp8_depth, depth)

    def _holds_fp8(self, x: Any) -> bool:
        if isinstance(x, list | tuple):
            return any(map(self._holds_fp8, x))
        return _is_dense(x) and (is_fp8(x.dtype) or x.untyped_storage().data_ptr() in self._dequantised)


def _depth(name: str, args: Any) -> int:
    """The terms in each sum of a product. A transposed convolution's weight has its input channels first."""
    if name != "convolution":
        return int(args[PRODUCTS[name]].shape[-1])
    weight, transposed, groups = args[1], args[6], args[8]
    return int((weight.shape[0] // groups if transposed else weight.shape[1]) * weight.shape[2:].numel())


def _is_jump(name: str, args: Any, kwargs: Any) -> bool:
    cuts = _JUMPS.fullmatch(name) or kwargs.get("rounding_mode") or kwargs.get("decimals")
    return bool(cuts) and any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in args)


def _is_dense(x: Any) -> bool:
    return type(x) is torch.Tensor and x.layout == torch.strided and not x._is_zerotensor()
