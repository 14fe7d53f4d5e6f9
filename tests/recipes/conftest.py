import sys

import pytest

from tests.recipes import tiny


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture(scope="session")
def uninterrupted():
    return tiny.main("--seed=0")
