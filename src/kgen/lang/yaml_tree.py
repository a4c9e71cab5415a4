"""Reads YAML as a tree of text. Nothing is given a type, so `n`, `y` and `on` stay names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from kgen.errors import Error, Location
from kgen.lang.parser import MAX_NESTING

MAX_VALUES = 200_000  # with each alias counted as all that it stands for
_MERGE = "<<"


class Node(NamedTuple):
    """Text, a list or a mapping; a mapping's keys and values alternate."""

    kind: str
    place: tuple[str, int, int, str]  # a Location's fields
    text: str = ""
    children: tuple[Node, ...] = ()
    weight: int = 1

    @property
    def at(self) -> Location:
        return Location(*self.place)

    def expect(self, kind: str, example: str) -> None:
        is_blank = self.kind == "text" and not self.text.strip()
        if self.kind != kind and not is_blank:
            raise Error(f"expected {kind} here, and found {self.kind}", self.at, f"write {example}")

    def items(self, example: str) -> tuple[Node, ...]:
        self.expect("a list", example)
        return self.children

    def one_or_more(self) -> tuple[Node, ...]:
        if self.kind == "a list" and not self.children:
            raise Error("this list is empty", self.at, "give a value, or leave the key out")
        return self.children if self.kind == "a list" else (self,)

    def pairs(self, example: str) -> dict[str, tuple[Node, Node]]:
        """Each key with its value, by the key's text."""
        self.expect("a mapping", example)
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in zip(self.children[::2], self.children[1::2], strict=True):
            key.expect("text", "the key in quotes")
            if key.text in own:
                raise Error(
                    f"the key {key.text} is repeated", key.at, f"the first is on line {own[key.text][0].at.line}"
                )
            own[key.text] = key, value
        for merged in own.pop(_MERGE)[1].one_or_more() if _MERGE in own else ():
            own = merged.pairs(example) | own
        return own


def documents(text: str, file: str) -> list[Node]:
    lines = text.split("\n")

    def place(mark: yaml.Mark | None, shift: int = 0) -> tuple[str, int, int, str]:
        line, column = (min(mark.line, len(lines) - 1), mark.column) if mark else (0, 0)
        return file, line + 1, column + 1 + shift, lines[line]

    try:
        return _Composer(place).compose(yaml.parse(text, yaml.CBaseLoader))
    except yaml.MarkedYAMLError as error:
        hint = "indent with spaces, and put quotes around a value that holds [ , or : inside {...} or [...]"
        raise Error(f"this is not YAML: {error.problem}", Location(*place(error.problem_mark)), hint) from None
    except (yaml.YAMLError, UnicodeError):
        line = next((index for index, row in enumerate(lines) if not row.replace("\t", " ").isprintable()), 0)
        raise Error(
            "YAML cannot hold a control character", Location(file, line + 1, 1, lines[line]), "remove it"
        ) from None


class _Composer:
    """PyYAML's own composer recurses without a limit, and an alias can stand for any number of values."""

    def __init__(self, place: Callable[[Any, int], tuple[str, int, int, str]]) -> None:
        self._place, self._total = place, 0
        self._anchors: dict[str | None, Node] = {}

    def compose(self, events: Iterator[Any]) -> list[Node]:
        open_: list[tuple[Any, list[Node]]] = [(None, [])]
        for event in events:
            if isinstance(event, yaml.CollectionStartEvent):
                open_.append((event, []))
                if len(open_) > MAX_NESTING:
                    at = Location(*self._place(event.start_mark, 0))
                    raise Error(f"this nests more than {MAX_NESTING} deep", at, "no spec needs more than 7 levels")
            elif isinstance(event, yaml.CollectionEndEvent):
                start, children = open_.pop()
                open_[-1][1].append(self._node(start, tuple(children)))
            elif isinstance(event, yaml.NodeEvent):
                open_[-1][1].append(self._node(event, ()))
        return open_[0][1]

    def _node(self, event: Any, children: tuple[Node, ...]) -> Node:
        place = self._place(event.start_mark, getattr(event, "style", None) in ("'", '"') and not event.tag)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Error(
                    f"unknown alias *{event.anchor}", Location(*place), f"mark a value above with &{event.anchor}"
                )
            node = self._anchors[event.anchor]
            self._total += node.weight
        else:
            if event.tag and event.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "int", "float", "seq", "map"):
                raise Error(f"a spec has no use for the tag {event.tag}", Location(*place), "remove it")
            kind = {yaml.SequenceStartEvent: "a list", yaml.MappingStartEvent: "a mapping"}.get(type(event), "text")
            node = Node(kind, place, getattr(event, "value", ""), children, 1 + sum(c.weight for c in children))
            self._anchors[event.anchor] = node
            self._total += 1
        if self._total > MAX_VALUES:
            raise Error(f"the file holds more than {MAX_VALUES:,} values", Location(*place), "split it")
        return node
