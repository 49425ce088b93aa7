"""Run Ray's autoscaler with local nodes on loopback. Print its addresses, and exit when stdin closes."""

import json
import socket
import subprocess
import sys
import tempfile
from unittest import mock

from ray.cluster_utils import AutoscalingCluster


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


gcs = find_free_port()
dashboard = find_free_port()
directory = tempfile.TemporaryDirectory(dir="/tmp")
store_options = {"object_store_memory": 200_000_000}
groups = {
    "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0},
    "cpu": {"resources": {"CPU": 1} | store_options, "max_workers": 2},
    "spare": {"resources": {"CPU": 0, "spare": 1} | store_options, "max_workers": 1},
    "gpu": {"resources": {"CPU": 1, "GPU": 1} | store_options, "max_workers": 2},
}
provider = {"type": "external", "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"}
provider |= {"use_node_id_as_ip": True, "gcs_address": f"127.0.0.1:{gcs}"}
provider |= {"disable_node_updaters": True, "disable_launch_config_check": True, "launch_multiple": True}
config = {"cluster_name": "test", "provider": provider, "head_node_type": "ray.head.default", "max_workers": 5}
config["available_node_types"] = {name: group | {"node_config": {}, "min_workers": 0} for name, group in groups.items()}
config |= {
    "idle_timeout_minutes": 0.15,
    "upscaling_speed": 1.0,
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
}
for commands in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
    config[f"{commands}_commands"] = []
check_call = subprocess.check_call


def start_isolated_ray(command, **options):
    """Replace `check_call`, with which AutoscalingCluster would stop every local Ray and bind the default ports."""
    if command[1] == "start":
        port_options = [f"--port={gcs}", f"--dashboard-port={dashboard}", "--dashboard-agent-listen-port=0"]
        port_options += ["--min-worker-port=0", "--max-worker-port=0", f"--ray-client-server-port={find_free_port()}"]
        check_call([*command, *port_options, f"--temp-dir={directory.name}"], stdout=sys.stderr, **options)


# Ray's wheel lacks the example configuration, which `_generate_config` and the built-in provider type both read.
with (
    mock.patch.object(AutoscalingCluster, "_generate_config", return_value=config),
    mock.patch.object(subprocess, "check_call", start_isolated_ray),
):
    health_check_config = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": 4,
    }
    AutoscalingCluster({"CPU": 0} | store_options, {}, autoscaler_v2=sys.argv[1] == "2").start(
        health_check_config, {"RAY_TMPDIR": directory.name}
    )
print(json.dumps({"gcs": f"127.0.0.1:{gcs}", "jobs": f"http://127.0.0.1:{dashboard}"}), flush=True)
sys.stdin.read()
