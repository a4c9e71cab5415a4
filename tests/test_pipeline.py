"""The pipeline apart from the contraction: another kernel fills in its hooks."""

from dataclasses import replace

import jinja2
import pytest
from support import choices

from kgen.check.validate import validate
from kgen.emit.templates import environment
from kgen.engines.contraction.wgmma import lowering
from kgen.engines.pipeline.kernel import launch
from kgen.engines.pipeline.layout import Ring
from kgen.runtime.emulator import Emulator

TWO_RINGS = """\
{% extends "pipeline/kernel.j2" %}
{% block arithmetic %}
{% include "contraction/epilogue.j2" %}
{% endblock %}
{% block produce_tile %}
    for (int k = 0; k < {{ steps }} * 64; k += 64, left.advance(), right.advance()) {
{% for ring in layout.rings %}
      { {{ fill(ring) }} }
{% endfor %}
    }
{% endblock %}
{% block skip_tile %}
    if (job != first_job) left.skip({{ steps }}), right.skip({{ steps }});
{% endblock %}
{% block consume_tile %}
    Sum sums[BLOCKS][BN / 2];
    for (int step = 0; step < {{ steps }}; ++step, left.advance(), right.advance()) {
      left.await_full(), right.await_full();
      const u64 a = descriptor({{ a.descriptor }}, left.start() + first_block * {{ a.row_step_bytes }});
      const u64 b = descriptor({{ b.descriptor }}, right.start());
      wgmma_fence();
      for (int i = 0; i < 4; ++i) {{ wgmma }}(sums[0], a + 2 * i, b + 2 * i, step + i > 0);
      wgmma_commit();
      wgmma_wait<0>();
      pin_all(sums);
      Left::release(left.stage, lane), Right::release(right.stage, lane);
    }
{{ pass_turn() }}
{% call sinking.take_sums() %}{% endcall %}
{% endblock %}
"""


def launch_with_two_rings(draft, name, code, params):
    rings = (Ring("left", (code.a,), stages=2), Ring("right", (code.b,), stages=3))
    launch(draft, name, replace(code, layout=replace(code.layout, rings=rings)), params)


@pytest.mark.parametrize("roles", ["pingpong=no, cluster=1", "pingpong=yes, cluster=2"])
def test_rings_of_different_depths_run_side_by_side(monkeypatch, roles):
    loaders = [jinja2.DictLoader({"two_rings.j2": TWO_RINGS}), environment().loader]
    monkeypatch.setattr(environment(), "loader", jinja2.ChoiceLoader(loaders))
    monkeypatch.setattr(lowering._Code, "template", "two_rings.j2")
    monkeypatch.setattr(lowering, "launch", launch_with_two_rings)
    ((problem, choice),) = choices(f"""kernel product {{
      a: f16[m, k]; w: f16[n, k]; out y: f16[m, n] = matmul(a, w)
      size m=520, n=104, k=328; schedule engine=wgmma, tile=64x32x64, split=1, swap=no, {roles}
    }}""")
    assert "struct Right" in choice.instance.body
    validate(Emulator(), problem.program, choice, problem.sizes, problem.scalars)
