import compileall
import os
import shutil
import socket
import subprocess
import sys
import types

import psutil
import pytest

import pipeline
from pipeline.runtime import connection
from pipeline.runtime.settings import Resources
from tests.support import projects

# With these variables, no S3 client queries the instance metadata service for a region or credentials.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "testing-key",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
os.environ.pop("RAY_ADDRESS", None)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # concurrent tests share the cores, which spinning threads would waste
# At the default niceness of 15, concurrent tests starve Ray workers into timeouts.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"  # enough for a slow mirror; weeks overflow transformers' own downloads

SLOW_PATHS = ("tests/test_benchmarks.py", "tests/runtime/", "tests/stages/")


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, every command, decoder and Ray worker would compile the package again.
    compileall.compile_dir(projects.ROOT / "pipeline", quiet=2)
    config.option.loadscopereorder = False  # pytest-xdist would sort the files by their number of tests


def pytest_collection_modifyitems(items):
    """Schedule the slow files first, so that the parallel workers finish at about the same time."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_PATHS))


@pytest.fixture(scope="session")
def shared():
    directory = projects.ROOT.parent / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the data sets and reference values in ../shared")
    return directory


@pytest.fixture(scope="session")
def cluster():
    """Start one private Ray for all tests, and yield the environment in which a `webly` command joins it."""
    with connection.connect_to_ray(Resources(cpus=2)):
        import ray

        yield os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}


def _run_project(job):
    return types.SimpleNamespace(job=job, directory=job.parent, result=pipeline.run(job))


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Return a finished job of video files. A test that changes any file uses `video_job`, which is a copy."""
    project = _run_project(projects.create_video_project(tmp_path_factory.mktemp("videos") / "my project"))
    project.encoded = projects.pop_encoded_counts(project.directory)
    return project


@pytest.fixture
def video_job(videos, tmp_path):
    return shutil.copytree(videos.directory, tmp_path / "copy", ignore=shutil.ignore_patterns("*.log")) / "job.yaml"


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Return a finished job of a feature table. A test that changes any file uses `table_job`, which is a copy."""
    return _run_project(projects.create_table_project(tmp_path_factory.mktemp("table"), projects.generate_items(400)))


@pytest.fixture
def table_job(table, tmp_path):
    return shutil.copytree(table.directory, tmp_path / "copy") / "job.yaml"


@pytest.fixture
def no_retained_models(monkeypatch):
    """Make `clean` remove a model as soon as another replaces it, which otherwise takes four more runs."""
    monkeypatch.setattr("pipeline.apps.commands.clean.list_retained_models", lambda publication, records: [])


@pytest.fixture
def s3(caplog):
    """Yield a client of a local S3 server with one bucket. The server logs each request."""
    import boto3
    from moto.server import ThreadedMotoServer

    caplog.set_level("INFO", "werkzeug")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "{}:{}".format(*server.get_host_and_port())
    client = boto3.client("s3", endpoint_url=f"http://{address}")
    bucket = f"bucket-{address.rpartition(':')[2]}"
    client.create_bucket(Bucket=bucket)

    def upload_directory(directory, prefix):
        for path in directory.iterdir():
            client.upload_file(str(path), bucket, f"{prefix}/{path.name}")

    yield types.SimpleNamespace(
        uri=lambda path: f"s3://{bucket}/{path}?endpoint_override={address}&scheme=http&region=us-east-1",
        upload=upload_directory,
        freeze=lambda key: client.put_object(Bucket=bucket, Key=key, Body=b"x" * 99, StorageClass="GLACIER"),
        keys=lambda prefix: [
            item["Key"] for item in client.list_objects(Bucket=bucket, Prefix=prefix).get("Contents", [])
        ],
        read=lambda key: client.get_object(Bucket=bucket, Key=key)["Body"].read(),
    )
    server.stop()


@pytest.fixture
def gcs():
    """Yield a URI on a local GCS emulator. With anonymous access, the client requests no credentials."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket", "--in-memory", "--quiet"]
    server = subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", "start", *options])
    projects.wait_until(lambda: any(item.status == "LISTEN" for item in psutil.Process(server.pid).net_connections()))
    yield f"gs://anonymous@bucket/out?endpoint_override=127.0.0.1:{port}&scheme=http&retry_limit_seconds=2"
    server.kill()
