"""Builds on a real dask scheduler and workers, on the loopback address. Each worker has a cache of its own."""

import contextlib
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from commands import build_arguments, environment_for, kgen, project, small_kernel, wait_until
from support import ROOT

from kgen.build.cluster import ClusterPool
from kgen.build.workers import WHOLE_GPU, Task
from kgen.toolchain import cache, host

distributed = pytest.importorskip("distributed")
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
SPEC = small_kernel("single") + small_kernel("double", "f64") + small_kernel("half", "f16")


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its address and folder, and the worker that declares no GPU."""
    folder, emulator = tmp_path_factory.mktemp("cluster"), cache.export(host.emulator_library())
    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("KGEN_CACHE_DIR", str(folder / name))
                cache.adopt(emulator)
                environment = environment_for(ROOT)
            command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
            process = psutil.Popen(command, env=environment, cwd=folder / name, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(end, process)
            return process

        file = folder / "scheduler.json"
        start("scheduler", "scheduler", "--port", "0", "--scheduler-file", str(file))
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        start("with_gpu", "worker", address, "--nthreads", "2", "--resources", "GPU=1")
        plain = start("plain", "worker", address, "--nthreads", "1", "--no-nanny")
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=200)
        yield address, folder, plain


def test_gpu_work_goes_to_the_worker_that_declares_one_a_task_at_a_time(cluster):
    address, folder, _ = cluster
    span = "(lambda os, t: (t.time(), t.sleep(0.1), t.time(), os.getcwd()))(__import__('os'), __import__('time'))"
    with contextlib.closing(ClusterPool(address)) as pool:
        for _ in range(4):
            pool.submit(Task(eval, span, gpu_share=WHOLE_GPU))
        spans = sorted(result for _, result in pool.finished())
    assert [place for *_, place in spans] == [str(folder / "with_gpu")] * 4
    assert all(before[2] <= after[0] for before, after in itertools.pairwise(spans))


def test_results_are_the_same_though_a_worker_is_killed(cluster, tmp_path):
    address, folder, plain = cluster

    def kill_in_mid_build():
        wait_until(lambda: list((folder / "plain").glob("binary/*")))
        end(plain)

    with project(tmp_path, SPEC), ThreadPoolExecutor() as threads:
        killed = threads.submit(kill_in_mid_build)
        remote = kgen(*build_arguments("--scheduler", address))
        killed.result()
        assert (remote.status, remote.compiled) == (0, {"single", "double", "half"}), remote.output
        problems = remote.results["problems"]
        assert len(list(Path("cache/binary").glob("*.json"))) == 3
        local = kgen(*build_arguments("--recheck"))
        assert (local.compiled, local.results["problems"]) == (set(), problems)


def test_a_bad_address_is_named(tmp_path):
    with project(tmp_path, SPEC):
        command = [sys.executable, "-m", "kgen", *build_arguments("--scheduler", "nonsense://127.0.0.1:1")]
        ended = subprocess.run(command, env=environment_for(ROOT), capture_output=True, text=True, check=False)
    assert (ended.returncode, "no dask scheduler answers at" in ended.stderr) == (2, True)
    assert "Traceback" not in ended.stderr
