"""A kernel and the emulator could share a misreading of an instruction, so each one is compared with the card."""

import json
import re

import numpy as np
import pytest
from probes import HOPPER, PROBES, RECORD, fingerprint
from support import ROOT

from kgen.emit.source import source
from kgen.plan import Instance
from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu

RECORDED = json.loads(RECORD.read_text())["fingerprints"]
# Probes that no card has run. For their instructions, the emulator is only one reading of the manual.
UNMEASURED = set()


@pytest.fixture(scope="module")
def card():
    gpu = Gpu()
    if not gpu.can_run(HOPPER):
        pytest.skip("the probes need Hopper")
    return gpu


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBES)
def test_the_emulator_gives_the_same_bits_as_the_card(card, name):
    np.testing.assert_array_equal(PROBES[name].run(Emulator()), PROBES[name].run(card))


def test_every_probe_was_measured_or_is_listed_as_unmeasured():
    assert PROBES.keys() - RECORDED.keys() == UNMEASURED, "run tests/probes.py on a Hopper GPU"
    assert RECORDED.keys() - PROBES.keys() == set()


@pytest.mark.parametrize("name", [name for name in PROBES if name in RECORDED])
def test_the_emulator_gives_the_bits_that_were_recorded_on_the_card(name):
    assert fingerprint(PROBES[name].run(Emulator())) == RECORDED[name]


def test_every_wrapper_of_an_instruction_has_a_probe():
    """Those that approximate are held to their bounds by the tests of functions instead."""
    approximate = {"fast_exp", "power_of_two", "fast_reciprocal"}
    text = "".join(path.read_text() for path in (ROOT / "templates/wrappers/cuda").glob("*.cuh"))
    everything = source(Instance("all", "", HOPPER, " ".join(re.findall(r"\w+", text))))
    with_asm = (definition for definition in everything.split("\n\n") if re.search(r"\basm\b", definition))
    wrappers = {name for definition in with_asm for name in re.findall(r"INLINE .*?(\w+)\(", definition)}
    probed = set(re.findall(r"\w+", "".join({source(probe.choice().instance) for probe in PROBES.values()})))
    assert len(wrappers) > 20
    assert wrappers - probed - approximate == set()
