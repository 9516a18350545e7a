"""Worker processes, so that a fault or a hang in a kernel costs one call and never the caller.

Workers are forked from a fork server that has torch and TileLang imported. Unlike multiprocessing's
forkserver, it never runs the user's main script again, and it ends them all when its parent dies.
"""

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from kernelkit.core import paths

START_S = 300
EARLY, ORDINARY = b"e", b"w"
"""The requests for a worker that the fork server takes."""
_LOCK = threading.Lock()
_fork_server: tuple[subprocess.Popen[bytes], socket.socket, Any] | None = None


class WorkerLost(RuntimeError):
    """The worker died or ran out of time, and is gone."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.columns = {"status": status, "reason": reason}


def cores() -> int:
    return min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def start_fork_server() -> tuple[subprocess.Popen[bytes], socket.socket, Any]:
    """Returns at once; the imports go on in the background."""
    global _fork_server
    with _LOCK:
        if _fork_server is None or _fork_server[0].poll() is not None:
            ours, theirs = socket.socketpair()
            log = tempfile.TemporaryFile()  # noqa: SIM115
            env = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _source_folder()]))
            command = [
                sys.executable,
                "-P",
                "-m",
                "kernelkit.tuning.workers.fork_server",
                str(theirs.fileno()),
                str(os.getpid()),
                str(torch.cuda.device_count()),
            ]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with theirs:
                process = subprocess.Popen(
                    command, pass_fds=[theirs.fileno()], env=env, start_new_session=True, **streams
                )
            _fork_server = process, ours, log
            atexit.register(_stop_fork_server, process, os.getpid())
        return _fork_server


def _source_folder() -> str:
    """Where kernelkit is imported from, unless that is site-packages, which must stay behind the standard library."""
    return "" if paths.PACKAGE.parent.name.endswith("-packages") else str(paths.PACKAGE.parent)


def _stop_fork_server(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.terminate()
        process.wait()


def _tail(log: Any) -> str:
    size = os.fstat(log.fileno()).st_size
    lines = os.pread(log.fileno(), 400, max(0, size - 400)).decode(errors="replace").strip().splitlines()
    return f"; its last output: {' '.join(lines[-2:])}" if lines else ""


class Worker:
    """A process that holds one object, and runs its methods."""

    def __init__(self, early: bool = False) -> None:
        """An `early` one need not wait for a new fork server to import torch._dynamo, which takes seconds."""
        _, control, self._fork_server_log = start_fork_server()
        ours, theirs = socket.socketpair()
        # The fork server reports the exit code on this socket, and kills the worker when we shut it.
        self._life, life = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection = Connection(ours.detach())
        with contextlib.suppress(ConnectionError):  # The fork server has died, and the first request will say why.
            with _LOCK, theirs, life:
                descriptors = [theirs.fileno(), life.fileno(), self._log.fileno()]
                socket.send_fds(control, [EARLY if early else ORDINARY], descriptors)
            self._connection.send((dict(os.environ), os.getcwd(), sys.path))
        self._started = False

    def host(self, pickled: bytes, timeout: float | None = None) -> None:
        """The worker calls the function in `pickled`, and holds its result from now on."""
        self._request((None, pickled), timeout)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return self._request((method, args), timeout)

    def _request(self, message: tuple[Any, Any], timeout: float | None) -> Any:
        try:
            if not self._started:
                self._receive(START_S)
                self._started = True
            self._connection.send(message)
            failed, value = self._receive(timeout)
        except TimeoutError:
            self.close()
            raise WorkerLost("timeout", f"no result after {timeout:g} s, so its worker was stopped") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            if not self._started:
                raise RuntimeError(f"a worker process could not start{_tail(self._fork_server_log)}") from None
            output, code = _tail(self._log), self.close(grace=2)
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " (out of memory?)" * (code == -signal.SIGKILL)
            raise WorkerLost("crashed", f"its process {how}{hint}{output}") from None
        if failed:
            raise value
        return value

    def _receive(self, timeout: float | None) -> Any:
        if not self._connection.poll(timeout):
            raise TimeoutError if self._started else EOFError
        return self._connection.recv()

    def kill(self) -> None:
        """Safe from any thread; a call in progress raises `WorkerLost`."""
        with contextlib.suppress(OSError):
            self._life.shutdown(socket.SHUT_WR)

    def close(self, grace: float = 0) -> int:
        """Returns the exit code once the process is gone, and with it all that it ran on the GPU."""
        code = -signal.SIGKILL.value
        with contextlib.suppress(OSError, ValueError), self._life, self._connection, self._log:
            wait([self._life], grace)
            self.kill()
            self._life.settimeout(120)
            code = int(self._life.recv(16))
        return code
