"""Training from a Ray dataset, and Ray Train's recovery."""

import functools
import json
import signal
import subprocess

import numpy as np
import pytest

import pipeline
from pipeline.apps.commands.reading import open_stored_results
from pipeline.config.loading import load_job
from pipeline.data.feature_store.training_reader import ShardDataLoader, ShardReader
from pipeline.runtime import trainer
from pipeline.runtime.session import TrainingRun
from pipeline.storage.state import load_state, save_state
from tests.support import projects
from tests.support.nodes import kill_node, start_cluster
from tests.support.projects import WEBLY, export_table, wait_until

PAPER_SETTINGS = ["train.method=mmco", "train.recipe=paper", "train.hidden=8", "train.epochs=20", "train.workers=1"]


@pytest.fixture
def context(table):
    with open_stored_results(load_job(table.job), "duplicates") as job_plan:
        yield job_plan.context


@pytest.fixture
def reader(context):
    """Return a reader of eight groups, which divide evenly between two workers but not between three."""
    return ShardReader(
        context.feature_store.group_shards("train", group_bytes=1), fraction=1, seed=0, use_segments=False
    )


def read_batches(reader, rank, world_size, pass_number):
    return (read_batch() for read_batch in reader.plan_reads(rank, world_size, pass_number))


def list_row_ids(source, pass_number):
    return [int(row_id) for block in source(pass_number) for row_id in block.row_id]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_row_reaches_one_worker_and_the_same_one_in_every_pass(context, reader, world_size):
    all_row_ids = []
    for rank in range(world_size):
        read_partition = functools.partial(read_batches, reader, rank, world_size)
        streamed, cached = (ShardDataLoader(read_partition, reader.seed, use_cache) for use_cache in (False, True))
        first_pass = list_row_ids(streamed, 0)
        second_pass = list_row_ids(streamed, 1)
        assert first_pass != second_pass and sorted(first_pass) == sorted(second_pass)
        assert list_row_ids(cached, 1) == second_pass
        all_row_ids += first_pass
    assert sorted(all_row_ids) == sorted(context.feature_store.list_usable_videos("train")["place"])


def test_a_worker_streams_rows_that_exceed_its_memory_in_the_order_of_each_pass(cluster, context, reader, tmp_path):
    result_path = tmp_path / "row_ids.json"

    def run_worker(session):
        assert not session.use_cache
        source = ShardDataLoader(session.read_batches, reader.seed, session.use_cache)
        result_path.write_text(json.dumps([[block.row_id.tolist() for block in source(number)] for number in (0, 1)]))
        session.report_progress(1.0)

    index_path = tmp_path / "checkpoints/key/checkpoint_manager_snapshot.json"
    index_path.parent.mkdir(parents=True)
    index_path.touch()  # empty, as after a kill during its write
    fractions = []
    run = TrainingRun(run_worker, reader.plan_reads, 320, 10**15, str(index_path.parent))
    trainer.train_on_ray(run, context.executor, 1, fractions.append)
    expected = [[batch["row_id"].to_pylist() for batch in read_batches(reader, 0, 1, number)] for number in (0, 1)]
    assert json.loads(result_path.read_text()) == expected
    assert fractions == [1.0]


def stop_driver(job, env, stop_signal):
    """Signal a run once it has checkpointed some epochs. Return its exit status and stderr."""
    command = [*WEBLY, "run", job, *PAPER_SETTINGS, "train.checkpoint_seconds=0"]
    driver = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any("epoch 4" in state for state in load_checkpoints(job).values()))
    driver.send_signal(stop_signal)
    stderr = driver.communicate(timeout=60)[1]
    wait_until(lambda: not projects.find_ray_processes("TrainWorker"))
    return driver.returncode, stderr


def load_checkpoints(job):
    directories = map(str, job.parent.glob("out/checkpoints/*/checkpoint_*/"))
    return {directory: state for directory in directories if (state := load_state(directory))}


def test_ctrl_c_stops_the_workers_and_clean_removes_their_checkpoints(cluster, table_job):
    status, stderr = stop_driver(table_job, cluster, signal.SIGINT)
    assert status == 130 and "Interrupted" in stderr and "Traceback" not in stderr, stderr
    pipeline.clean(table_job)
    assert not (table_job.parent / "out/checkpoints").exists()


def test_training_resumes_from_its_checkpoint_after_the_driver_is_killed(cluster, table_job):
    stop_driver(table_job, cluster, signal.SIGKILL)
    output_directory = table_job.parent / "out"
    for directory, state in load_checkpoints(table_job).items():
        state["epoch 0"]["loss"] = 123.0  # which the model's curve shows unless that epoch is repeated
        save_state(directory, state)
    pipeline.run(table_job, *PAPER_SETTINGS, until="train")
    manifests = [json.loads(path.read_text()) for path in output_directory.glob("models/*/_manifest.json")]
    assert [curve[0]["loss"] for manifest in manifests if len(curve := manifest["facts"]["curve"]) == 20] == [123.0]
    assert not (output_directory / "checkpoints").exists()


def test_a_cpu_node_reads_for_two_gpu_nodes_and_training_survives_losing_one(s3, table_job):
    settings = ["train.method=mmco", "train.batch_size=1000", "train.learning_rate=0.02", "train.epochs=10"]
    remote_settings = [*settings, f"output={s3.uri('out')}", "shard_size=200"]
    pipeline.run(table_job, *remote_settings, until="duplicates")
    with start_cluster() as nodes:
        nodes.add_worker(cpus=1, gpus=0)
        gpu_nodes = [nodes.add_worker(cpus=0, gpus=1) for _ in range(2)]
        options = ["train.workers=2", "train.checkpoint_seconds=0", "--until=train"]
        command = [*WEBLY, "run", table_job, *remote_settings, *options]
        driver = subprocess.Popen(command, env=nodes.env | {"RAY_ADDRESS": nodes.gcs})
        wait_until(lambda: driver.poll() is not None or any("snapshot" in key for key in s3.keys("out/checkpoints/")))
        assert all(projects.find_ray_processes("TrainWorker", node.pid) for node in gpu_nodes)
        kill_node(gpu_nodes[0])
        assert not s3.keys("out/models/")
        assert driver.wait() == 0
        actor_classes = [actor["class_name"] for actor in nodes.list_entities("actors")]
        reading_nodes = {
            task["node_id"] for task in nodes.list_entities("tasks") if task["name"].startswith("ReadFeatures")
        }
        cpu_nodes = {node["node_id"] for node in nodes.list_entities("nodes") if "CPU" in node["resources_total"]}
    assert actor_classes.count("TrainController") == 1 and actor_classes.count("RayTrainWorker") == 3
    assert reading_nodes - {None} == cpu_nodes
    assert not any(key.endswith("state.safetensors") for key in s3.keys("out/checkpoints/"))
    pipeline.run(table_job, *settings, until="train")
    scores = [export_table(table_job, "scores", *overrides)["score"] for overrides in (remote_settings, settings)]
    np.testing.assert_allclose(*scores, atol=0.01)
