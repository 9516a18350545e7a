"""The process that forks workers, and kills them when they are let go or when its own parent is gone."""

import contextlib
import ctypes
import gc
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn
from unittest import mock

from kernelkit.core.errors import summary
from kernelkit.tuning.workers import EARLY

_PR_SET_PDEATHSIG = 1
_PRELOADED = ("kernelkit.tuning.sweeping.tasks", "kernelkit.tuning.workers.pickling")
_PRELOADED_LATER = ("torch._dynamo",)
"""torch imports it at the first op under a dispatch mode, and so in every check."""


def _serve(connection: Connection) -> None:
    from kernelkit.tuning.workers.pickling import loads

    environment, folder, sys.path[:] = connection.recv()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    connection.send("ready")
    hosted: Any = None
    while True:
        method, payload = connection.recv()
        try:
            if method is None:
                hosted = None  # Frees the last case's memory before the next one takes its own.
                hosted = loads(payload)()
            reply = (False, None if method is None else getattr(hosted, method)(*payload))
        except Exception as error:
            reply = (True, _portable(error))
        connection.send(reply)


def _portable(error: Exception) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(summary(error))
    copy.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)[-4:]))
    return copy


def _become_worker(channel: int, log: int, inherited: list[int]) -> NoReturn:
    try:
        os.setpgid(0, 0)  # Compilers that it starts die with its group.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for other in inherited:
            os.close(other)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.set_inheritable(channel, False)
        _serve(Connection(channel))
    except SystemExit as exit:
        os._exit(exit.code if isinstance(exit.code, int) else 1)
    finally:
        os._exit(1)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)


def _end(workers: Iterable[int]) -> NoReturn:
    for pid in workers:
        _kill(pid)
    os._exit(0)


def _preload(modules: Iterable[str], parent: int, gpus: int, workers: Iterable[int] = ()) -> None:
    """The imports take seconds, in which the parent may die. The thread that watches for that ends before any fork."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if os.getppid() != parent:
                _end(workers)

    gc.disable()  # Collections would take a sixth of the imports' time.
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    # Importing TileLang asks whether there is a GPU. Where NVML cannot tell, as on a MIG slice, torch would start the
    # CUDA driver, which no forked child can then use. So it gets the parent's answer.
    with mock.patch("torch._C._cuda_getDeviceCount", lambda: gpus) if gpus else contextlib.nullcontext():
        for module in modules:
            import_module(module)
    gc.freeze()  # Or each worker's collections would walk, and so copy, all that was imported.
    gc.enable()
    done.set()
    watcher.join()


def main(control: socket.socket, parent: int, gpus: int) -> None:
    """Between its two rounds of imports, it forks the early workers that have been asked for by then."""
    _preload(_PRELOADED, parent, gpus)
    lives: dict[int, socket.socket] = {}
    dying: set[int] = set()
    waiting: list[list[int]] = []

    def fork(channel: int, life: int, log: int) -> None:
        if (pid := os.fork()) == 0:
            others = [control.detach(), life, *(other.detach() for other in lives.values())]
            _become_worker(channel, log, [*others, *itertools.chain(*waiting)])
        lives[pid] = socket.socket(fileno=life)
        os.close(channel)
        os.close(log)

    signal.signal(signal.SIGTERM, lambda *_: _end(lives))
    try:
        while wait([control], 0):
            message, descriptors, *_ = socket.recv_fds(control, 1, 3)
            if not message:
                return
            if message == EARLY:
                fork(*descriptors)
            else:
                waiting.append(descriptors)
        _preload(_PRELOADED_LATER, parent, gpus, lives)
        while waiting:
            fork(*waiting.pop(0))
        while os.getppid() == parent:
            ready = wait([control, *(life for pid, life in lives.items() if pid not in dying)], 0.01 if dying else 0.1)
            for pid, life in list(lives.items()):
                if life in ready:
                    _kill(pid)
                    dying.add(pid)
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                    with contextlib.suppress(OSError), lives.pop(pid):
                        life.sendall(b"%d" % os.waitstatus_to_exitcode(status))
                    dying.discard(pid)
            if control in ready:
                message, descriptors, *_ = socket.recv_fds(control, 1, 3)
                if not message:
                    break
                fork(*descriptors)
    except Exception:
        traceback.print_exc()  # The parent quotes it when a worker cannot start.
    finally:
        _end(lives)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), *map(int, sys.argv[2:]))
