"""A problem's buffers on a device, each between guard bands."""

from collections.abc import Mapping
from dataclasses import dataclass

from kgen.check.data import bits_type
from kgen.check.masks import any_true, first_true
from kgen.errors import Failure
from kgen.model.program import Program, Tensor
from kgen.plan import WORKSPACE, Choice, plan_values
from kgen.runtime.device import Arguments, Buffer, Device, Scalars
from kgen.symbolic import Values
from kgen.tables.functions import Array

GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float format


@dataclass(frozen=True)
class Slab:
    raw: Array  # bytes: a guard band, the buffer, a guard band
    buffer: Buffer
    elements: Array | None = None  # a view of the tensor's bits, with an axis for each declared dimension
    unpacked: Array | None = None  # of a packed tensor: its span with a byte for each element, which `elements` views


class Memory:
    """`offsets` moves tensors off their alignment, by so many elements (bytes, if they are packed)."""

    def __init__(
        self, device: Device, program: Program, sizes: Values, choice: Choice, offsets: Mapping[str, int] | None = None
    ) -> None:
        self.device, self.program, self.sizes = device, program, sizes
        self.slabs = {name: self._tensor(t, (offsets or {}).get(name, 0)) for name, t in program.tensors.items()}
        workspace_bytes = choice.plan.workspace_bytes(plan_values(sizes, device.sm_count, {}))
        self.slabs[WORKSPACE] = self._slab(workspace_bytes, 0, writable=True)[0]

    def _slab(self, size: int, shift: int, writable: bool) -> tuple[Slab, Array]:
        raw = self.device.xp.full(size + 2 * GUARD_BYTES, POISON, "uint8")
        start = GUARD_BYTES - self.device.address(raw) % 256 + shift
        return Slab(raw, Buffer(self.device.address(raw) + start, size, writable)), raw[start : start + size]

    def _tensor(self, tensor: Tensor, offset: int) -> Slab:
        sizes, size = self.sizes, tensor.dtype.bytes
        slab, inside = self._slab(tensor.span_bytes(sizes), offset * size, tensor in self.program.outputs)
        unpacked = self.device.xp.full(2 * inside.size, POISON, "uint8") if tensor.dtype.is_packed else None
        flat = inside.view(bits_type(tensor.dtype)) if unpacked is None else unpacked[: tensor.span(sizes)]
        shape = [sizes[dim] for dim in tensor.dims]
        if tensor.is_dense or not flat.size:
            return Slab(slab.raw, slab.buffer, flat.reshape(shape), unpacked)
        strides = [stride(sizes) * size for stride in tensor.strides]
        return Slab(slab.raw, slab.buffer, self.device.xp.lib.stride_tricks.as_strided(flat, shape, strides), unpacked)

    def _inside(self, slab: Slab) -> Array:
        start = slab.buffer.address - self.device.address(slab.raw)
        return slab.raw[start : start + slab.buffer.bytes]

    def elements(self, name: str) -> Array:
        return self.slabs[name].elements

    def arguments(self, scalars: Scalars) -> Arguments:
        return Arguments(self.sizes, scalars, {name: slab.buffer for name, slab in self.slabs.items()})

    def fill(self, tensors: Mapping[str, Array], poison: int = POISON) -> None:
        """Put data in the tensors that are read, and poison in the other outputs and the workspace."""
        for name, slab in self.slabs.items():
            if slab.buffer.writable:
                slab.raw.fill(poison)
            if name in tensors:
                self.elements(name)[...] = tensors[name]
            if slab.unpacked is not None:
                self._inside(slab)[...] = _packed(slab.unpacked)

    def settle(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The data as the buffers hold it: strides may lay several of an input's elements in one place."""
        self.fill(tensors)
        return {
            name: bits if self.program.tensors[name].is_dense else self.elements(name).copy()
            for name, bits in tensors.items()
        }

    def take_outputs(self, tensors: Mapping[str, Array], poison: int = POISON) -> dict[str, Array]:
        """Copies of the outputs, once it is certain that nothing else was written. It leaves the buffers poisoned."""
        outputs = {}
        for name, slab in self.slabs.items():
            background = poison if slab.buffer.writable else POISON
            if slab.elements is None:
                self._inside(slab)[...] = background
            elif slab.unpacked is not None:
                if any_true(self._inside(slab) != _packed(slab.unpacked)):
                    raise Failure(f"the input {name} was changed")
                self._inside(slab)[...] = background
            else:
                if slab.buffer.writable:
                    outputs[name] = slab.elements.copy()
                elif name in tensors and any_true(slab.elements != tensors[name]):
                    raise Failure(f"the input {name} was changed")
                slab.elements[...] = repeated_byte(background, slab.elements)
            if stray := first_true(slab.raw != background):
                position = stray[0] - (slab.buffer.address - self.device.address(slab.raw))
                raise Failure(
                    f"byte {position} of {name} was written, and is not part of it (it has {slab.buffer.bytes})"
                )
        return outputs


def _packed(unpacked: Array) -> Array:
    return unpacked[0::2] & 15 | unpacked[1::2] << 4


def repeated_byte(byte: int, like: Array) -> Array:
    """A scalar of the array's type with this in each of its bytes."""
    return like.dtype.type(int.from_bytes(bytes([byte]) * like.itemsize))
