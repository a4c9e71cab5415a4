"""Names the character that broke a spec, where it cannot be seen or passes for another: pasted text is full of them."""

import re
import unicodedata
from collections.abc import Callable

from kgen.errors import Error, Location

_PLAIN = {
    **dict.fromkeys("\t\x85\xa0\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B))), " "),
    **dict.fromkeys("\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\ufffd", ""),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    "\xd7": "x",
}
_OUTSIDE_COMMENTS = re.compile(f"#.*|([{''.join(_PLAIN)}])")
_SPOKEN = {
    "\t": ("a tab", "indent with spaces"),
    "\x85": ("a next-line control (U+0085)", "type a plain space in its place"),
    "\ufffd": ("a byte that is not UTF-8", "save the file as UTF-8"),
}


def blame_lookalike(error: Error, text: str, file: str, parse: Callable[[str, str], object]) -> Error:
    """`error`, which parsing `text` raised, unless plain characters change it. Most places can hold any of them."""
    plain = _OUTSIDE_COMMENTS.sub(lambda match: _PLAIN.get(match[0], match[0]), text)
    if plain == text:
        return error
    try:
        parse(plain, file)
    except Error as other:
        if other.cause == error.cause:
            return error
    lines = text.split("\n")
    # A parser stumbles on the character or soon after it.
    stumble = min(error.at.line, len(lines)) if error.at else 1
    number, match = next(
        (number, match)
        for number in (*range(stumble, 0, -1), *range(stumble + 1, len(lines) + 1))
        for match in _OUTSIDE_COMMENTS.finditer(lines[number - 1])
        if match[1]
    )
    name, hint = _SPOKEN.get(match[1]) or _spoken(match[1])
    return Error(f"{name} cannot stand here", Location(file, number, match.start() + 1, lines[number - 1]), hint)


def _spoken(character: str) -> tuple[str, str]:
    name, plain = unicodedata.name(character).lower(), _PLAIN[character]
    hint = f"type {'a plain space' if plain == ' ' else plain} in its place" if plain else "it is invisible; delete it"
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name} (U+{ord(character):04X})", hint
