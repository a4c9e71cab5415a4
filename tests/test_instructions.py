"""A kernel and the emulator could share a misreading of an instruction, so each one is compared with the card."""

import numpy as np
import pytest
from probes import HOPPER, PROBES

from kgen.runtime.emulator import Emulator
from kgen.runtime.gpu import Gpu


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
