import dask
import pytest


@pytest.fixture
def synchronous_scheduler():
    """Run Dask's tasks in this thread. They are the same tasks as on a cluster, without its start-up time."""
    with dask.config.set(scheduler="sync"):
        yield
