"""A build outlives its kernels, and the cache outlives a build. Faults are planted in a copy of the checkout."""

import resource
import signal
import time
from pathlib import Path

import psutil
import pytest
from commands import Checkout, build_arguments, finish, project, small_kernel, wait_until

from kgen.build.workers import LocalPool, Task, run_tasks
from kgen.errors import Failure

FAULTS = """
{% set types = launch.fields | map(attribute="c_type") | join(" ") %}
{% if "bf16" in types %}
  *(volatile int*)8 = 1;
{% elif "f16" in types %}
  while (block_count() > 0) sync_block();
{% endif %}
{% block body %}"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Its bf16 kernels write to a wild address, and its f16 kernels never end."""
    checkout = Checkout(tmp_path_factory.mktemp("faulty"))
    checkout.edit("templates/kernel.j2", "\n{% block body %}", FAULTS)
    return checkout


def test_a_kernel_that_crashes_or_hangs_fails_alone(faulty, device, tmp_path):
    spec = small_kernel("crashes", "bf16") + small_kernel("hangs", "f16") + small_kernel("fine")
    with project(tmp_path, spec):
        # The sound kernel is not held to the short limit, which a busy machine might break.
        wild = faulty.kgen(*build_arguments("--only", "crashes", "--only", "fine", device=device.kind))
        assert (wild.status, wild.of("status")) == (1, {"crashes": "failed", "fine": "passed"}), wild.output
        assert "to repeat it: kgen build specs/a.kgen --only 'crashes[m=3,n=5,k=7]'" in wild.output
        slow = faulty.kgen(*build_arguments("--only", "hangs", "--only", "fine", "--timeout", "1", device=device.kind))
        assert (slow.status, slow.of("status")) == (1, {"hangs": "failed", "fine": "passed"}), slow.output
        assert "did not end within the time limit of 1 s" in slow.of("reason")["hangs"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_build_leaves_no_process_and_keeps_what_is_finished(faulty, tmp_path, ending):
    with project(tmp_path, small_kernel("fine") + small_kernel("hangs", "f16")):
        process = faulty.start(*build_arguments("--timeout", "900"))
        try:
            wait_until(lambda: len(list(Path("cache/passed").glob("*.json"))) == 2 or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(ending)
        finally:
            outcome = finish(process, 60)
        assert outcome.status == (130 if ending == signal.SIGINT else -ending)
        assert "Traceback" not in outcome.output
        assert children
        wait_until(lambda: not any(map(is_alive, children)), 60)
        again = faulty.kgen(*build_arguments("--only", "fine"))
        assert (again.status, again.compiled, again.of("reused")) == (0, set(), {"fine": True})


SLOW_COMPILER = """
[ "$1" = --version ] && exit
sleep 300 &
echo $$ $! > started
wait
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_ended_build_takes_its_own_compiler_with_it(faulty, tmp_path, monkeypatch, ending):
    """The build's first process compiles the emulator itself, outside any worker's process group."""
    with project(tmp_path, small_kernel("fine")):
        Path("compiler").write_text(SLOW_COMPILER)
        monkeypatch.setenv("CXX", "sh compiler")
        process, started = faulty.start(*build_arguments()), Path("started")
        try:
            wait_until(lambda: started.exists() and started.read_text().endswith("\n"), 60)
            compilers = [psutil.Process(int(pid)) for pid in started.read_text().split()]
            process.send_signal(ending)
        finally:
            finish(process, 60)
        wait_until(lambda: not any(map(is_alive, compilers)), 10)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_full_disk_is_named_and_then_two_builds_share_the_cache(faulty, tmp_path):
    with project(tmp_path, small_kernel("fine")):
        full = faulty.kgen(*build_arguments(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)))
        assert full.status == 2
        assert full.output.startswith(f"cannot write to the cache at {tmp_path / 'cache'}: ")
        assert not list(Path("cache").rglob("*.partial"))
        both = [faulty.start(*build_arguments()) for _ in range(2)]
        assert [(outcome.status, outcome.of("status")) for outcome in map(finish, both)] == [
            (0, {"fine": "passed"})
        ] * 2


def test_an_edit_of_kgen_redoes_what_it_bears_on(tmp_path):
    checkout = Checkout(tmp_path)
    with project(tmp_path, small_kernel("direct") + small_kernel("tiled").replace("engine=direct", "engine=fma")):
        assert checkout.kgen(*build_arguments()).status == 0
        checkout.edit("templates/contraction/direct.j2", "{% block body %}", "{% block body %}\n  // edited")
        outcome = checkout.kgen(*build_arguments())
        assert (outcome.compiled, outcome.of("reused")) == ({"direct"}, {"direct": False, "tiled": True})
        checkout.edit("src/kgen/check/compare.py", '"""', '"""Edited. ')
        outcome = checkout.kgen(*build_arguments("--only", "direct"))
        assert (outcome.compiled, outcome.of("reused")) == (set(), {"direct": False})


@pytest.mark.gpu
def test_a_problem_too_large_for_the_gpu_is_unsupported_alone(faulty, tmp_path):
    with project(tmp_path, small_kernel("huge", lines="size m=1000000, n=1000000, k=7") + small_kernel("fine")):
        outcome = faulty.kgen(*build_arguments(device="gpu"))
        assert (outcome.status, outcome.of("status")) == (1, {"huge": "unsupported", "fine": "passed"}), outcome.output
        assert "does not fit in the memory" in outcome.of("reason")["huge"]
        assert outcome.of("time_us")["fine"] > 0


def test_a_fault_in_a_task_is_its_result():
    programs = ["1 / 0", "__import__('os').abort()", "6 * 7"]
    (_, raised), (_, crashed), (_, value) = run_tasks(eval, iter(programs), 1, 60)
    assert isinstance(raised, Failure)
    assert "ZeroDivisionError" in str(raised)
    assert str(crashed).startswith("it crashed: Abort")
    assert value == 42


def test_tasks_share_the_gpu_only_while_they_fit():
    span = "(lambda time: (time.time(), time.sleep(0.2), time.time())[::2])(__import__('time'))"
    pool, tasks = LocalPool(1, 2), [Task(eval, span, gpu_share=share) for share in (0.5, 0.5, 1.0, 0.25)]
    for task in tasks:
        pool.submit(task)
    spans = dict(pool.finished())
    pool.close()
    first, second, alone, last = (spans[task] for task in tasks)
    assert max(first[1], second[1]) <= alone[0] < alone[1] <= last[0] < time.time()


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, and the builds here would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def no_core_dumps():
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, limits)
