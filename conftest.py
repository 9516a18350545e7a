"""Tests and notebooks run with an empty home, so they meet the default rules and not someone's winners."""

import gc
import os
import tempfile
from pathlib import Path

import pytest

_HOME = tempfile.TemporaryDirectory(prefix="kernelkit-home-")
os.environ["KERNELKIT_HOME"] = _HOME.name
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and a pool's threads spin while they wait.


def pytest_configure(config):
    config.option.nbval_sanitize_with = str(Path(__file__).parent / "notebooks" / "masks.cfg")


def pytest_collection_finish():
    """Torch, TileLang and the tests themselves stay to the end, so no collection need walk them."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr",)  # Progress bars.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A notebook's stored outputs are those of a CPU with an empty home, so its kernel starts that way."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setenv("KERNELKIT_HOME", str(Path(_HOME.name, item.path.stem)))
            patch.delenv("MPLBACKEND", raising=False)
        return (yield)
