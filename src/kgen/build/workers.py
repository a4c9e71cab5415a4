"""Runs tasks in child processes, so that one that crashes or hangs fails alone."""

import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from kgen.errors import Error, Failure

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    connection: Connection


def run_tasks(
    function: Callable[[Task], Result], tasks: Iterable[Task], jobs: int, limit_s: float
) -> Iterator[tuple[Task, Result | Error]]:
    """Each task with its result or its error, as they finish. A worker that has failed is replaced."""
    queue = iter(tasks)  # taken only when a worker is free, so they may still be in the making
    idle: list[_Worker] = []
    busy: dict[Connection, tuple[_Worker, Task, float]] = {}
    try:
        while True:
            for task in itertools.islice(queue, jobs - len(busy)):
                worker = idle.pop() if idle else _start(function)
                busy[worker.connection] = (worker, task, time.monotonic() + limit_s)
                worker.connection.send(task)
            if not busy:
                return
            ready = wait(list(busy), max(0, min(deadline for _, _, deadline in busy.values()) - time.monotonic()))
            for connection, (worker, task, deadline) in list(busy.items()):
                if connection in ready or time.monotonic() >= deadline:
                    result = _receive(worker) if connection in ready else Failure(f"it did not end in {limit_s:g} s")
                    del busy[connection]
                    # After a fault a GPU's context is useless, and only a new process gets another.
                    _stop(worker) if isinstance(result, Failure) else idle.append(worker)
                    yield task, result
    finally:
        for worker in (*idle, *(worker for worker, _, _ in busy.values())):
            _stop(worker)


def _start(function: Callable[[Any], Any]) -> _Worker:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(function, theirs), daemon=True)
    # Workers already fill the cores; NumPy's own threads would only fight them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    process.start()
    theirs.close()
    return _Worker(process, ours)


def _stop(worker: _Worker) -> None:
    worker.process.kill()
    worker.process.join()
    worker.connection.close()


def _receive(worker: _Worker) -> Any:
    try:
        return worker.connection.recv()
    except (EOFError, ConnectionError):
        worker.process.join()
        code = worker.process.exitcode or 0
        return Failure(f"it crashed: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}")


def _serve(function: Callable[[Any], Any], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        try:
            connection.send(function(task))
        except Error as error:
            connection.send(error)
