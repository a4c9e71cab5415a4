"""The normal form of a convolution, evaluated loop by loop and compared with the definition."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kgen.errors import Unsupported
from kgen.normal.convolution import Convolution, convolution_form
from kgen.partition.search import Search
from kgen.sources import load_text
from kgen.tables.targets import DEFAULT_TARGET

DIRECTIONS = {
    "forward": "x: f32[{x}]; f: f32[{f}]; out y: f32[{y}] = conv(x, f)",
    "data": "y: f32[{y}]; f: f32[{f}]; out x: f32[{x}] = conv_bwd_data(y, f)",
    "weight": "x: f32[{x}]; y: f32[{y}]; out f: f32[{f}] = conv_bwd_weight(x, y)",
}


def form_of(direction, size, x="w, c", f="s, c", y="q"):
    (problem,) = load_text(f"kernel k {{ {DIRECTIONS[direction].format(x=x, f=f, y=y)}; size {size} }}").problems
    return convolution_form(problem.program, problem.sizes), problem.sizes


def element(access, indices, sizes):
    """The offset that an access reaches, or None where a guard fails."""

    def value(affine):
        return affine.constant(sizes) + sum(x(sizes) * indices[loop] for loop, x in affine.coefficients.items())

    return value(access.offset) if all(0 <= value(g.position) < g.limit(sizes) for g in access.guards) else None


def points(loops, sizes):
    ranges = (range(loop.extent(sizes)) for loop in loops)
    return [dict(zip(loops, point, strict=True)) for point in itertools.product(*ranges)]


@pytest.mark.parametrize("direction", DIRECTIONS)
@settings(max_examples=150)
@given(*(st.integers(1, most) for most in (11, 5, 6, 4, 2)), st.integers(0, 7), st.integers(0, 4))
def test_each_output_is_written_once_with_exactly_its_terms(direction, w, s, stride, dilation, c, before, after):
    assume(w + before + after > (s - 1) * dilation)
    size = f"w={w}, s={s}, c={c}, stride={stride}, dilation={dilation}, pad=({before}, {after})"
    form, sizes = form_of(direction, size)
    assert all(condition(sizes) for condition in form.conditions)
    written, terms = [], []
    (store,) = form.epilogue.stores
    for outer in points((*form.batch, *form.m, *form.n), sizes):
        if (at := element(store, outer, sizes)) is None:
            continue
        written.append(at)
        for inner in points(form.k, sizes):
            reads = {x.plain.pointer.buffer: element(x.plain, outer | inner, sizes) for x in (form.a, form.b)}
            if None not in reads.values():
                term = reads | {store.pointer.buffer: at}
                terms.append((term["x"], term["f"], term["y"]))
    assert sorted(written) == list(range(store.span(sizes)))
    assert sorted(terms) == sorted(
        (position * c + channel, tap * c + channel, q)
        for q, tap, channel in np.ndindex(sizes["q"], s, c)
        if 0 <= (position := q * stride + tap * dilation - before) < w
    )


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_pointwise_filter_is_a_plain_product(direction):
    form, sizes = form_of(direction, "n=2, h=5, w=7, c=8, k=16, r=1, s=1", "n, h, w, c", "k, r, s, c", "n, p, q, k")
    assert not isinstance(form, Convolution)
    assert sorted(loop.extent(sizes) for loop in (*form.m, *form.n, *form.k)) == [8, 16, 70]
    assert not any(access.guards for access in form.accesses)


def test_more_phases_than_a_grid_holds_are_refused():
    with pytest.raises(Unsupported, match="strides multiply"):
        form_of("data", f"w=4, s=1, c=1, stride={1 << 32}")


def test_padding_past_what_an_index_holds_is_refused():
    with pytest.raises(Unsupported, match="padded image"):
        form_of("forward", f"w=4, s=1, c=1, stride={1 << 33}, pad={1 << 32}")


def test_what_is_worked_out_from_a_convolution_is_stored_channels_last():
    (problem,) = load_text("""kernel block {
        x: f16[n, h, c]; f: f16[c, r]; w: f16[k, c]
        let v = f16(conv(x, f over r to p))
        out y: f16[n, p, k] = matmul(f16(v - mean(v over c)), w over c)
        size n=2, h=9, c=16, r=3, k=8
    }""").problems
    cover = Search(problem.program, problem.sizes, DEFAULT_TARGET).cover({})
    assert [tensor.dims for tensor in cover.temporaries] == [("n", "p", "c")] * 2
