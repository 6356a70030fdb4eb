import zlib

import pytest

from harness import DEVICES, find_device


@pytest.fixture(params=DEVICES)
def device(request):
    return find_device(request.param)


@pytest.fixture
def gpu(device):
    """For problems too large to simulate."""
    if device.startswith("sim:"):
        pytest.skip("needs a GPU")
    return device


SIMULATED = [name for name in DEVICES if name.startswith("sim:")]


@pytest.fixture(params=["sim"] * bool(SIMULATED) + [name for name in DEVICES if name not in SIMULATED])
def any_chip(request):
    """Each GPU, but only one of the simulated chips, picked by the test's name. For what no target does its own way."""
    if request.param == "sim":
        return SIMULATED[zlib.crc32(request.node.name.encode()) % len(SIMULATED)]
    return find_device(request.param)
