"""What PyTorch calls with each graph that it has captured."""

import functools
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from kgen.aten.attending import keep_attention_whole
from kgen.aten.constants import fold_uniform_values
from kgen.aten.cutting import Fallback, Step, device_of, steps_of
from kgen.aten.kernels import Stretch
from kgen.aten.lowering import is_symbolic, specialised
from kgen.aten.masks import never_save_masks
from kgen.aten.operators import decompositions
from kgen.backend import traces
from kgen.backend.building import Builder, Options
from kgen.backend.running import assembled
from kgen.backend.scripts import script_of
from kgen.errors import Error, suggest

_LOG = logging.getLogger("kgen")
_REMEMBERED = 256  # sets of shapes, for each graph


def compile_graph(
    module: Any, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    if mode is not None:
        raise Error(
            f"mode={mode!r} is Inductor's", hint="leave it out; torch.cuda.graph can capture the compiled model"
        )
    settings = _options(options or {})
    key, inputs = traces.key_of(module, example_inputs), len(example_inputs)
    if key and (load := traces.find(key)):
        return _recalled(load, settings)

    def for_inference(graph: Any, _: Any) -> Callable[[list[Any]], Any]:
        return _compiled(graph, settings, key if key and traces.stands_alone(graph, inputs) else None)

    backend = aot_autograd(
        fw_compiler=lambda graph, _: _compiled(graph, settings),
        inference_compiler=for_inference,
        decompositions=decompositions(),
        partition_fn=_partitioned,
    )
    keep_attention_whole(module)
    return backend(module, example_inputs)


def _partitioned(joint: Any, *args: Any, **keywords: Any) -> Any:
    fold_uniform_values(joint.graph)
    never_save_masks(joint.graph)
    return min_cut_rematerialization_partition(joint, *args, **keywords)


def _options(given: Mapping[str, Any]) -> Options:
    for name in given:
        if name not in vars(Options()):
            raise Error(f"kgen has no option {name}", hint=suggest(str(name), list(vars(Options()))))
    validate, specs = given.get("validate", False), given.get("specs")
    if not isinstance(validate, bool):
        raise Error(f"the option validate cannot be {validate!r}", hint="give True or False")
    if not isinstance(specs, str | os.PathLike | None):
        raise Error(f"the option specs cannot be {specs!r}", hint="give a folder")
    return Options(validate, None if specs is None else Path(specs).resolve())


def _recalled(load: Callable[[], traces.Trace], options: Options) -> Callable[..., Any]:
    @functools.cache
    def plan() -> Callable[[list[Any]], Any]:
        trace = load()
        kernels, _ = Builder(options).kernels(trace.script.kernels, trace.script.device)
        _LOG.log(*trace.said)
        return assembled(trace.script, kernels)

    return lambda *args: plan()(list(args))


def _compiled(module: Any, options: Options, trace_key: str | None = None) -> Callable[[list[Any]], Any]:
    """Kernels are made at the first call with each set of shapes. Weights are arguments, and none is kept."""
    inputs = module.graph.find_nodes(op="placeholder")
    dynamic = [place for place, node in enumerate(inputs) if node.users and is_symbolic(node.meta.get("val"))]
    plans: dict[Hashable, Callable[[list[Any]], Any]] = {}
    builder, lock, said = Builder(options), threading.Lock(), set()

    def plan(args: list[Any]) -> Callable[[list[Any]], Any]:
        static = specialised(module, args) if dynamic else module
        device = device_of(static.graph)
        steps, kernels = builder.built(steps_of(static.graph), device)
        script = script_of(static, steps, device)
        if (line := (logging.WARNING if _left(steps) else logging.INFO, _summary(steps))) not in said:
            said.add(line)
            _LOG.log(*line)
        if trace_key:
            traces.keep(trace_key, traces.Trace(script, line))
        return assembled(script, kernels)

    def run(args: list[Any]) -> Any:
        key = tuple((x.shape, x.stride()) if isinstance(x := args[i], torch.Tensor) else repr(x) for i in dynamic)
        if (found := plans.get(key)) is None:
            with lock:
                if len(plans) >= _REMEMBERED:
                    del plans[next(iter(plans))]
                found = plans[key] = plans.get(key) or plan(args)
        return found(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _left(steps: Sequence[Step]) -> Counter[str]:
    return Counter(step.name for step in steps if isinstance(step, Fallback) and step.is_work)


def _summary(steps: Sequence[Step]) -> str:
    stretches, left = [step for step in steps if isinstance(step, Stretch)], _left(steps)
    ours, distinct = sum(len(x.operators) for x in stretches), len({x.kernel.name for x in stretches})
    line = f"kgen runs {ours} of {ours + left.total()} operators (kernels: {len(stretches)}, distinct: {distinct})"
    names = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in left.most_common())
    return f"{line}; PyTorch runs {names}" if left else line
