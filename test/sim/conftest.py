import pytest


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """Compilers' output must not even draw a warning."""
    monkeypatch.setenv("ATTNC_SIM_STRICT", "1")
