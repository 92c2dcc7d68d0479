"""The tests of this folder run on the simulated GPU of ``stand_in.py``: ``pytest tests/gpu/on_card``."""

import gc

import pytest

from tests.gpu import stand_in

stand_in.install()


@pytest.fixture(autouse=True)
def machine():
    """The stand-in's cards and their record, as at the start. No test may leave a graph behind."""
    stand_in.machine.reset()
    yield stand_in.machine
    assert not stand_in.machine.graphs


@pytest.fixture
def no_garbage_collector():
    """Unless the code under test collects garbage itself, what is in a reference cycle stays."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def pytest_collection_finish():
    gc.freeze()  # so that a collection need not go through the imported libraries
