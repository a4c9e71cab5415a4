"""A kernel's C function: its name and parameters."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kgen.lang.checker import constant
from kgen.lang.printer import print_kernels
from kgen.model.program import Program
from kgen.tables.dtypes import BOOL, F32, F64, DType

# The keywords of C and C++, common macros, and the parameters that every function has.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum errno explicit export extern false float for friend goto if inline int linux long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void
    volatile while xor xor_eq EOF I NULL stream workspace workspace_bytes""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Parameter:
    name: str  # in C
    c_type: str
    original: str  # as plans know it
    note: str = ""


@dataclass(frozen=True)
class Signature:
    function: str
    declaration: list[str]  # the kernel, as a spec would say it
    tensors: list[Parameter]
    sizes: list[Parameter]
    derived: list[Parameter]  # the sizes that are not passed
    scalars: list[Parameter]

    @property
    def parameters(self) -> list[Parameter]:
        return [*self.tensors, *self.sizes, *self.scalars]


def identifier(name: str) -> str:
    """Any name, in the letters that every C compiler takes."""
    return re.sub(r"\W", lambda letter: f"u{ord(letter[0]):04x}", name, flags=re.ASCII)


def signature_of(program: Program, library: str) -> Signature:
    taken = set(_RESERVED)

    def unique(name: str) -> str:
        name = identifier(name)
        name = f"x{name}" if name.lower().startswith(("_", "kgen_", f"{library.lower()}_")) else name
        while name in taken or re.search("_(t|MAX|MIN)$", name):
            name += "_"
        taken.add(name)
        return name

    def sizes(names: Iterable[str]) -> list[Parameter]:
        return [Parameter(unique(name), "int64_t", name) for name in names]

    tensors = [
        Parameter(unique(name), "void*" if tensor in program.outputs else "const void*", name)
        for name, tensor in program.tensors.items()
    ]
    free = sizes(program.free)
    for name, (part, window) in program.open_geometry.items():
        free.append(Parameter(unique(f"{part}_{window.image}"), "int64_t", name))
    defaults = {setting.name: constant(setting.value) for setting in program.kernel.defaults}
    scalars = []
    for scalar in program.scalars:
        default = defaults.get(scalar.name, scalar.default)
        notes = [f"the bits of a {scalar.dtype}"] * (scalar.dtype.is_float and scalar.dtype.bits < 32)
        notes += [f"the spec's default is {default}"] * (default is not None)
        scalars.append(Parameter(unique(scalar.name), c_type(scalar.dtype), scalar.name, "; ".join(notes)))
    text = print_kernels([replace(program.kernel, sizes=(), schedules=())])
    declaration = [line.partition("#")[0].rstrip().replace("*/", "* /") for line in text.splitlines()]
    function = f"{library}_{identifier(program.name)}"
    return Signature(function, list(filter(None, declaration)), tensors, free, sizes(program.derived), scalars)


def c_type(dtype: DType) -> str:
    """The type in which a scalar is passed. Floats that C lacks go as their bits."""
    names = {F32: "float", F64: "double", BOOL: "bool"}
    return names.get(dtype) or f"{'' if dtype.kind == 'signed' else 'u'}int{8 * dtype.bytes}_t"
