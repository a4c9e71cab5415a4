"""The ways in which wgmma's operands can reach shared memory."""

from collections.abc import Iterator
from dataclasses import replace

from kgen.engines.contraction.wgmma.arithmetic import PIECES, Arithmetic
from kgen.engines.contraction.wgmma.feeds import Wiring, wirings
from kgen.engines.contraction.wgmma.gather import gathered
from kgen.engines.contraction.wgmma.im2col.regrouping import REGROUPINGS
from kgen.engines.contraction.wgmma.im2col.wirings import convolution_wirings
from kgen.engines.schedule import Request
from kgen.normal.contraction import Contraction
from kgen.normal.convolution import Convolution

LOADERS = (*REGROUPINGS, "matrix", "gather")


def loaders(form: Contraction, arithmetic: Arithmetic, request: Request) -> Iterator[Wiring]:
    for loader in request.options("loader", LOADERS):
        named = {"loader": loader} if isinstance(form, Convolution) or arithmetic.transform is PIECES else {}
        if loader == "matrix":
            yield from (replace(wiring, knobs=named) for wiring in wirings(form, arithmetic, request))
        elif loader == "gather":
            yield from gathered(form, arithmetic, request)
        elif isinstance(form, Convolution) and loader in REGROUPINGS:
            found = convolution_wirings(form, arithmetic, request, loader)
            yield from (replace(wiring, knobs=named) for wiring in found)
