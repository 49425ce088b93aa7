"""Run a worker node that joins the head at `argv[1]`. `ray start` cannot start one that listens only on loopback."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict.fromkeys(["min_worker_port", "max_worker_port", "node_manager_port", "dashboard_agent_listen_port"], 0)
resources = {"num_cpus": int(sys.argv[3]), "num_gpus": int(sys.argv[4]), "object_store_memory": 200_000_000}
# Nodes that shared a directory would unpack a job's code over one another's.
addresses = {"gcs_address": sys.argv[1], "node_ip_address": "127.0.0.1", "temp_dir": sys.argv[2]}
node = Node(RayParams(**addresses, **resources, **ports))
signal.pause()
