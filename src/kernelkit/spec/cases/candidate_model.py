"""A KernelBench `ModelNew` as a candidate."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from kernelkit.core.devices import Device, resolve
from kernelkit.core.errors import InputError, summary
from kernelkit.spec.cases import Case
from kernelkit.spec.cases.examples import cast
from kernelkit.spec.cases.generators import in_format, seeded
from kernelkit.spec.cases.models import WEIGHT_SEED, state, with_constants, without_dropout


def from_model_class(model: type[nn.Module], case: Case, device: Device = None) -> Callable[..., Any]:
    """A function of the case's inputs: the class built from its init args, with its weights and mode."""
    where, weights = resolve(device), case.weights(device)
    try:
        # Under the reference's seed, what a constructor derives from its own weights is right too.
        with seeded(where, WEIGHT_SEED):
            module = model(*copy.deepcopy(case.init_args))
    except Exception as error:
        call = f"{model.__name__}({', '.join(map(repr, case.init_args))})"
        raise InputError(f"{call} raised {summary(error)}") from error
    held = state(module.requires_grad_(False))
    sources = _matched(model.__name__, held, weights)
    memory_format = getattr(case.generate_weights, "memory_format", None)
    for name, tensor in held.items():
        if name in sources:
            tensor.data = _loaded(tensor.data, sources[name], memory_format)
        else:
            tensor.data = cast(tensor.data, getattr(torch, case.dtype)).to(where)
    module = without_dropout(module) if getattr(case.reference, "training", False) else module.eval()
    return partial(_call, module.to(where), getattr(case.reference, "constants", ()))


def _loaded(own: torch.Tensor, source: torch.Tensor, memory_format: str | None) -> torch.Tensor:
    """As after `to` and `load_state_dict`. A spec's `memory_format` is for a tensor with no layout of its own."""
    if own.layout != torch.strided or source.layout != torch.strided:
        return source
    if own.is_contiguous():
        own = in_format(own, memory_format)
    if (own.dtype, own.device) == (source.dtype, source.device) and all(own.stride()):
        return own.copy_(source)  # In place, so that the model's views of it follow.
    if own.stride() == source.stride():  # A copy would double the weights on the device.
        return source
    return torch.empty_like(own, dtype=source.dtype, device=source.device).copy_(source)


def _call(module: nn.Module, constants: Sequence[tuple[int, Any]], *inputs: torch.Tensor) -> Any:
    return module(*with_constants(inputs, constants))


def _layers(tensors: dict[str, torch.Tensor]) -> dict[str, dict[str, torch.Size]]:
    layers: dict[str, dict[str, torch.Size]] = {}
    for name, tensor in tensors.items():
        leaf = name.rpartition(".")[2]
        layers.setdefault(name.removesuffix(leaf), {})[leaf] = tensor.shape
    return layers


def _matched(label: str, held: dict[str, torch.Tensor], weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """By name, then whole layers of one form in order, then single tensors of one shape in order."""
    pairs = {name: name for name in held if name in weights and held[name].shape == weights[name].shape}
    layers = _layers({name: tensor for name, tensor in held.items() if name not in pairs})
    for prefix, form in _layers({name: tensor for name, tensor in weights.items() if name not in pairs}).items():
        if (twin := next((own for own in layers if layers[own] == form), None)) is not None:
            pairs |= {prefix + leaf: twin + leaf for leaf in layers.pop(twin)}
    for name in [name for name in weights if name not in pairs and not name.endswith("num_batches_tracked")]:
        spare = {own: list(tensor.shape) for own, tensor in held.items() if own not in pairs.values()}
        fits = [own for own, shape in spare.items() if shape == list(weights[name].shape)]
        if not fits:
            listed = ", ".join(f"{own} {shape}" for own, shape in spare.items()) or "none"
            raise InputError(
                f"{label} has no tensor for the reference's weight {name} {list(weights[name].shape)}; "
                f"give it one of that name and shape (its unmatched tensors: {listed})"
            )
        pairs[name] = fits[0]
    return {own: weights[name] for name, own in pairs.items()}
