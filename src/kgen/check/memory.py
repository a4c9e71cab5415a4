"""A problem's buffers on a device, each between guard bands."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kgen.check.data import bits_type
from kgen.check.masks import first_true
from kgen.errors import Failure
from kgen.model.program import Program, Tensor
from kgen.plan import WORKSPACE, WORKSPACE_ALIGNMENT, Choice, Part, plan_values
from kgen.runtime.device import Arguments, Buffer, Device, Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float format
OTHER_POISON = 0x5A


class Memory:
    """`offsets` moves tensors off their alignment, by so many elements (bytes, if they are packed).

    Where `xp` is NumPy and the device is a GPU, the arrays are on the host, and `run` copies them there and back.
    """

    def __init__(
        self,
        device: Device,
        program: Program,
        sizes: Values,
        choice: Choice,
        offsets: Mapping[str, int] | None = None,
        xp: Any = None,
    ) -> None:
        self.device, self.program, self.sizes, self.xp = device, program, sizes, xp or device.xp
        lengths = {name: tensor.span_bytes(sizes) for name, tensor in program.tensors.items()}
        lengths[WORKSPACE] = choice.plan.workspace_bytes(plan_values(sizes, device.sm_count, {}))
        self._on_device = device.xp.empty(sum(lengths.values()) + (len(lengths) + 2) * 2 * GUARD_BYTES, "uint8")
        self._bytes = self._on_device if self.xp is device.xp else self.xp.empty(self._on_device.size, "uint8")
        self._base = end = device.address(self._on_device)
        self._buffers: dict[str, Buffer] = {}
        for name, length in lengths.items():
            tensor = program.tensors.get(name)
            start = end + GUARD_BYTES + -end % WORKSPACE_ALIGNMENT
            start += (offsets or {}).get(name, 0) * tensor.dtype.bytes if tensor else 0
            self._buffers[name], end = Buffer(start, length, tensor not in program.inputs), start + length
        # The span of each packed tensor, with a byte for each element.
        packed = (name for name, tensor in program.tensors.items() if tensor.dtype.is_packed)
        self._unpacked = {name: self.xp.full(2 * lengths[name], POISON, "uint8") for name in packed}
        self._elements = {name: self._view(tensor) for name, tensor in program.tensors.items()}

    def raw(self, name: str) -> Array:
        """A view of a buffer's bytes."""
        buffer = self._buffers[name]
        return self._bytes[buffer.address - self._base :][: buffer.bytes]

    def _view(self, tensor: Tensor) -> Array:
        content = self._unpacked[tensor.name] if tensor.dtype.is_packed else self.raw(tensor.name)
        flat = content.view(bits_type(tensor.dtype))[: tensor.span(self.sizes)]
        shape = [self.sizes[dim] for dim in tensor.dims]
        if tensor.is_dense or not flat.size:
            return flat.reshape(shape)
        strides = [stride(self.sizes) * flat.itemsize for stride in tensor.strides]
        return self.xp.lib.stride_tricks.as_strided(flat, shape, strides)

    def elements(self, name: str) -> Array:
        """A view of the tensor's bits, with an axis for each declared dimension."""
        return self._elements[name]

    def temporary(self, tensor: Tensor, place: int) -> Array:
        """The same, for one that starts at this byte of the workspace."""
        content = self.raw(WORKSPACE)[place:][: tensor.span_bytes(self.sizes)]
        if content.size < tensor.span_bytes(self.sizes):
            raise Failure(f"{tensor.name} does not fit in the workspace")
        return content.view(bits_type(tensor.dtype)).reshape([self.sizes[dim] for dim in tensor.dims])

    def arguments(self, scalars: Scalars) -> Arguments:
        return Arguments(self.sizes, scalars, self._buffers)

    def fill(self, tensors: Mapping[str, Array], poison: int = POISON) -> None:
        """Put data in the tensors that are read, and poison everywhere else."""
        self._bytes.fill(poison)
        for name, bits in tensors.items():
            self._elements[name][...] = bits
        for name, unpacked in self._unpacked.items():
            self.raw(name)[...] = _packed(unpacked)

    def settle(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The data as the buffers hold it: strides may lay several of an input's elements in one place."""
        strided = {name: bits for name, bits in tensors.items() if not self.program.tensors[name].is_dense}
        if strided:
            self.fill(strided)
        return {**tensors, **{name: self._elements[name].copy() for name in strided}}

    def run(
        self,
        choice: Choice,
        scalars: Scalars,
        tensors: Mapping[str, Array],
        poison: int = POISON,
        after_each: Callable[[Part], None] | None = None,
    ) -> dict[str, Array]:
        """Copies of the outputs, once it is certain that nothing else was written.

        With `after_each`, the parts run one at a time.
        """
        self.fill(tensors, poison)
        if self._bytes is not self._on_device:
            self._on_device.set(self._bytes)
        if after_each:
            for part, plan in zip(choice.parts, choice.plans, strict=True):
                self._launch(replace(part, plan=plan).alone, scalars, poison)
                after_each(part)
        else:
            self._launch(choice, scalars, poison)
        outputs = {tensor.name: self._elements[tensor.name].copy() for tensor in self.program.outputs}
        for name, elements in self._elements.items():
            if name in self._unpacked:
                if changed := first_true(self.raw(name) != _packed(self._unpacked[name])):
                    raise Failure(f"byte {changed[0]} of the input {name} was changed")
            elif name in outputs or name in tensors:
                if name not in outputs:
                    _check_unchanged(self.program.tensors[name], tensors[name], elements)
                elements.fill(repeated_byte(poison, elements))
        for name in (WORKSPACE, *self._unpacked):
            self.raw(name).fill(poison)
        if stray := first_true(self._bytes != poison):
            raise Failure(self._describe_stray(stray[0], poison))
        return outputs

    def _launch(self, choice: Choice, scalars: Scalars, poison: int) -> None:
        self.device.prepare(choice, self.arguments(scalars), reverse=poison != POISON)()
        self.device.synchronise()
        if self._bytes is not self._on_device:
            self._on_device.get(out=self._bytes)

    def _describe_stray(self, offset: int, poison: int) -> str:
        at = self._base + offset
        name, buffer = min(self._buffers.items(), key=lambda x: max(x[1].address - at, at - x[1].address - x[1].bytes))
        where = f"byte {at - buffer.address} of {name}, which has {buffer.bytes}"
        return f"{where}, belongs to no output, and was changed from {poison:#x} to {int(self._bytes[offset]):#x}"


def _packed(unpacked: Array) -> Array:
    return unpacked[0::2] & 15 | unpacked[1::2] << 4


def _check_unchanged(tensor: Tensor, before: Array, after: Array) -> None:
    if (position := first_true(before != after)) is not None:
        change = f"from the bits {int(before[position]):#x} to {int(after[position]):#x}"
        raise Failure(f"the input {element_name(tensor, position)} was changed {change}")


def element_name(tensor: Tensor, position: tuple[int, ...]) -> str:
    return f"{tensor.name}[{', '.join(f'{dim}={index}' for dim, index in zip(tensor.dims, position, strict=True))}]"


def repeated_byte(byte: int, like: Array) -> Array:
    """A scalar of the array's type with this in each of its bytes."""
    return like.dtype.type(int.from_bytes(bytes([byte]) * like.itemsize))
