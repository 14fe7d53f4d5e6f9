import gc

import pytest

from tests.flowdata.fixtures import wait_for_retired_workers


def pytest_itemcollected(item):
    # Other tests leave threads in this process, and a fork then warns.
    item.add_marker(pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning"))


@pytest.fixture
def no_leftovers():
    """Free the iterators that earlier tests' tracebacks hold, and with them their workers and slots."""
    gc.collect()
    wait_for_retired_workers()
