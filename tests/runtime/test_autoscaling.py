"""Submitted jobs under Ray's real autoscaler, from a head without CPUs and groups at zero."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import sysconfig
import types

import psutil
import pytest

import pipeline
from pipeline.runtime import connection
from pipeline.runtime.capacity import Capacity
from pipeline.stages.features.extracted import size_pools
from tests.support import projects
from tests.support.projects import ROOT, WEBLY, run_webly, wait_until

# A second job, which briefly needs an additional node.
SPARE_NODE_JOB = """
import ray, sys
ray.init(sys.argv[1])
ray.get(ray.remote(lambda: 0).options(num_cpus=0, resources={"spare": 1}).remote())
"""


def find_cluster_processes(token):
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            processes += [process] * (process.environ().get("AA_CLUSTER") == token)
    return processes


@pytest.fixture(scope="module")
def autoscaled_cluster():
    """Yield a cluster. WEBLY_TEST_AUTOSCALER=1 selects autoscaler v1; KubeRay and the launcher use v2."""
    token = secrets.token_hex(32)
    with connection.create_bootstrap_home() as home:
        env = os.environ | connection.get_private_environment(token) | {"HOME": home}
        env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
        command = [sys.executable, ROOT / "tests/support/autoscaled.py", os.environ.get("WEBLY_TEST_AUTOSCALER", "2")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        head = subprocess.Popen(command, env=env | {"AA_CLUSTER": token}, **pipes)
        try:
            addresses = json.loads(head.stdout.readline())
            address = addresses["jobs"]

            def list_node_ids(group, state="ALIVE"):
                all_nodes = projects.list_cluster_state(address, token, "nodes")
                workers = [n for n in all_nodes if n["state"] == state and not n["is_head_node"]]
                return [n["node_id"] for n in workers if ("GPU" in n["resources_total"]) == (group == "gpu")]

            yield types.SimpleNamespace(
                address=address, gcs=addresses["gcs"], env=env, token=token, list_node_ids=list_node_ids
            )
        finally:
            for process in find_cluster_processes(token):
                with contextlib.suppress(psutil.Error):
                    process.terminate() if process.pid == head.pid else process.kill()
            head.wait()


def test_with_gpus_0_no_gpu_node_starts(autoscaled_cluster, tmp_path):
    job = projects.create_video_project(tmp_path, 12)
    settings = ["features.text=false", "features.audio=false", "resources.gpus=0"]
    process = run_webly("submit", job, *settings, "--address", autoscaled_cluster.address, env=autoscaled_cluster.env)
    assert process.returncode == 0, process.stdout
    assert not autoscaled_cluster.list_node_ids("gpu") + autoscaled_cluster.list_node_ids("gpu", "DEAD")
    assert autoscaled_cluster.list_node_ids("cpu") + autoscaled_cluster.list_node_ids("cpu", "DEAD")


def test_a_job_starts_a_gpu_node_survives_a_scale_down_and_releases_its_nodes(autoscaled_cluster, video_job, tmp_path):
    job = projects.create_video_project(tmp_path / "job")
    (job.parent / "blocked").touch()
    settings = ["features.text=false", "features.audio=false", "shard_size=36"]
    submitted = subprocess.Popen(
        [*WEBLY, "submit", job, *settings, "--address", autoscaled_cluster.address], env=autoscaled_cluster.env
    )
    log = job.parent / "rgb.log"
    wait_until(lambda: submitted.poll() is not None or (log.exists() and log.read_text()))
    before = len(autoscaled_cluster.list_node_ids("cpu", "DEAD"))
    subprocess.run(
        [sys.executable, "-c", SPARE_NODE_JOB, autoscaled_cluster.gcs], env=autoscaled_cluster.env, check=True
    )
    wait_until(lambda: len(autoscaled_cluster.list_node_ids("cpu", "DEAD")) > before)
    assert not list(job.parent.glob("out/features/rgb/*/*.parquet"))  # the scale-down happened during a shard
    (job.parent / "blocked").unlink()
    assert submitted.wait() == 0
    assert projects.pop_encoded_counts(job.parent)["rgb"] == 36
    assert pipeline.run(job, *settings)["metrics"]["map"] == pytest.approx(
        pipeline.run(video_job, *settings)["metrics"]["map"], abs=0.01
    )

    wait_until(
        lambda: not autoscaled_cluster.list_node_ids("gpu") + autoscaled_cluster.list_node_ids("cpu"), timeout=90
    )
    # A slow machine releases the first GPU node between extraction and training, and a second one starts.
    gpu_nodes = set(autoscaled_cluster.list_node_ids("gpu", "DEAD"))
    actors = projects.list_cluster_state(autoscaled_cluster.address, autoscaled_cluster.token, "actors")
    job_id = max(actor["job_id"] for actor in actors if "TrainWorker" in actor["class_name"])
    actors = [actor for actor in actors if actor["job_id"] == job_id]
    for kind in ("(ItemMapper)", "(EncodeActor)", "TrainWorker"):
        hosts = {actor["node_id"] for actor in actors if kind in actor["class_name"]}
        assert hosts and hosts <= gpu_nodes, kind


@pytest.mark.parametrize(("videos", "cpus", "gpus"), [(1000, 16, 1), (20_000, 200, 8), (6_000_000, 256, 8)])
def test_pools_start_at_the_current_capacity_and_may_grow_with_the_work_up_to_the_cap(videos, cpus, gpus):
    cluster = Capacity(cpus=16, gpus=1, node_count=1, node_cpus=16, memory_per_cpu=3e9, max_cpus=256, max_gpus=8)
    decoders, encoders, _ = size_pools(cluster, videos)
    assert decoders.initial_size * decoders.cpus_per_actor == 16
    assert (encoders.initial_size * encoders.gpus_per_actor, encoders.cpus_per_actor) == (1, 0)
    assert decoders.max_size * decoders.cpus_per_actor == cpus
    assert encoders.max_size * encoders.gpus_per_actor == gpus
