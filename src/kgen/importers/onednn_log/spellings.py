"""Respells a logged matmul's attributes and problem as a batch file has them."""

import re
from collections.abc import Iterator

from kgen.importers.benchdnn.post_ops import BINARY

_NAMES = {"acc": "acc-mode", "scratchpad_mode": "scratchpad", "zero_points": "zero-points", "post_ops": "post-ops"}
# Up to oneDNN 2.2, a semicolon ends each attribute, and a list is in quotes: oscale:2;post_ops:'sum;eltwise_relu;';
_ATTRIBUTE = re.compile(r"([^\s:;]+):?(?:'([^']*)'|([^\s;]*))")
_LETTERED = re.compile(r"(?:b([0-9]+))?m([0-9]+)n([0-9]+)k([0-9]+)")
# These took no parameters before oneDNN 3, and nobody would run them with parameters of 0 since.
_FORMER_ELTWISE = {
    "eltwise_soft_relu": "soft_relu:1",
    "eltwise_hardswish": f"hardswish:{1 / 6}:0.5",
    "eltwise_gelu": "gelu_tanh",
}


def problem(text: str) -> str:
    if not (match := _LETTERED.fullmatch(text)):  # as oneDNN 1 has it
        return text
    b, m, n, k = match.groups()
    batch = f"{b}x" if b else ""
    return f"{batch}{m}x{k}:{batch}{k}x{n}"


def attributes(text: str) -> Iterator[tuple[str, str]]:
    """Each option's name and value."""
    for written, quoted, plain in _ATTRIBUTE.findall(re.sub(r"(?<=[0-9])[eE]\+", "e", text)):
        name = written.lower().removeprefix("attr-")
        name = _NAMES.get(name, name)
        entries = re.split(r"[+;]|_(?=(?:src|wei|dst):)", quoted.rstrip(";") or plain)
        respell = {"post-ops": _post_op, "scales": _quantity, "zero-points": _quantity, "oscale": _quantity}.get(name)
        yield f"attr-{name}", "+".join(map(respell or str, entries))


def _quantity(text: str) -> str:
    head, _, last = text.lower().rpartition(":")
    if last in ("dynamic_mx", "dynamic_fp"):
        argument, *fields = head.split(":")
        return ":".join([argument, "mx" if last == "dynamic_mx" else last, *fields[1:]])
    # oneDNN 2 marks a value that is given at run time with a NaN.
    return head if last in ("host_scalar", "nan", "-nan") else text


def _post_op(text: str) -> str:
    name, *fields = text.split(":")
    name = name.lower()
    if name.removeprefix("binary_") in (*BINARY, "select") and name != "prelu" and len(fields) >= 2:
        return _binary(name, fields)
    if name.startswith("eltwise_") and len(fields) == 3:  # a library that logs a scale also applies it
        bare = name in _FORMER_ELTWISE and fields[:2] == ["0", "0"]
        return f"{_post_op(':'.join([name, *([] if bare else fields[:2])]))}+linear:{fields[2]}"
    return _FORMER_ELTWISE.get(text.lower(), text.replace("soft_relu_v2", "soft_relu"))


def _binary(name: str, fields: list[str]) -> str:
    """The log gives the operand's tag, and its strides too if it has gaps. It says nothing of a select's condition."""
    dtype, mask, *layout = fields
    if layout and layout[-1][:1].isdigit() and all(tag.isalpha() for tag in layout[:-1]):
        layout = ["any", layout[-1]]
    return f"{name}:{('.' if name.endswith('select') else ':').join([dtype, mask, *layout])}"
