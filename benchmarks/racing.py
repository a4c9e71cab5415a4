"""Races whole PyTorch functions in CUDA graphs. Races are compiled side by side, and then timed one at a time."""

import multiprocessing
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch
from torch._inductor.runtime.benchmarking import InductorBenchmarker
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

ROUNDS, REPLAYS = 9, 10
# The GPU idles so long while the host queues the calls that Inductor is about to time: first a few, and then many.
FEW_CALLS, SHORT_START_CYCLES, LONG_START_CYCLES = 5, 1_000_000, 8_000_000


def captured(step):
    """The graph, its result, and the seconds that the first call took."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        started = time.perf_counter()
        step()
        stream.synchronize()
        first_s = time.perf_counter() - started
        step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    graph.replay()
    torch.cuda.synchronize()
    return graph, found, first_s


def replay_us(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / REPLAYS


def error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def _help_inductor_tune(alone):
    """It would else time its candidates with other jobs' kernels, and with the host's delay in launching each."""
    measure, events = InductorBenchmarker.benchmark_gpu, InductorBenchmarker.get_event_pairs

    def measure_alone(*args, **keywords):
        with alone:
            return measure(*args, **keywords)

    def events_with_head_start(self, count, *args, **keywords):
        pairs = events(self, count, *args, **keywords)
        torch.cuda._sleep(LONG_START_CYCLES if count > FEW_CALLS else SHORT_START_CYCLES)
        return pairs

    InductorBenchmarker.benchmark_gpu, InductorBenchmarker.get_event_pairs = measure_alone, events_with_head_start
    # Inductor's workers do so. With another ptxas than theirs, this process compiles each candidate again, in turn.
    _set_triton_ptxas_path()


def _race(prepare, job, compiled, alone):
    try:
        _help_inductor_tune(alone)
        graphs, facts, _operands = prepare(alone, *job)  # a graph does not keep its tensors alive
    except Exception:  # the others must not wait for it, nor be lost
        return {"failed": traceback.format_exc()}
    finally:
        compiled.wait()
    with alone:
        # The sides take turns, so that a change in the GPU's clock reaches them all.
        rounds = [{side: replay_us(graph) for side, graph in graphs.items()} for _ in range(ROUNDS)]
    row = {f"{side}_us": statistics.median(times[side] for times in rounds) for side in graphs}
    peers = [time_us for side, time_us in row.items() if side not in ("kgen_us", "eager_us")]
    return row | {"ratio": min(peers or [row["eager_us"]]) / row["kgen_us"]} | facts


def race_all(prepare, jobs, at_once):
    """Each job's row. `prepare(lock, *job)` gives a graph for each side, more columns, and what the graphs use.

    No other job measures anything while the lock is held.
    """
    context = multiprocessing.get_context("spawn")
    for wave in (jobs[first : first + at_once] for first in range(0, len(jobs), at_once)):
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            turns = manager.Barrier(len(wave)), manager.Lock()
            races = [pool.submit(_race, prepare, job, *turns) for job in wave]
            yield from ((job, race.result()) for job, race in zip(wave, races, strict=True))


def print_table(rows):
    """Prints each row as it comes, and returns those that did not fail."""
    printed = []
    for job, row in rows:
        name = " ".join(map(str, job))
        if "failed" in row:
            print(f"# {name} failed:", *row["failed"].splitlines(), sep="\n# ", flush=True)
            continue
        if not printed:
            print("name", *row, sep="\t")
        print(name, *(f"{x:.5g}" if type(x) is float else x for x in row.values()), sep="\t", flush=True)
        printed.append(row)
    if ratios := [row["ratio"] for row in printed if "ratio" in row]:
        mean = statistics.geometric_mean(ratios)
        print(f"# {torch.cuda.get_device_name()}; geometric mean {mean:.3f}, worst {min(ratios):.3f}")
    return printed
