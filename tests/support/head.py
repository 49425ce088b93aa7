"""Run a head node on loopback, with the Jobs API and no CPUs. Print its addresses, and exit when stdin closes."""

import json
import socket
import sys
from unittest import mock

from pipeline.runtime import connection
from pipeline.runtime.settings import Resources

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
health_check_config = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
options = {"include_dashboard": True, "dashboard_port": port, "num_cpus": 0, "_system_config": health_check_config}
with mock.patch.object(connection, "_token", sys.argv[1]), connection.start_private_ray(Resources(), **options):
    import ray

    # As `ray start` does. Without it a job may join the Ray of the `cluster` fixture.
    address = ray.get_runtime_context().gcs_address
    node = ray._private.worker._global_node
    ray._private.utils.write_ray_address(address, node.get_temp_dir_path())
    print(json.dumps({"gcs": address, "jobs": f"http://127.0.0.1:{port}"}), flush=True)
    sys.stdin.read()
