"""The private Ray's sockets and processes, and the installed wheel."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import threading
import uuid

import psutil
import pytest

from pipeline.runtime import connection
from pipeline.runtime.datasets import ActorPool, ItemMapper, pack_items
from pipeline.runtime.executor import Executor
from pipeline.runtime.settings import Resources
from pipeline.stages.features.extracted import MAX_IN_PROCESS_VIDEOS
from tests.support import projects
from tests.support.projects import ROOT, WEBLY, wait_until

RAY_VIDEO_COUNT = MAX_IN_PROCESS_VIDEOS + 2  # enough that extraction uses Ray
RGB_ONLY = ("features.audio=false", "features.text=false")


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class MonitoredCommand:
    """A command and every process that inherits its environment, including those that are reparented."""

    def __init__(self, command, **options):
        self.tag = uuid.uuid4().hex
        self.listening = set()
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "NCCL_"))
        }
        self.process = subprocess.Popen(
            command, env=environment | {"AA_TAG": self.tag}, stderr=subprocess.PIPE, text=True, **options
        )
        self.descendants = set()

    def list_processes(self):
        with contextlib.suppress(psutil.Error):
            self.descendants |= set(psutil.Process(self.process.pid).children(recursive=True))
        processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (
                    process in self.descendants or process.environ().get("AA_TAG") == self.tag
                ) and process.status() != "zombie":
                    processes.append(process)
        return processes

    def wait_for_exit(self):
        while self.process.poll() is None:
            self.list_processes()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)
        wait_until(lambda: not self.list_processes(), timeout=3)
        return self.process.returncode, self.process.stderr.read()


@pytest.fixture(scope="module")
def installed_webly(tmp_path_factory):
    """Return the wheel's `webly`, in an environment that shares the dependencies but cannot import the checkout."""
    directory = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", directory, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "env"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "env/bin/python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, *directory.glob("*.whl")], check=True)
    (next(directory.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "env/bin/webly"


@pytest.mark.timeout(1200)  # under strace, Ray starts many times slower on a busy machine
def test_an_installed_run_stays_on_loopback_prints_no_ray_logs_and_leaves_no_process(installed_webly, tmp_path):
    job = projects.create_video_project(tmp_path, RAY_VIDEO_COUNT)
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect", "-o", trace]
    with (tmp_path / "result").open("w") as result:
        command = [*strace, installed_webly, "run", job, *RGB_ONLY, "train.workers=2", "--json"]
        status, stderr = MonitoredCommand(command, stdout=result, cwd=tmp_path).wait_for_exit()
    progress_or_column_note = re.compile(r"[a-z. ]+: \d+/\d+|note: [\w. ]+: used ")
    assert status == 0 and not [line for line in stderr.splitlines() if not progress_or_column_note.match(line)]
    assert json.loads((tmp_path / "result").read_text())["stages"]["train"]["computed"] == 1
    calls = re.findall(r'(bind|connect)\(\d+, \{sa_family=AF_INET6?, \w+=htons\((\d+)\).*?"(.+?)"', trace.read_text())
    # Binding port 0 without listening is how Ray looks for a free port.
    assert calls and not {call for call in calls if not is_loopback(call[2]) and call[:2] != ("bind", "0")}
    subprocess.run([installed_webly, "report", job, *RGB_ONLY], check=True, cwd=tmp_path)


def test_an_error_leaves_no_process(tmp_path):
    job = projects.create_video_project(tmp_path, RAY_VIDEO_COUNT)
    status, stderr = MonitoredCommand(
        [*WEBLY, "run", job, "features.rgb=no_such_module:load", *RGB_ONLY]
    ).wait_for_exit()
    assert status == 2 and stderr.startswith("error: The encoder 'no_such_module:load' could not be loaded")


def test_partially_read_streams_stop_before_ray_shuts_down():
    def list_streaming_threads():
        return [thread for thread in threading.enumerate() if re.search("Executor-|iter_threaded", thread.name)]

    with contextlib.ExitStack() as outer, contextlib.ExitStack() as lifetime:
        outer.enter_context(connection.connect_to_ray(Resources()))  # outlives the executor
        executor = Executor(Resources(), lifetime)
        mapped = executor.map_items(str, range(500), use_ray=True)
        next(mapped)
        pooled = executor.map_with_actors(pack_items(enumerate(range(500))), [ActorPool(ItemMapper, (str,), 1, 1, 0)])
        next(pooled)
        assert list_streaming_threads()
        lifetime.close()
        wait_until(lambda: not list_streaming_threads(), timeout=1)


def test_ray_listens_on_loopback_requires_a_token_and_ends_with_ctrl_c(tmp_path):
    job = projects.create_video_project(tmp_path, RAY_VIDEO_COUNT)
    (tmp_path / "slow").touch()
    run = MonitoredCommand([*WEBLY, "run", job, *RGB_ONLY], start_new_session=True)
    wait_until(lambda: (tmp_path / "rgb.log").exists() and (tmp_path / "rgb.log").read_text())
    processes = {process.pid: process for process in run.list_processes()}
    listening = [
        listener for listener in psutil.net_connections() if listener.pid in processes and listener.status == "LISTEN"
    ]
    assert listening and all(is_loopback(listener.laddr.ip) for listener in listening)

    import grpc

    for port in {listener.laddr.port for listener in listening if processes[listener.pid].name() == "gcs_server"}:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=10)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

    os.killpg(run.process.pid, signal.SIGINT)
    status, stderr = run.wait_for_exit()
    assert status == 130 and "Traceback" not in stderr
    assert not list(tmp_path.glob("out/leases/*"))
