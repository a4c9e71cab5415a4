"""The YAML spelling of the language. YAML gives the structure, and the grammar parses each value."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from kgen.errors import Error, Errors, suggest
from kgen.lang.parser import parse_part
from kgen.lang.yaml_tree import Node, documents
from kgen.model import syntax

_KEYS = ("name", "for", "inputs", "let", "outputs", "math", "defaults", "sizes", "schedules")
_NAME = re.compile(r"[^\W\d]\w*")


def parse_yaml(text: str, file: str) -> list[syntax.Kernel]:
    kernels, errors = [], Errors()
    for document in documents(text, file):
        for entries in _fields(document, ("kernels",), "kernels: [...]").values():
            for node in entries.items("a dash before each kernel: - name: ..."):
                with errors.at(node.at):
                    kernels.append(_kernel(node))
    errors.check()
    return kernels


def _fields(node: Node, known: Collection[str], example: str) -> dict[str, Node]:
    pairs = node.pairs(example)
    for key, _ in pairs.values():
        if key.text not in known:
            raise Error(f"unknown key {key.text}", key.at, suggest(key.text, known))
    return {name: value for name, (_, value) in pairs.items()}


def _kernel(node: Node) -> syntax.Kernel:
    fields = _fields(node, _KEYS, "name: ..., inputs: ..., outputs: ...")
    if "name" not in fields:
        raise Error("this kernel has no name", node.at, "add name: ...")
    blank = Node("text", node.place)

    def pairs(key: str, example: str) -> Iterator[tuple[Node, Node]]:
        return iter(fields.get(key, blank).pairs(f"{key}: {{{example}}}").values())

    def items(key: str, example: str) -> tuple[Node, ...]:
        return fields.get(key, blank).items(f"{key}: [{{{example}}}]")

    def declared(key: str, rule: str, example: str) -> tuple[Any, ...]:
        return tuple(replace(_parse(value, rule), name=_name(name), at=name.at) for name, value in pairs(key, example))

    modes = fields["math"].one_or_more() if "math" in fields else ()
    return syntax.Kernel(
        _name(fields["name"]),
        inputs=declared("inputs", "operand_type", 'x: "f16[m, k]"'),
        outputs=declared("outputs", "output_type", 'y: "f16[m, k] = x"'),
        lets=tuple(syntax.Let(_name(key), _parse(value, "expr"), at=key.at) for key, value in pairs("let", "v: x")),
        math=tuple(syntax.Name(_name(mode), at=mode.at) for mode in modes),
        defaults=tuple(_setting(*pair) for pair in pairs("defaults", "stride: 2")),
        sizes=tuple(map(_size, items("sizes", "m: 64"))),
        schedules=tuple(map(_schedule, items("schedules", "stages: 4"))),
        families=tuple(_family(*pair) for pair in pairs("for", "T: [f16, bf16]")),
        at=fields["name"].at,
    )


def _parse(node: Node, rule: str) -> Any:
    node.expect("text", "the value in quotes")
    if not node.text.strip():
        raise Error("a value is missing here", node.at, "inside {...}, put quotes around a value that holds a comma")
    return parse_part(node.text.strip(), rule, node.at)


def _name(node: Node) -> str:
    node.expect("text", "a name")
    if not _NAME.fullmatch(node.text):
        raise Error(f"{node.text!r} is not a name", node.at, "use letters, digits and _, and start with a letter")
    return node.text


def _value(node: Node) -> syntax.Value:
    if node.kind == "a list":
        return tuple(map(_value, node.one_or_more()))
    text = re.sub(r"(?i)\.(inf|nan)$", lambda match: match[1].lower(), node.text)  # YAML writes these with a dot
    value: syntax.Value = _parse(node._replace(text=text), "value")
    return value


def _setting(key: Node, value: Node) -> syntax.Setting:
    return syntax.Setting(_name(key), _value(value), at=key.at)


def _size_setting(key: Node, value: Node) -> syntax.Setting:
    if value.kind == "a list" or "to" not in value.text.split():
        return _setting(key, value)
    ends: syntax.Setting = _parse(value, "size_value")
    return syntax.Setting(_name(key), ends.value, ends.first, at=key.at)


def _size(node: Node) -> syntax.Size:
    pairs = node.pairs("{m: 64, n: 64}")
    repeat = _setting(*pairs.pop("repeat")) if "repeat" in pairs else syntax.Setting("repeat", 1)
    if not isinstance(repeat.value, int):
        raise Error(f"repeat cannot be {repeat.value}", repeat.at, "give a whole number")
    if not pairs:
        raise Error("this size sets nothing", node.at, "write {m: 64, n: 64}, or leave it out")
    return syntax.Size(tuple(_size_setting(*pair) for pair in pairs.values()), repeat.value, at=node.at)


def _schedule(node: Node) -> syntax.Schedule:
    pairs = node.pairs("{tile: 128x128x64, stages: [3, 4]}")
    targets = pairs.pop("target")[1].one_or_more() if "target" in pairs else ()
    if not pairs:
        raise Error("this schedule sets no knob", node.at, "write {stages: 4}, or leave it out")
    knobs = (
        syntax.Knob(_name(key), tuple(x for item in value.one_or_more() for x in _parse(item, "options")), at=key.at)
        for key, value in pairs.values()
    )
    return syntax.Schedule(tuple(knobs), tuple(map(_name, targets)), at=node.at)


def _family(key: Node, values: Node) -> syntax.Family:
    variables = _parse(key._replace(text=f"({key.text.strip('()')})"), "variables")
    rows = (tuple(x for item in row.one_or_more() for x in _parse(item, "row")) for row in values.one_or_more())
    return syntax.Family(variables, tuple(rows), at=key.at)
