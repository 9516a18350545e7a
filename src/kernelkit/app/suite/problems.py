"""A suite's problems: the files of each, and its case. Finding them runs none of their code."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch

from kernelkit.app.suite.shrinking import Limit, shrunk
from kernelkit.core.errors import InputError, SpecError, unknown
from kernelkit.spec.cases import Case
from kernelkit.spec.document import read
from kernelkit.spec.loader import load_spec

OWN, SOLUTION = "kernelkit", "solution"
"""The candidate's tags."""
_SPECS = (".yaml", ".yml")
_DEFINES_INPUTS = re.compile(rb"^(def |from .* import .*)?\bget_inputs\b", re.MULTILINE)


@dataclass(frozen=True)
class Sizing:
    """Which case of a problem is run."""

    variant: str
    dtype: str | None
    limit: Limit | None


@dataclass(frozen=True)
class Problem:
    path: Path
    """A spec, or else the model."""
    model: Path
    solution: Path | None
    """None for kernelkit's own ops. Like the model, it may not exist."""

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def tag(self) -> str:
        return SOLUTION if self.solution else OWN

    @property
    def files(self) -> list[Path]:
        return [self.path, self.model, *filter(None, [self.solution])]

    def case(self, sizing: Sizing, device: torch.device) -> Case:
        spec = load_spec(self.path, self.model)
        case = spec.case(sizing.dtype, category=spec.nearest(sizing.variant, str(device)))
        return shrunk(case, sizing.limit) if sizing.limit else case


def _number(path: Path) -> int | None:
    """KernelBench's, as in `19_ReLU.py`."""
    found = re.match(r"([0-9]+)(_|$)", path.stem)
    return int(found[1]) if found else None


def _is_problem(path: Path) -> bool:
    """A numbered file counts even if it is broken. Any other with no `get_inputs` is a helper or a script."""
    return path.suffix == ".py" and (_number(path) is not None or bool(_DEFINES_INPUTS.search(path.read_bytes())))


def _is_spec(path: Path, model: Path) -> bool:
    """One that is numbered or has a problem file always counts. Any other needs `inputs`, or if unreadable a model."""
    if path.suffix not in _SPECS:
        return False
    if _number(path) is not None or (model.is_file() and _is_problem(model)):
        return True
    try:
        return "inputs" in read(path).value
    except SpecError:
        return model.is_file()


def _solution(path: Path, folder: Path) -> Path:
    """The file of the problem's own name, or else the first sample as KernelBench's generator names it."""
    own = folder / f"{path.stem}.py"
    level = re.fullmatch(r"level([0-9]+)", path.parent.name)
    samples = sorted(folder.glob(f"level_{level[1] if level else '*'}_problem_{_number(path)}_sample_0_kernel.py"))
    return samples[0] if len(samples) == 1 and not own.is_file() else own


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder")
    return path.resolve()


def _chosen(files: list[Path], only: str) -> list[Path]:
    wanted = {word.strip() for word in only.split(",")}
    names = {file: {file.stem, str(_number(file))} for file in files}
    if missing := sorted(wanted.difference(*names.values())):
        raise InputError(f"--only: {unknown('problem', missing[0], [file.stem for file in files])}")
    return [file for file in files if names[file] & wanted]


def find_problems(folder: Path, models: Path | None, solutions: Path | None, only: str | None) -> list[Problem]:
    """In the order of their numbers. Where a folder has specs with models, those are its problems."""
    listed = [file for file in _folder(folder).iterdir() if file.is_file() and not file.name.startswith(("_", "."))]
    model_folder, solution_folder = _folder(models or folder), solutions and _folder(solutions)
    model_of = {file: model_folder / f"{file.stem}.py" for file in listed}
    specs = [file for file in listed if _is_spec(file, model_of[file])]
    if models or any(model_of[spec].is_file() for spec in specs):
        files = specs or list(filter(_is_problem, listed))
    else:
        files = list(filter(_is_problem, listed)) or specs
    if not files:
        raise InputError(
            f"{folder} holds no problem file (.py, with get_inputs) and no spec (.yaml, with inputs); "
            "its subfolders are not searched"
        )
    if models and not specs:
        raise InputError(f"--models is for a folder of specs, and {folder} holds none")
    files.sort(key=lambda file: (_number(file) or 0, file.name))
    problems = [
        Problem(file, model_of[file], solution_folder and _solution(file, solution_folder))
        for file in (_chosen(files, only) if only else files)
    ]
    if not any(problem.model.is_file() for problem in problems):
        raise InputError(f"no spec has its problem file, such as {problems[0].model}; give their folder as --models")
    if solutions and not any(problem.files[-1].is_file() for problem in problems):
        raise InputError(f"{solutions} holds no solution of these problems, such as {problems[0].files[-1].name}")
    return problems
