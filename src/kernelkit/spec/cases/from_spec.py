"""The case of a spec's setting: one of our ops with its workload, or a foreign problem with its model."""

import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from kernelkit.core import paths
from kernelkit.core.dtypes import ITEMSIZE
from kernelkit.core.errors import InputError
from kernelkit.core.sources import load_module
from kernelkit.spec.cases import Case, meta_inputs
from kernelkit.spec.cases.estimate import Estimate, estimate, warn_if_partial
from kernelkit.spec.cases.generators import by_name, from_function, from_recipes
from kernelkit.spec.cases.models import from_problem_file, with_constants
from kernelkit.spec.loader import own_root
from kernelkit.spec.problem import Spec
from kernelkit.spec.schema import Op
from kernelkit.spec.settings import Setting

FAR = 1.5


def build(spec: Spec, setting: Setting) -> Case:
    key = spec.key_of(setting)
    case = Case(
        op=spec.name,
        family=spec.family,
        dtype=setting.dtype,
        dims=dict(setting.dims),
        options=dict(setting.options),
        operands=key.operands,
        reference=partial(_absent, f"{spec.name} has no reference: give its problem file as model= (or --model)"),
        generate=partial(from_recipes, setting.recipes, setting.variant.memory_format),
        flop=setting.flop or 0,
        mem_bytes=setting.mem_bytes or 0,
        estimated=tuple(key for key in ("flop", "mem_bytes") if getattr(setting, key) is None),
        rate=setting.rate,
        rebuild=partial(_resized, replace(spec, settings={"ci": (setting,)})),
    )
    if spec.op is None:
        return _foreign(case, spec, setting)
    return _own(replace(case, suffix=key.suffix, layouts=key.layouts), spec, spec.op)


def _resized(spec: Spec, dims: dict[str, Any]) -> Case:
    """`spec` holds only the setting to start from. A dim that follows another, and equals it, changes with it."""
    [setting] = spec.settings["ci"]
    if spec.op is None:  # Its inputs may have been given another dtype than the file's.
        retyped = {r.name: spec.inputs[r.name].model_copy(update={"dtype": r.dtype}) for r in setting.recipes}
        return replace(spec, inputs=spec.inputs | retyped).case(**dims)
    old = setting.dims
    apart = {
        name: old[name] for name, leader in spec.op.follows.items() if name in old and old[name] != old.get(leader)
    }
    return spec.case(**apart | dims)


def workload(spec: Spec, suffix: str = "") -> Callable[..., Any] | None:
    """The op's reference, or a companion such as its `_inputs`, from the first workload file with the reference."""
    files = [root / "workloads" / f"{spec.family}.py" for root in (own_root(spec.path), *paths.roots())]
    modules = (vars(load_module(file)) for file in files if file.is_file())
    return next((names.get(spec.name + suffix) for names in modules if callable(names.get(spec.name))), None)


def digest(model: Path | None, *parts: Any) -> str:
    text = model.read_text(encoding="utf-8-sig", errors="replace") if model else ""
    return hashlib.sha256(repr((text, parts)).encode()).hexdigest()[:8]


def estimate_of(case: Case, weights: list[torch.Tensor]) -> Estimate:
    if any(operand.nbytes >= 2**63 for operand in case.operands):
        raise InputError(f"the inputs of {case.id} need more than 2**63 bytes of memory")
    inputs = meta_inputs(case.operands)
    return estimate(case.reference, inputs + weights, lambda: (*case.inputs("cpu"), *case.weights("cpu").values()))


def with_counts(case: Case, guess: Estimate) -> Case:
    """Fills in the counts that nobody stated."""
    warn_if_partial(case.op, guess, case.estimated)
    return replace(case, **{key: getattr(guess, key) for key in case.estimated})


def disagreements(case: Case, guess: Estimate) -> dict[str, str]:
    """A message for each stated count that no convention explains."""
    spans = {} if guess.failure else {"flop": guess.flop_range, "mem_bytes": (guess.mem_bytes, guess.mem_bytes)}
    return {
        key: f"{case.id}: the spec states {key} = {stated:.0f}, but the estimate from its reference is {counted:.0f}"
        for key, (low, high) in spans.items()
        for stated, counted in [(getattr(case, key), getattr(guess, key))]
        if key not in case.estimated and not low / FAR <= stated <= high * FAR
    }


def _absent(cause: str, *_: Any) -> NoReturn:
    raise InputError(cause)


def _with_gaps(reference: Callable[..., Any], gaps: tuple[tuple[int, None], ...], *inputs: torch.Tensor) -> Any:
    return reference(*with_constants(inputs, gaps))


def _own(case: Case, spec: Spec, op: Op) -> Case:
    given = [operand.name for operand in case.operands]
    omitted = [name for name in spec.inputs if name not in given]
    function, custom, hard = (workload(spec, suffix) for suffix in ("", "_inputs", "_hard"))
    reference = partial(_absent, f"workloads/{spec.family}.py has no function {spec.name!r}, the op's reference")
    if function:
        reference = partial(function, **case.options, **({"dtype": case.dtype} if spec.takes_dtype else {}))
        if given != list(spec.inputs)[: len(given)]:
            gaps = tuple((index, None) for index, name in enumerate(spec.inputs) if name in omitted)
            reference = partial(_with_gaps, reference, gaps)
    if custom:
        values = case.dims | case.options | {"dtype": getattr(torch, case.dtype)}
        kept = tuple(name in given for name in spec.inputs)
        generate = partial(_kept, partial(from_function, custom, values), kept)
        case = replace(case, generate=generate, operands=tuple(replace(o, free=False) for o in case.operands))
    case = replace(
        case,
        reference=reference,
        hard_inputs=partial(hard, **by_name(hard, case.options)) if hard else None,
        baseline=workload(spec, "_baseline"),
        unit=op.unit,
        exact=op.exact,
        compute_dtype="tfloat32" if case.options.get("tf32") and case.dtype == "float32" else None,
        data_dims=op.data_dims,
        mutates=tuple(given.index(name) for name in op.mutates if name in given),
        kernel_map=kernel_map(spec, op),
    )
    if counter := workload(spec, "_counts"):
        counts = counter(**by_name(counter, case.dims | case.options | {"itemsize": ITEMSIZE[case.dtype]}))
        case = replace(case, **counts, estimated=tuple(key for key in case.estimated if key not in counts))
    if not case.estimated:
        return case
    guess = estimate_of(case, [])
    # A reference may fail here for want of a GPU or of values, and yet run later. Only its workload can rule that out.
    if guess.failure and (advice := workload(spec, "_advice")):
        raise InputError(f"{case.id} is impossible, since its reference raised {guess.failure.rstrip('.')}. {advice()}")
    return with_counts(case, guess)


def kernel_map(spec: Spec, op: Op) -> dict[str, str]:
    root = own_root(spec.path)
    return {target: str(root / entry) if ".py:" in entry else entry for target, entry in op.kernel_map.items()}


def _kept(generate: Callable[..., Any], kept: tuple[bool, ...], device: torch.device, seed: int) -> Any:
    """A workload builds every input, the optional ones too."""
    tensors = generate(device, seed)
    if len(tensors) != len(kept):
        raise InputError(f"the workload built {len(tensors)} inputs, but the spec has {len(kept)}")
    return tuple(tensor for tensor, wanted in zip(tensors, kept, strict=True) if wanted)


def _foreign(case: Case, spec: Spec, setting: Setting) -> Case:
    variant = setting.variant
    rtol, atol = 1e-2 if variant.rtol is None else variant.rtol, 1e-5 if variant.atol is None else variant.atol
    tolerance = None if variant.rtol is None and variant.atol is None else (rtol, atol)
    suffix = digest(spec.model, setting.recipes, spec.inits, variant.memory_format, tolerance)
    case = replace(case, init_args=tuple(case.dims[n] for n in spec.inits), stated_tolerance=tolerance, suffix=suffix)
    if spec.model is None:
        largest = max(math.prod(operand.shape) for operand in case.operands)
        given = sum(operand.nbytes for operand in case.operands)
        return with_counts(case, Estimate(largest, given, False, None, "with no model, only the inputs are counted"))
    model = getattr(load_module(spec.model), "Model", None)
    reference, weights, meta_weights = from_problem_file(
        spec.model, model, case.init_args, case.dtype, variant.memory_format
    )
    case = replace(case, reference=reference, generate_weights=weights)
    guess = estimate_of(case, meta_weights)
    case = replace(with_counts(case, guess), unit="tensor" if guess.has_product or guess.failure else "vector")
    for message in disagreements(case, guess).values():
        warnings.warn(message, stacklevel=4)
    return case
