"""A real cluster of several nodes on loopback."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import sysconfig
import tempfile
import types

import psutil

from pipeline.runtime import connection
from tests.support import projects
from tests.support.projects import ROOT, wait_until


def kill_node(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process] if process.poll() is None else []:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.wait()


@contextlib.contextmanager
def start_cluster():
    """Yield a head node without CPUs. `add_worker` starts a node, which may declare a GPU that it does not have."""
    token = secrets.token_hex(32)
    with connection.create_bootstrap_home() as home, contextlib.ExitStack() as stack:
        env = os.environ | connection.get_private_environment(token) | {"HOME": home}
        env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        head = subprocess.Popen([sys.executable, ROOT / "tests/support/head.py", token], env=env, **pipes)
        stack.callback(head.communicate, timeout=60)
        addresses = json.loads(head.stdout.readline())

        def list_entities(kind):
            return projects.list_cluster_state(addresses["jobs"], token, kind)

        def add_worker(cpus=1, gpus=1):
            node_count = len(list_entities("nodes"))
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            arguments = [addresses["gcs"], directory, str(cpus), str(gpus)]
            worker = subprocess.Popen([sys.executable, ROOT / "tests/support/worker.py", *arguments], env=env)
            stack.callback(kill_node, worker)
            wait_until(lambda: len(list_entities("nodes")) > node_count)
            return worker

        yield types.SimpleNamespace(
            address=addresses["jobs"], gcs=addresses["gcs"], env=env, add_worker=add_worker, list_entities=list_entities
        )
