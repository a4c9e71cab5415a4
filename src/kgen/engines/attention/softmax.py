"""The logits, the mask and the epilogue, as the device functions that both kernels call."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from kgen.emit.expression import vector_code
from kgen.emit.vectors import store_text
from kgen.engines.attention.writing import Writer, outermost
from kgen.model.graph import Const, Extent, Node, Param, walk
from kgen.normal.attention import Attention, is_positive, varies
from kgen.normal.loops import innermost
from kgen.tables.dtypes import DType

_MOST_KEY_BYTES = 16


@dataclass(frozen=True)
class SoftmaxCode:
    """What `attention/softmax.j2` spells out."""

    row_members: list[str]  # the parts of the logit and the mask that are the same for all keys
    row: list[str]
    key_members: list[str]  # those that read memory, and are the same for all rows
    key: list[str]
    key_bytes: int
    logit: list[str]  # none if it is the score itself
    logit_loads: bool  # it reads memory for each score
    scale_is_positive: bool
    keeps: list[str]  # none if there is no mask
    mask_has_rows: bool
    has_members: bool


def _roots(form: Attention) -> list[Node]:
    return [form.logit, *filter(None, [form.keep])]


def _reads(form: Attention, root: Node, known: Collection[Node] = ()) -> bool:
    """Whether it reads memory for each key."""
    loads = (x for x in walk([root], stop=known.__contains__) if x in form.leaves and x not in known)
    return any(not form.leaves[x].counts and varies(x, form.n) for x in loads)


def key_parts(form: Attention) -> list[Node]:
    """The widest first, so that a struct of them has no gaps."""

    def is_part(node: Node) -> bool:
        return not varies(node, form.m) and form.scores not in walk([node]) and _reads(form, node)

    parts = sorted(outermost(_roots(form), is_part, [form.scores]), key=lambda node: -node.dtype.bytes)
    ends = itertools.accumulate(node.dtype.bytes for node in parts)
    return [node for node, end in zip(parts, ends, strict=True) if end <= _MOST_KEY_BYTES]


def key_bytes(form: Attention) -> int:
    used = sum(node.dtype.bytes for node in key_parts(form))
    return next(size for size in (0, 4, 8, _MOST_KEY_BYTES) if used <= size)


def softmax_code(writer: Writer) -> SoftmaxCode:
    form = writer.form

    def is_fixed(node: Node) -> bool:
        is_known = isinstance(node, Const | Extent | Param)
        return not is_known and not varies(node, form.n) and form.scores not in walk([node])

    of_key = {node: f"part{number}" for number, node in enumerate(key_parts(form))}
    fixed = outermost(_roots(form), is_fixed, [form.scores, *of_key])
    of_row = {node: f"part{number}" for number, node in enumerate(fixed)}
    known = {form.scores: "score"} | {x: f"row.{name}" for x, name in of_row.items()}
    known |= {x: f"key.{name}" for x, name in of_key.items()}
    row_lines, row_values = writer.scalars(writer.indices("batch", "m"), [form.scale, *of_row], {})
    key_lines, key_values = writer.scalars(writer.indices("batch", "n"), list(of_key), {})
    indices = writer.indices("batch", "m", "n")
    return SoftmaxCode(
        row_members=[f"{node.dtype} {name};" for node, name in of_row.items()],
        row=[*row_lines, f"return {{{', '.join(['batch', 'm', *row_values])}}};"],
        key_members=[f"{node.dtype} {name};" for node, name in of_key.items()],
        key=[*key_lines, f"return {{{', '.join(key_values)}}};"],
        key_bytes=key_bytes(form),
        logit=[] if form.logit is form.scores else writer.function(indices, form.logit, known),
        logit_loads=_reads(form, form.logit, known),
        scale_is_positive=is_positive(form.scale),
        keeps=writer.function(indices, form.keep, known) if form.keep else [],
        mask_has_rows=form.keep is not None and varies(form.keep, form.m),
        has_members=form.has_members,
    )


@dataclass(frozen=True)
class EpilogueCode:
    """What `attention/epilogue.j2` spells out."""

    accumulator: DType
    width: int
    finish: list[str]
    returns: DType | None  # the type of the one result, if the caller stores it
    needs_logsumexp: bool
    finish_row: list[str]
    has_members: bool


def epilogue_code(writer: Writer, width: int = 1, stores: bool = True) -> EpilogueCode:
    form = writer.form
    known = {form.mixed: "sum", form.logsumexp: "logsumexp"}

    def body(is_row: bool) -> list[str]:
        outputs = form.row_outputs if is_row else form.outputs
        along, run = (None, 1) if is_row else (innermost(form.e), width)
        results = {f"y{number or ''}": node for number, (node, _) in enumerate(outputs)}
        written = [access for _, access in outputs if stores or is_row]
        indices = writer.indices("batch", "m", *([] if is_row else ["e"]))
        lines, names = writer.vectors(indices, results.values(), known, run=(along, run), also=written)
        lines += vector_code(results, known | names, run, writer.params)
        for name, access in zip(results, written, strict=False):
            lines.append(store_text(writer.draft.assume, indices, name, access, along, run, name))
        return lines

    return EpilogueCode(
        accumulator=form.accumulator,
        width=width,
        finish=body(is_row=False),
        returns=None if stores else form.outputs[0][1].dtype,
        needs_logsumexp=form.logsumexp in walk((node for node, _ in form.outputs), stop=known.__contains__),
        finish_row=body(is_row=True),
        has_members=form.has_members,
    )
