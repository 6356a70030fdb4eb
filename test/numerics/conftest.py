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
