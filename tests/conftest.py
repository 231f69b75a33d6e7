import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _one_blas_thread():
    """The problems are small, and test processes share the cores."""
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS must be loaded to be limited)

    with threadpool_limits(1):
        yield


@pytest.fixture
def own_vocabulary(monkeypatch):
    """Lets a test register terms, losses and solvers that later tests do not see."""
    from regdsl.language.registry import REGISTRY
    from regdsl_solvers.methods import SOLVERS

    solvers = dict(SOLVERS)
    monkeypatch.setitem(REGISTRY, "term", dict(REGISTRY["term"]))
    monkeypatch.setitem(REGISTRY, "loss", dict(REGISTRY["loss"]))
    yield
    SOLVERS.clear()
    SOLVERS.update(solvers)
