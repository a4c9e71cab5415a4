"""The logits, the mask and the epilogue, as the device functions that both kernels call."""

from dataclasses import dataclass

from kgen.engines.attention.parts import PartsCode, parts_code
from kgen.engines.attention.writing import Writer
from kgen.model.graph import walk
from kgen.normal.attention import Attention, is_positive, varies
from kgen.tables.dtypes import DType


@dataclass(frozen=True)
class SoftmaxCode(PartsCode):
    """What `attention/softmax.j2` spells out."""

    logit: list[str]  # none if it is the score itself
    scale_is_positive: bool
    mask_has_rows: bool
    has_members: bool


def softmax_code(writer: Writer[Attention]) -> SoftmaxCode:
    form = writer.form
    parts, (logit,) = parts_code(writer, {"scale": form.scale})
    return SoftmaxCode(
        **vars(parts),
        logit=[] if form.logit is form.scores else logit,
        scale_is_positive=is_positive(form.scale),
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


def epilogue_code(writer: Writer[Attention], width: int = 1, stores: bool = True) -> EpilogueCode:
    form = writer.form
    known = {form.mixed: "sum", form.logsumexp: "logsumexp"}

    return EpilogueCode(
        accumulator=form.accumulator,
        width=width,
        finish=writer.finish(form.outputs, known, "e", width, stores),
        returns=None if stores else form.outputs[0][1].dtype,
        needs_logsumexp=form.logsumexp in walk((node for node, _ in form.outputs), stop=known.__contains__),
        finish_row=writer.finish(form.row_outputs, known),
        has_members=form.has_members,
    )
