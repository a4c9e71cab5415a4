"""Runs tasks in child processes, so that one that crashes or hangs fails alone."""

import contextlib
import errno
import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol, TypeVar

from kgen.errors import Error, Failure

Argument = TypeVar("Argument")
Result = TypeVar("Result")
WHOLE_GPU = 1.0


@dataclass(frozen=True, eq=False)
class Task:
    function: Callable[[Any], Any]  # a module's function, or a `partial` of one
    argument: Any
    limit_s: float = math.inf
    gpu_share: float = 0.0  # of the card's memory; tasks run side by side while their shares fit
    inputs: tuple[Path, ...] = ()  # entries of the cache that it reads
    evicts: bool = False  # idle workers end first, which frees the GPU memory that they hold


class Pool(Protocol):
    def submit(self, task: Task) -> None: ...

    def finished(self) -> Iterator[tuple[Task, Any]]:
        """Each task with its result or its `Error`, until none is left. More may be submitted meanwhile."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    connection: Connection
    deadline: float | None = None  # of its task, once it has begun


class _Lane:
    """Workers of one kind, and the tasks that wait for them."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.waiting: deque[Task] = deque()
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Task] = {}

    def fill(self) -> None:
        while self.waiting and len(self.busy) < self.width:
            if self.busy and sum(task.gpu_share for task in (self.waiting[0], *self.busy.values())) > WHOLE_GPU:
                return
            if self.waiting[0].evicts:
                _stop(self.idle)
                self.idle.clear()
            worker = self.idle.pop() if self.idle else _start()
            task = self.busy[worker] = self.waiting.popleft()
            worker.deadline = None
            with contextlib.suppress(ConnectionError):  # it has died, which reading from it will show
                worker.connection.send((task.function, task.argument))


class LocalPool:
    """Workers start when there is work for them. Those that use the GPU are kept apart, since each holds a context."""

    def __init__(self, jobs: int, gpu_jobs: int = 1) -> None:
        self._lanes = (_Lane(jobs), _Lane(gpu_jobs))

    def submit(self, task: Task) -> None:
        self._lanes[task.gpu_share > 0].waiting.append(task)

    def finished(self) -> Iterator[tuple[Task, Any]]:
        while any(lane.waiting or lane.busy for lane in self._lanes):
            for lane in self._lanes:
                lane.fill()
            busy = [(lane, worker, task) for lane in self._lanes for worker, task in lane.busy.items()]
            ready = wait([worker.connection for _, worker, _ in busy], timeout=0.2)
            for lane, worker, task in busy:
                if worker.connection in ready:
                    result = _receive(worker)
                    if worker.deadline is None and not isinstance(result, Failure):
                        worker.deadline = time.monotonic() + task.limit_s
                        continue
                elif time.monotonic() > (worker.deadline or math.inf) and not worker.connection.poll():
                    result = Failure(f"it did not end within the time limit of {task.limit_s:g} s")
                else:
                    continue
                del lane.busy[worker]
                # After a fault a GPU's context is useless, and only a new process gets another.
                _stop([worker]) if isinstance(result, Failure) else lane.idle.append(worker)
                yield task, result

    def close(self) -> None:
        _stop([worker for lane in self._lanes for worker in (*lane.idle, *lane.busy)])
        self._lanes = (_Lane(self._lanes[0].width), _Lane(self._lanes[1].width))


def core_count() -> int:
    """Those that this process may use, which in a container are often fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_tasks(
    function: Callable[[Argument], Result], arguments: Iterable[Argument], jobs: int, limit_s: float
) -> Iterator[tuple[Argument, Result | Error]]:
    """Each argument with its result or its error, as they finish.

    An argument is taken only when a worker is free, so they may still be in the making.
    """
    tasks = (Task(function, argument, limit_s) for argument in arguments)
    with contextlib.closing(LocalPool(jobs)) as pool:
        for task in itertools.islice(tasks, jobs):
            pool.submit(task)
        for task, result in pool.finished():
            yield task.argument, result
            if following := next(tasks, None):
                pool.submit(following)


def _start() -> _Worker:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    # Workers already fill the cores; NumPy's own threads would only fight them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The parent decides what Ctrl-C means. A child inherits the mask, so it is deaf from its first moment.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    theirs.close()
    return _Worker(process, ours)


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        if worker.process.pid and worker.process.is_alive():
            with contextlib.suppress(ProcessLookupError):  # it has not made its group yet
                os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.kill()
    for worker in workers:
        worker.process.join()
        worker.connection.close()


def _receive(worker: _Worker) -> Any:
    try:
        return worker.connection.recv()
    except (EOFError, OSError):
        worker.process.join()
        code = worker.process.exitcode or 0
        return Failure(f"it crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}")


def _serve(connection: Connection) -> None:
    os.setpgrp()  # so that a compiler that it has started ends with it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, argument = connection.recv()
            connection.send(None)  # the imports are done, and the task's time begins
            connection.send(attempt(function, argument))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def attempt(function: Callable[..., Result], *arguments: Any) -> Result | Error:
    """The result or the error. A fault in kgen itself fails this task alone, with the traceback as its reason."""
    try:
        return function(*arguments)
    except Error as error:
        return error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Error(str(error), hint="free some space")
        return Failure(f"unexpected error:\n{traceback.format_exc(limit=-6).strip()}")
