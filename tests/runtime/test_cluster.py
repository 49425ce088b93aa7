"""A real cluster of several nodes on loopback, and the files in cluster/."""

import json
import subprocess
from importlib import resources

import jsonschema
import kubernetes_validate
import polars as pl
import pytest
import yaml

import pipeline
from pipeline.apps.commands import submit
from pipeline.apps.commands.submit import get_pinned_requirements
from pipeline.runtime import probe
from tests.support import projects
from tests.support.nodes import kill_node, start_cluster
from tests.support.projects import ROOT, WEBLY, run_webly, wait_until


@pytest.fixture(scope="module")
def nodes():
    with start_cluster() as cluster:
        cluster.workers = [cluster.add_worker(), cluster.add_worker()]
        yield cluster


def test_a_wrong_token_is_named_and_the_exit_status_is_propagated(nodes, tmp_path):
    job = projects.create_table_project(tmp_path, projects.generate_items(20))
    refused = run_webly("submit", job, "--address", nodes.address, env=nodes.env | {"RAY_AUTH_TOKEN": "wrong"})
    assert refused.returncode == 2 and "RAY_AUTH_TOKEN" in refused.stderr
    missing_input = run_webly("submit", job, "table=/nowhere/items.parquet", "--address", nodes.address, env=nodes.env)
    assert missing_input.returncode == 2 and "cannot see 'table: /nowhere/items.parquet'" in missing_input.stderr
    failed = run_webly("submit", job, "--until=nothing", "--address", nodes.address, env=nodes.env)
    assert failed.returncode == 2 and "there is no stage 'nothing'" in failed.stdout


def test_no_wait_prints_the_id_and_commands_that_ray_runs(nodes, tmp_path):
    items = projects.generate_items(20).with_columns(pl.col("look") / pl.Series([0.0, 1.0] * 10))
    job = projects.create_table_project(tmp_path, items)
    environment = {name: value for name, value in nodes.env.items() if name != "RAY_AUTH_MODE"}
    environment["RAY_ADDRESS"] = f"{nodes.address}/another-cluster"
    submitted = run_webly("submit", job, "--until=features", "--no-wait", "--address", nodes.address, env=environment)
    [job_id] = submitted.stdout.split()
    log, status, stop = (
        subprocess.check_output(line.partition(":")[2], shell=True, env=environment, text=True)
        for line in submitted.stderr.splitlines()[-3:]
    )
    assert "error: 10 of 20 videos failed" in log and "exit code 1" in status and job_id in stop


def test_plain_ray_job_submit_runs_the_entry_script(nodes, tmp_path):
    job = projects.create_table_project(tmp_path, projects.generate_items(20))
    entry = ["python", ROOT / "jobs/webly_job.py", "run", job, "--until", "labels"]
    subprocess.run(["ray", "job", "submit", "--address", nodes.address, "--", *entry], env=nodes.env, check=True)
    assert len(projects.export_table(job, "labels")) >= 20

    entry[3] = job.name
    command = ["ray", "job", "submit", "--address", nodes.address, "--working-dir", tmp_path, "--", *entry]
    refused = subprocess.run(command, env=nodes.env, capture_output=True, text=True)
    assert refused.returncode and "which Ray deletes" in refused.stdout


def test_a_node_with_another_python_is_refused_and_an_old_package_is_unmet():
    node = probe.describe_node([])
    submit.check_python_versions([node])
    assert submit.list_unmet_requirements([node]) == []
    with pytest.raises(pipeline.InputError, match="runs Python 3.12.3"):
        submit.check_python_versions([node, node | {"python": "3.12.3"}])
    [unmet] = submit.list_unmet_requirements([node, node | {"packages": node["packages"] | {"polars": "1.0.0"}}])
    assert unmet.startswith("polars>=")


@pytest.mark.timeout(900)
def test_a_job_survives_losing_a_node_in_extraction(nodes, s3, video_job, tmp_path):
    job = projects.create_video_project(tmp_path / "job")
    s3.upload(job.parent / "videos", "videos")
    (job.parent / "slow").touch()
    settings = ["features.text=false"]
    remote = [*settings, f"videos={s3.uri('videos')}", f"output={s3.uri('out')}"]
    submitted = subprocess.Popen([*WEBLY, "submit", job, *remote, "--address", nodes.address], env=nodes.env)

    def wait_for_host_node(title):
        return wait_until(lambda: [node for node in nodes.workers if projects.find_ray_processes(title, node.pid)])[0]

    def has_stored_key(prefix, suffix):
        assert submitted.poll() is None
        return any(key.endswith(suffix) for key in s3.keys(prefix))

    wait_until(lambda: has_stored_key("out/features/rgb", ".parquet"))
    kill_node(wait_for_host_node("Encode"))
    (job.parent / "slow").unlink()
    assert submitted.wait() == 0

    result = pipeline.run(job, *remote)
    assert not projects.get_computed_counts(result) and projects.get_stage_counts(result, "features.rgb") == (0, 36, 0)
    assert result["metrics"]["map"] == pytest.approx(pipeline.run(video_job, *settings)["metrics"]["map"], abs=0.01)
    projects.assert_tables_close(
        projects.export_table(job, "features", *remote), projects.export_table(video_job, "features", *settings)
    )

    actors = nodes.list_entities("actors")
    for kind, on_gpus in {"(DecodeActor)": False, "(EncodeActor)": True, "TrainWorker": True}.items():
        requested = [actor["required_resources"] for actor in actors if kind in actor["class_name"]]
        assert requested and all(any(name.startswith("GPU") for name in names) == on_gpus for names in requested), kind


def test_gpus_that_a_cluster_cannot_get_are_named(cluster, table_job, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster["RAY_ADDRESS"])
    monkeypatch.setattr("pipeline.runtime.autoscaler._RESPONSE_TIMEOUT_SECONDS", 1)
    with pytest.raises(pipeline.WeblyError, match="resources.gpus is 2, but the cluster cannot get a GPU"):
        pipeline.run(table_job, "resources.gpus=2", force="train")


def test_install_pins_what_is_installed_here():
    pinned = set(get_pinned_requirements().values())
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    assert {line for line in constraints if not line.startswith(("#", "ray"))} <= pinned


def test_the_launcher_file_matches_the_ray_schema_and_requires_authentication():
    config = yaml.safe_load((ROOT / "cluster/launcher.yaml").read_text())
    jsonschema.validate(config, json.loads(resources.files("ray.autoscaler").joinpath("ray-schema.json").read_text()))
    assert "RAY_AUTH_MODE=token" in " ".join(config["docker"]["run_options"])
    image = (ROOT / "cluster/Dockerfile").read_text()
    assert "HOME=/home/ray" in image and "NVIDIA_VISIBLE_DEVICES=all" in image
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


@pytest.mark.parametrize("file_name", ["rayjob.yaml", "raycronjob.yaml"])
def test_the_rayjob_matches_the_kubernetes_schema_and_the_autoscaler_parses_it(file_name):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    account, job = yaml.safe_load_all((ROOT / "cluster" / file_name).read_text())
    spec = job["spec"].get("jobTemplate", job["spec"])["rayClusterSpec"]
    kubernetes_validate.validate(account, "1.32", strict=True)
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"]
        kubernetes_validate.validate(pod, "1.32", strict=True)
        assert pod["spec"].get("serviceAccountName") == account["metadata"]["name"]
    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "webly", "namespace": "default"}, "spec": spec}
    )
    groups = config["available_node_types"]
    assert "GPU" not in groups["decode"]["resources"] and not groups["gpu"]["resources"].get("CPU")
    assert groups["gpu"]["resources"]["GPU"] and groups["gpu"]["min_workers"] < groups["gpu"]["max_workers"]
    assert spec["authOptions"] == {"mode": "token"} and spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text()
