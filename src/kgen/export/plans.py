"""Prints a kernel's plans as C, to be evaluated at run time exactly as `runtime` evaluates them in Python."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.dispatch.variants import Variant
from kgen.emit.templates import render
from kgen.export.signature import Signature, identifier
from kgen.model.program import Program
from kgen.plan import (
    SM_COUNT,
    WORKSPACE,
    Choice,
    Field,
    Instance,
    Launch,
    Pointer,
    ScalarArgument,
    TensorMap,
    misalignment,
)
from kgen.symbolic import ONE, Int, var
from kgen.tables.dtypes import TF32

_HELPERS = {"//": "kgen_div", "%": "kgen_mod", "min": "kgen_min", "max": "kgen_max"}


@dataclass(frozen=True)
class _Printer:
    signature: Signature

    @functools.cached_property
    def _variables(self) -> Mapping[str, str]:
        every_size = (*self.signature.sizes, *self.signature.derived)
        sizes = {size.original: f"call->size[SIZE_{size.name}]" for size in every_size}
        low_bits = {misalignment(name).name: f"kgen_low_bits({text})" for name, text in self._buffers.items()}
        return {**sizes, **low_bits, SM_COUNT.name: "call->device.sm_count"}

    @functools.cached_property
    def _buffers(self) -> Mapping[str, str]:
        tensors = {tensor.original: f"call->tensor[TENSOR_{tensor.name}]" for tensor in self.signature.tensors}
        return {**tensors, WORKSPACE: "call->workspace"}

    def number(self, value: Int, unchecked: bool = False) -> str:
        """Products of `unchecked` sizes saturate, since they may not fit in 64 bits."""
        if not value.args:
            return self._variables[value.name] if value.name else str(value.value)
        args = [self.number(arg, unchecked) for arg in value.args]
        if helper := "kgen_times" if unchecked and value.op == "*" else _HELPERS.get(value.op):
            return functools.reduce(lambda left, right: f"{helper}({left}, {right})", args)
        looser = {"*": ("+", "==", "<="), "+": ("==", "<=")}.get(value.op, ("==", "<="))
        terms = (f"({text})" if arg.op in looser else text for arg, text in zip(value.args, args, strict=True))
        return f" {value.op} ".join(terms).replace(" + -", " - ")

    def numbers(self, values: Iterable[Int], unchecked: bool = False) -> str:
        return "{" + (", ".join(self.number(value, unchecked) for value in values) or "0") + "}"

    def pointer(self, value: Pointer) -> str:
        return f"kgen_at({self._buffers[value.buffer]}, {self.number(value.offset_bytes)})"

    def field(self, field: Field) -> dict[str, Any]:
        value, name = field.value, identifier(field.name)
        match value:
            case TensorMap():
                return {"name": name, "type": "kgen_tensor_map", "map": self._map(value)}
            case Pointer():
                return {"name": name, "type": "void*", "value": self.pointer(value)}
            case ScalarArgument():
                index, scalar = next(x for x in enumerate(self.signature.scalars) if x[1].original == value.name)
                return {"name": name, "type": scalar.c_type, "value": f"*(const {scalar.c_type}*)call->scalar[{index}]"}
        c_type = f"int{8 * field.bytes}_t"
        return {"name": name, "type": c_type, "value": f"({c_type})({self.number(value)})"}

    def _map(self, value: TensorMap) -> dict[str, Any]:
        members = {
            "base": self.pointer(value.base),
            "element_bytes": value.dtype.bytes,
            "is_tf32": int(value.dtype == TF32),
            "rank": len(value.extents),
            "extents": self.numbers(value.extents),
            "strides_bytes": self.numbers(value.strides_bytes),
            "box": "{" + ", ".join(map(str, value.box)) + "}",
            "swizzle_bytes": value.swizzle_bytes,
        }
        if value.im2col:
            members |= {"is_im2col": 1, **{name: self.numbers(items) for name, items in vars(value.im2col).items()}}
        return members

    def launch(self, instance: Instance, launch: Launch) -> dict[str, Any]:
        fields = list(map(self.field, launch.fields))
        return vars(launch) | {
            "image": image_name(instance.name),
            "blocks": self.number(launch.blocks),
            "fields": fields,
        }

    def plan(self, choice: Choice) -> dict[str, Any]:
        conditions = choice.plan.conditions
        return {
            "instance": choice.instance.name,
            "images": [image_name(instance.name) for instance in choice.instances],
            "target": choice.instance.target,
            "architecture": re.sub(r"(sm_\d+)a", r"\1", choice.instance.target.name),  # as a device names itself
            "schedule": choice.schedule,
            "fits": [self.number(x) for x in conditions if not _reads_an_address(x)],
            "aligned": [self.number(x) for x in conditions if _reads_an_address(x)],
            "workspace": self.number(choice.plan.workspace_bytes),
            "launches": [self.launch(*pair) for pair in choice.launches],
        }


def _reads_an_address(value: Int) -> bool:
    return value.name.startswith(misalignment("").name) or any(map(_reads_an_address, value.args))


def image_name(instance: str) -> str:
    return f"image_{identifier(instance)}"


def kernel_source(library: str, program: Program, signature: Signature, variants: Sequence[Variant]) -> str:
    printer = _Printer(signature)
    choices = {(x.choice.instances, x.choice.plan): x.choice for x in variants}
    steps = [x for window in program.windows for x in (window.geometry.stride, window.geometry.dilation)]
    positive = [*steps, *(var(dim) for window in program.windows for dim in (window.tap, window.convolved))]
    valid = [*(ONE.at_most(size) for size in positive), *(rule.condition for rule in program.rules)]
    return render(
        "export/kernel.c",
        library=library,
        signature=signature,
        derived=[(x.name, printer.number(program.derived[x.original], unchecked=True)) for x in signature.derived],
        valid=[printer.number(condition, unchecked=True) for condition in valid],
        layouts=[
            {
                "bits": tensor.dtype.bits,
                "is_output": int(tensor in program.outputs),
                "rank": len(tensor.axes),
                "extents": printer.numbers(tensor.shape, unchecked=True),
                "strides": printer.numbers(tensor.axis_strides, unchecked=True),
            }
            for tensor in program.tensors.values()
        ],
        plans=list(map(printer.plan, choices.values())),
        variants=[
            {
                "plan": list(choices).index((variant.choice.instances, variant.choice.plan)),
                "tier": int(variant.tier),
                "sizes": ", ".join(str(variant.sizes[size.original]) for size in signature.sizes) or "0",
            }
            for variant in variants
        ],
    )
