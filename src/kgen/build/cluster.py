"""Runs a build's tasks on dask.distributed. Workers share no files, so entries of the cache travel with the tasks."""

import functools
import multiprocessing
import threading
from collections.abc import Iterator
from dataclasses import replace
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
_POLL_S = 2
_this_thread = threading.local()


class ClusterPool:
    def __init__(self, address: str) -> None:
        self._client = _connect(address)
        self._tasks: dict[Any, Task] = {}
        import distributed

        self._futures = distributed.as_completed()

    def submit(self, task: Task) -> None:
        parcels = [parcel for path in task.inputs if (parcel := cache.export(path))]
        resources = {GPU_RESOURCE: 1} if task.gpu_share else None
        function = functools.partial(_run, generator_digest(), replace(task, inputs=()), parcels)
        future = self._client.submit(function, key=f"kgen-{self._client.id}-{id(task)}", resources=resources)
        self._tasks[future] = task
        self._futures.add(future)

    def finished(self) -> Iterator[tuple[Task, Any]]:
        import distributed

        for future in self._futures:
            task = self._tasks.pop(future)
            try:
                result, parcels = future.result()
            except distributed.KilledWorker:
                result, parcels = Failure("each worker that it was given to died"), []
            except Exception as error:
                raise Error(f"the cluster did not finish the build: {error!r}", hint="see its logs") from None
            paths = tuple(map(cache.adopt, parcels))
            yield task, Compiled(replace(result.binary, path=paths[0]), paths) if paths else result

    def close(self) -> None:
        self._client.close()


def cluster_machine(address: str, device: str, target: Target | None) -> Machine:
    """What `--device` and `--target` come to on the cluster."""
    with _connect(address) as client:
        workers = _workers(client)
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
        try:
            machines = [result for result, _ in client.gather(futures)]
        except Exception as error:
            raise Error(f"a worker cannot run kgen: {error!r}", hint="install this version on each") from None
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
    try:
        if not address.strip():
            raise ValueError("the address is empty")
        return distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        hint = "give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786"
        raise Error(f"no dask scheduler answers at {address!r}: {error}", hint=hint) from None


def _workers(client: Any) -> dict[str, Any]:
    try:
        client.wait_for_workers(1, timeout=_WORKERS_S)
    except TimeoutError:
        raise Error(f"the cluster has had no worker for {_WORKERS_S} s", hint="start one with `dask worker`") from None
    return dict(client.scheduler_info(n_workers=-1)["workers"])


def _run(version: str, task: Task, parcels: list[cache.Parcel]) -> tuple[Any, list[cache.Parcel]]:
    """On a dask worker. Each of its threads keeps a child process, as a local pool does, and for the same reason."""
    if version != generator_digest():
        return Error("a worker has another version of kgen", hint="install the same one everywhere"), []
    for parcel in parcels:
        if isinstance(error := attempt(cache.adopt, parcel), Error):
            return error, []
    if not hasattr(_this_thread, "pool"):
        # dask's nanny marks a worker as a daemon, and Python lets no daemon have children. Ours end with their parent.
        multiprocessing.current_process().daemon = False
        _this_thread.pool = LocalPool(1)
    _this_thread.pool.submit(task)
    ((_, result),) = _this_thread.pool.finished()
    made = result.entries if isinstance(result, Compiled) else ()
    return result, list(filter(None, map(cache.export, made)))
