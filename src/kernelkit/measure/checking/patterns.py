"""Says in words where an output's errors lie, and what they have in common."""

import math

import torch

from kernelkit.measure.checking import slices

PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)
FEW = 32
"""A shorter tail is told by its length, and a longer one by its start."""
CHANCE = 1e-4


def describe(wrong: torch.Tensor, output: torch.Tensor, truth: torch.Tensor) -> list[str]:
    """`wrong` marks the elements that failed. One alone has no pattern."""
    count = slices.count(wrong)
    if count < 2:
        return []
    places = []
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(1).cpu()
        if place := _range(hit, count, *_nouns(axis, wrong.dim())) or _period(hit, _nouns(axis, wrong.dim())[1]):
            places.append(place)
    found = [f"only {' and '.join(places)}"] if places else []
    return found + _likeness(_spread(wrong, count), output, truth)


def _nouns(axis: int, rank: int) -> tuple[str, str]:
    if axis < rank - 2:
        return f"axis-{axis} slice", f"axis-{axis} slices"
    noun = "element" if rank == 1 else "column" if axis == rank - 1 else "row"
    return noun, f"{noun}s"


def _range(hit: torch.Tensor, count: int, one: str, many: str) -> str:
    indices = hit.nonzero()[:, 0]
    first, last, size = int(indices[0]), int(indices[-1]), len(hit)
    span = last - first + 1
    by_chance = math.exp((count - 2) * math.log(span / size)) > CHANCE
    if span == size or (len(indices) < span and (by_chance or len(indices) <= 0.6 * span)):
        return ""
    if span == 1:
        return f"the last {one} ({first})" if last == size - 1 else f"{one} {first}"
    if last < size - 1:
        return f"{many} {first} to {last}" if first else f"the first {span} {many}"
    if span < min(FEW, first):
        return f"the last {span} {many} (from {first} on)"
    return f"{many} from {first} on (the last {span})"


def _period(hit: torch.Tensor, many: str) -> str:
    """The same part of every tile."""
    for period in (period for period in PERIODS if 3 * period <= len(hit)):
        offsets = hit[:period].nonzero()[:, 0].tolist()
        is_run = 0 < len(offsets) < period and offsets[-1] - offsets[0] + 1 == len(offsets)
        if is_run and torch.equal(hit[period:], hit[:-period]):
            part = f"{offsets[0]} to {offsets[-1]}" if len(offsets) > 1 else offsets[0]
            return f"{many} at {part} of every {period}"
    return ""


def _spread(wrong: torch.Tensor, count: int) -> torch.Tensor:
    """The flat positions of up to about a thousand of them, evenly spread."""
    step, seen, picks = 1 + count // 1021, 0, []
    for index, part in enumerate(wrong.reshape(-1).split(slices.SLICE)):
        found = part.nonzero()[:, 0]
        picks.append(found[-seen % step :: step] + index * slices.SLICE)
        seen += len(found)
    return torch.cat(picks)


def _likeness(picks: torch.Tensor, output: torch.Tensor, truth: torch.Tensor) -> list[str]:
    values, truths = (x.reshape(-1)[picks].double() for x in (output, truth))
    if not values.any():
        return ["they are zeros"]
    ratios = values / truths
    ratio = float(ratios.median())
    if len(picks) >= 8 and float(((ratios - ratio).abs() < abs(ratio - 1) / 8).float().mean()) > 0.9:
        digits = max(1, 1 - math.floor(math.log10(abs(ratio - 1))))
        return [f"they are about {round(ratio, digits):.12g} times the truth"] if abs(ratio) > 0.2 else []
    return []
