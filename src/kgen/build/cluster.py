"""Runs a build's tasks on dask.distributed. Workers share no files, so entries of the cache travel with the tasks."""

import concurrent.futures
import contextlib
import functools
import gc
import logging
import multiprocessing
import queue
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kgen.build.fingerprints import generator_digest
from kgen.build.settings import Machine, this_machine
from kgen.build.tasks import Compiled
from kgen.build.workers import LocalPool, Task, attempt
from kgen.errors import Error, Failure
from kgen.tables.targets import Target
from kgen.toolchain import cache

GPU_RESOURCE = "GPU"
_CONNECT_S = 10
_WORKERS_S = 60  # how long a build waits while the cluster has no worker for it
_POLL_S = 5
_SAME_VERSION = "install the same version of kgen on every worker"


class ClusterPool:
    def __init__(self, address: str) -> None:
        self._client = _connect(address)
        self._tasks: dict[Any, Task] = {}
        self._done: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, task: Task) -> None:
        function = functools.partial(_run, generator_digest(), replace(task, inputs=()), _parcels(task.inputs))
        resources = {GPU_RESOURCE: 1} if task.gpu_share else None
        future = self._client.submit(function, key=f"kgen-{uuid.uuid4()}", resources=resources)
        self._tasks[future] = task
        future.add_done_callback(self._done.put)

    def finished(self) -> Iterator[tuple[Task, Any]]:
        while self._tasks:
            future = self._next_done()
            result, parcels = _outcome(future)
            paths = tuple(map(cache.adopt, parcels))
            yield self._tasks.pop(future), Compiled(replace(result.binary, path=paths[0]), paths) if paths else result

    def close(self) -> None:
        self._client.close()

    def _next_done(self) -> Any:
        """dask would wait for ever for a worker that can take the tasks."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._done.get(timeout=_POLL_S)
            _workers(self._client, with_gpu=all(task.gpu_share for task in self._tasks.values()))


def _outcome(future: Any) -> tuple[Any, list[cache.Parcel]]:
    import distributed

    try:
        result, parcels = future.result()
    except distributed.KilledWorker:
        return Failure("each worker that it was given to died"), []
    except concurrent.futures.CancelledError:
        raise _connection_lost() from None
    except Exception as error:
        raise Error(f"the cluster could not run a task: {error!r}", hint=_SAME_VERSION) from None
    return result, parcels


def cluster_machine(address: str, device: str, target: Target | None) -> Machine:
    """What `--device` and `--target` come to on the cluster."""
    with _connect(address) as client:
        workers = _workers(client, with_gpu=False)
        cards = {name: worker["resources"].get(GPU_RESOURCE) for name, worker in workers.items()}
        cards = {name: count for name, count in cards.items() if count and device in ("auto", "gpu")}
        hint = f"start one worker for each GPU, with CUDA_VISIBLE_DEVICES and --resources {GPU_RESOURCE}=1"
        if device == "gpu" and not cards:
            raise Error(f"no worker of {address} declares a GPU", hint=hint)
        if any(count != 1 for count in cards.values()):
            raise Error("a worker declares other than one GPU, so its timings could disturb each other", hint=hint)
        probe = functools.partial(this_machine, "gpu" if cards else device.replace("auto", "cpu"))
        function = functools.partial(_run, generator_digest(), Task(probe, target), [])
        futures = [client.submit(function, workers=[name], pure=False) for name in cards or list(workers)[:1]]
        machines = [_outcome(future)[0] for future in futures]
    for machine in machines:
        if isinstance(machine, Error):
            raise Error(f"on a worker: {machine.cause}", hint=machine.hint)
    if len(kinds := sorted({machine.identity for machine in machines})) > 1:
        raise Error(f"the workers' GPUs differ: {'; '.join(kinds)}", hint="give a cluster GPUs of one kind")
    first: Machine = machines[0]
    return first


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise Error("--scheduler needs dask.distributed", hint="install kgen with its extra: [cluster]") from None
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # it logs a traceback for a lost connection
    try:
        if not address.strip():
            raise ValueError("the address is empty")
        return distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = f"no dask scheduler answers at {address!r}: {error}"
    gc.collect()  # left until the exit, the half-made client waits for a thread that has gone, then prints a traceback
    raise Error(cause, hint="give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786")


def _workers(client: Any, with_gpu: bool) -> dict[str, Any]:
    """The cluster's workers, once it has one of that kind."""
    deadline = time.monotonic() + _WORKERS_S
    while time.monotonic() < deadline:
        if client.status != "running":
            raise _connection_lost()
        workers: dict[str, Any] = client.scheduler_info(n_workers=-1)["workers"]
        if any(not with_gpu or worker["resources"].get(GPU_RESOURCE) for worker in workers.values()):
            return workers
        time.sleep(0.2)
    kind = "worker with a GPU" if with_gpu else "worker"
    raise Error(f"the cluster has had no {kind} for {_WORKERS_S} s", hint="start one with `dask worker`")


def _connection_lost() -> Error:
    return Error("the connection to the dask scheduler was lost", hint="what had finished is in the cache")


def _parcels(paths: Iterable[Path]) -> list[cache.Parcel]:
    return list(filter(None, map(cache.export, paths)))


def _run(version: str, task: Task, parcels: list[cache.Parcel]) -> tuple[Any, list[cache.Parcel]]:
    """On a dask worker. The task runs in a child process, as it does in a local build, and for the same reason."""
    if version != generator_digest():
        return Error("a worker has another version of kgen", hint=_SAME_VERSION), []
    for parcel in parcels:
        if isinstance(error := attempt(cache.adopt, parcel), Error):
            return error, []
    # dask's nanny marks a worker as a daemon, and Python lets no daemon have children. Ours end with their parent.
    multiprocessing.current_process().daemon = False
    pool = _pool_of(None if task.gpu_share else threading.get_ident())
    pool.submit(task)
    ((_, result),) = pool.finished()
    return result, _parcels(result.entries if isinstance(result, Compiled) else ())


@functools.cache
def _pool_of(thread: int | None) -> LocalPool:
    """Each thread has its own. The GPU's is shared, since dask lets one task at a time have the GPU."""
    return LocalPool(1)
