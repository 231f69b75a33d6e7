"""Tests with worker processes, on loopback."""

import os
import signal
import socket

import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest

import regdsl as rd
from distributed import Client, LocalCluster, get_task_stream
from regdsl.cli.app import run
from regdsl.cli.cluster import connect_client, create_local_cluster
from regdsl.common.errors import warn
from regdsl.common.parallel import map_parallel
from regdsl.distributed.dataset import DistributedDataset

FUSED = "loss logistic\npenalty 0.003 * compress(diff, l1)"
rng = np.random.default_rng(0)
X = rng.standard_normal((6000, 12))
y = (X @ np.repeat([0, 0.5, -0.5], 4) + rng.logistic(size=len(X)) > 0).astype(int)
NAMES = [f"x{k}" for k in range(X.shape[1])]


@pytest.fixture(scope="module")
def client():
    """The command line's own cluster, with two workers whatever the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distributed.deploy.local.nprocesses_nthreads", lambda: (2, 1))
        with connect_client(None) as client:
            client.wait_for_workers(2)
            yield client


@pytest.fixture(scope="module")
def optimum():
    return rd.fit(rd.parse(FUSED), X, y, solver="native", tol=1e-10)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    frame = pd.DataFrame(X, columns=NAMES).assign(y=y)
    for k in range(12):
        frame[500 * k : 500 * (k + 1)].to_parquet(directory / f"part.{k}.parquet")
    return directory


def test_the_local_cluster_listens_on_loopback_only(client):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    hosts = {
        connection.laddr.ip
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }
    assert hosts == {"127.0.0.1"}


def test_rows_that_do_not_fit_are_read_again_in_each_pass(client, directory, optimum, monkeypatch):
    monkeypatch.setattr("regdsl.distributed.dataset.get_cache_budget", lambda: 0)
    frame = dd.read_parquet(directory)
    with get_task_stream(client) as stream:
        fit = rd.fit(rd.parse(FUSED), frame[NAMES], frame.y)
    assert fit.objective == pytest.approx(optimum.objective, rel=1e-6)
    assert sum("regdsl-pass" in str(task["key"]) for task in stream.data) == 12 * fit.iterations
    assert not any("regdsl-read" in str(task["key"]) for task in stream.data)


def test_command_line_fits_and_predicts_a_directory(client, directory, optimum, tmp_path):
    (tmp_path / "fused.reg").write_text(FUSED)
    model = tmp_path / "fused.model"
    output = tmp_path / "out.csv"
    data_arguments = [str(directory), "--scheduler", client.scheduler.address]
    assert not run(["fit", str(tmp_path / "fused.reg"), *data_arguments, "--target", "y", "-o", str(model)])
    assert not run(["predict", str(model), *data_arguments, "-o", str(output)])
    assert rd.load(model).objective == pytest.approx(optimum.objective, rel=1e-6)
    np.testing.assert_array_equal(pd.read_csv(output).iloc[:, -1], rd.load(model).predict(X))


def test_folds_run_on_the_workers_with_the_data_sent_once(client, monkeypatch):
    spec = rd.parse("loss logistic\npenalty l2")
    sent = []
    scatter = client.scatter
    monkeypatch.setattr(client, "scatter", lambda array, **options: sent.append(array) or scatter(array, **options))
    with get_task_stream(client) as stream, joblib.parallel_config(backend="dask"):
        fit = rd.fit(spec, X, y)
    assert sum(array is X for array in sent) == 1
    assert len({task["worker"] for task in stream.data}) == 2
    # Jobs on a cluster keep no warm starts, so strengths whose scores tie within the folds' tolerance may swap.
    assert fit.cv["l2"].scores.min() == pytest.approx(rd.fit(spec, X, y).cv["l2"].scores.min(), rel=1e-4)


@pytest.mark.parametrize("term", ["prior(semantic(U, topics=3, rounds=4))", "project(aso(U, 2))"])
def test_structure_from_unlabeled_rows_is_learned_on_the_workers(client, term):
    counts = np.random.default_rng(1).poisson(0.7, (700, 12)).astype(float)

    def fit_spec():
        return rd.fit(rd.parse(f"loss logistic\npenalty 0.1 * {term}", U=counts), counts, y[:700], solver="native")

    with get_task_stream(client) as stream, joblib.parallel_config(backend="dask"):
        distributed_fit = fit_spec()
    assert len(stream.data) > 1
    np.testing.assert_allclose(distributed_fit.coef, fit_spec().coef, atol=1e-6)


@pytest.mark.filterwarnings("error::regdsl.DataWarning")
def test_columns_stay_aligned_after_a_peer_to_peer_shuffle(client, optimum):
    table = pd.DataFrame(X, columns=NAMES).assign(y=y, key=np.arange(len(y)) % 50)
    lookup = dd.from_pandas(pd.DataFrame({"key": range(50)}), npartitions=3)
    frame = dd.from_pandas(table, npartitions=4).merge(lookup, on="key", broadcast=False)
    fit = rd.fit(rd.parse(FUSED), frame[NAMES], frame.y, solver="native")
    assert fit.objective == pytest.approx(optimum.objective, rel=1e-6)
    with pytest.warns(rd.DataWarning, match="matched by position"):
        fit.score(frame[NAMES], y)


def test_warnings_from_blocks_reach_the_client(client):
    table = pd.DataFrame({"x": X[:600, 0], "site": np.tile(["north", "south", None], 200), "y": X[:600, 1]})
    frame = dd.from_pandas(table, npartitions=4)
    spec = rd.parse("loss squared\npenalty tune(0.1, 1) * l2")
    with pytest.warns(rd.DataWarning, match="in block 0 .*missing") as records:
        fit = rd.fit(spec, frame[["x", "site"]], frame.y, cv=2, solver="native")
    assert len(records) == 1
    unseen = frame.assign(site="west")
    with pytest.warns(rd.DataWarning, match="west"):
        fit.score(unseen, unseen.y)
    with pytest.warns(rd.DataWarning, match="west"):
        fit.predict(unseen).compute()


def test_evaluation_runs_its_fits_on_the_workers(client):
    spec = rd.parse("loss logistic\npenalty tune(0.01, 0.1) * l2")
    with get_task_stream(client) as stream, joblib.parallel_config(backend="dask"):
        scores = rd.evaluate(spec, X, y, "auc", baselines=False).scores
    assert len(stream.data) == 5
    np.testing.assert_allclose(scores["spec"], rd.evaluate(spec, X, y, "auc", baselines=False).scores["spec"])


def test_warnings_from_jobs_reach_the_client(client):
    with joblib.parallel_config(backend="dask"), pytest.warns(rd.DataWarning, match="first|second") as records:
        list(map_parallel(warn, ["first", "second"]))
    assert [str(record.message) for record in records] == ["first", "second"]


def test_jobs_survive_the_loss_of_the_only_worker(tmp_path):
    values = X.copy()

    def sum_column(column):
        marker = tmp_path / f"killed-{column}"
        if column == 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return values[:, column].sum()

    cluster = create_local_cluster(n_workers=1, threads_per_worker=1)
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        np.testing.assert_allclose(list(map_parallel(sum_column, range(3))), X[:, :3].sum(axis=0))
    assert (tmp_path / "killed-1").exists()


def test_a_fit_survives_a_killed_worker(client, optimum, monkeypatch):
    workers = client.run(os.getpid)
    sum_blocks = DistributedDataset.sum_blocks
    passes = []

    def kill_worker_and_sum(self, job):
        passes.append(job)
        if len(passes) == 3:
            keys = client.has_what()
            os.kill(workers[max(keys, key=lambda worker: len(keys[worker]))], signal.SIGKILL)
        return sum_blocks(self, job)

    monkeypatch.setattr(DistributedDataset, "sum_blocks", kill_worker_and_sum)
    fit = rd.fit(rd.parse(FUSED), da.from_array(X, chunks=(500, -1)), y)
    assert len(passes) > 3
    assert set(client.run(os.getpid).values()) != set(workers.values())
    assert fit.converged
    assert fit.objective == pytest.approx(optimum.objective, rel=1e-6)


def test_an_unreachable_scheduler_is_an_error(monkeypatch):
    monkeypatch.setattr("regdsl.cli.cluster._CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(rd.Error, match=f"cannot reach a Dask scheduler at {address}"), connect_client(address):
            pass


def test_tuning_waits_for_the_first_worker_of_an_adaptive_cluster():
    spec = rd.parse("loss logistic\npenalty tune(0.1, 0.01) * l1")
    cluster = LocalCluster(n_workers=0, processes=False, dashboard_address=None)
    with cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=1)
        with joblib.parallel_config(backend="dask"):
            fit = rd.fit(spec, X[:200], y[:200])
    assert fit.chosen == rd.fit(spec, X[:200], y[:200]).chosen
