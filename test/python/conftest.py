import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """The build under test, and one empty cache for all tests."""
    with pytest.MonkeyPatch.context() as patch:
        if "ATTNC_BUILD_DIR" in os.environ:
            patch.setenv("ATTNC_LIBRARY_DIR", os.path.join(os.environ["ATTNC_BUILD_DIR"], "lib"))
        patch.setenv("ATTNC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ATTNC_DEVICE", "sim:gfx942")
        patch.setenv("ATTNC_SIM_STRICT", "1")
        yield
