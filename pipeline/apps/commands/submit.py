"""Runs a job on a Ray cluster, through the Jobs API."""

import contextlib
import importlib.metadata
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import pipeline
from pipeline.config.document import JobLike, list_locations, read_document
from pipeline.config.loading import load_job
from pipeline.errors import InputError, format_truncated_list
from pipeline.runtime.submission import JobClient
from pipeline.storage import files

# Only the driver reads these tables, so they can be uploaded with the job.
_DRIVER_TABLES = ("concepts", "metadata", "labels", "truth", "reviewed", "splits", "vocabulary", "youtube_ids", "urls")
_MAX_UPLOAD_BYTES = 80e6  # Ray's limit for a working directory is 100 MB


def _list_requirements() -> list[Requirement]:
    """Return webly's declared dependencies, without those of its extras."""
    return [Requirement(text) for text in importlib.metadata.requires("webly") or [] if "extra ==" not in text]


def get_pinned_requirements() -> dict[str, str]:
    """Return the dependencies by name, pinned to the installed versions, without Ray, which the cluster has."""
    requirements = [requirement for requirement in _list_requirements() if requirement.name != "ray"]
    for requirement in requirements:
        requirement.specifier = SpecifierSet(f"=={importlib.metadata.version(requirement.name).partition('+')[0]}")
    return {requirement.name: str(requirement) for requirement in requirements}


def check_python_versions(nodes: list[dict[str, Any]]) -> None:
    """Raise if a node's Python is one that webly does not support, since Ray cannot install another."""
    supported = SpecifierSet(importlib.metadata.metadata("webly")["Requires-Python"])
    for node in nodes:
        if not supported.contains(node["python"], prereleases=True):
            raise InputError(
                f"The cluster runs Python {node['python']}, and webly requires {supported}. "
                "Start it from an image with that Python, such as cluster/Dockerfile's."
            )


def list_unmet_requirements(nodes: list[dict[str, Any]]) -> list[str]:
    """Return webly's requirements that some node does not have, or has in a version that webly does not support."""

    def is_met(requirement: Requirement, node: dict[str, Any]) -> bool:
        version = node["packages"].get(canonicalize_name(requirement.name))
        return version is not None and requirement.specifier.contains(version, prereleases=True)

    requirements = _list_requirements()
    return [str(requirement) for requirement in requirements if not all(is_met(requirement, node) for node in nodes)]


def copy_packages(directory: Path) -> None:
    """Copy the source of the `pipeline` and `webly` packages into `directory`."""
    ignore = shutil.ignore_patterns("__pycache__", "_project")  # the wheel's data files; see webly/cluster.py
    for name in ("pipeline", "webly"):
        shutil.copytree(Path(pipeline.__file__).parents[1] / name, directory / name, ignore=ignore)


def _write_working_directory(document: dict[str, Any], directory: Path, job_file_name: str) -> dict[str, str]:
    """Write the code, the job file and its small tables. Return the job's other local paths, by job key."""
    copy_packages(directory)
    remaining_bytes = _MAX_UPLOAD_BYTES
    for key, location in list_locations(document).items():
        if key in _DRIVER_TABLES and os.path.isfile(location) and os.path.getsize(location) < remaining_bytes:
            remaining_bytes -= os.path.getsize(location)
            document[key] = f"inputs/{key}/{os.path.basename(location)}"
            (directory / document[key]).parent.mkdir(parents=True)
            shutil.copyfile(location, directory / document[key])
    (directory / job_file_name).write_text(yaml.safe_dump(document, sort_keys=False))
    return {key: location for key, location in list_locations(document).items() if not files.is_uri(location)}


@contextlib.contextmanager
def _create_probe_paths(local_paths: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield, by job key, a path that exists on a node only if the node shares that location with this machine."""
    with contextlib.ExitStack() as stack:
        paths = {}
        for key, location in local_paths.items():
            if key.endswith("output"):  # results would be lost in a node-local directory of the same name
                os.makedirs(location, exist_ok=True)
                paths[key] = stack.enter_context(tempfile.NamedTemporaryFile(dir=location, prefix=".probe-")).name
            else:
                path = re.sub(r"(?<=\.py):\w+$", "", location)
                paths[key] = files.find_root(path) if re.search(r"[*?\[]", path) else path
        yield paths


def _print_message(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def submit(
    job: JobLike,
    *overrides: str,
    address: str,
    until: str | None = None,
    force: Iterable[str] = (),
    retry_failed: bool = False,
    wait: bool = True,
    install: bool | None = None,
) -> dict[str, Any]:
    """Submit the job, or resume it. Return the Ray job's `id`, and with `wait` its exit `status`."""
    settings = load_job(job, overrides, with_output=False)  # only the cluster has to reach the output
    job_file_name = os.path.basename(settings.job_file or "job.yaml")
    cluster = JobClient(address)
    with tempfile.TemporaryDirectory() as directory:
        local_paths = _write_working_directory(read_document(job, overrides), Path(directory), job_file_name)
        with _create_probe_paths(local_paths) as probe_paths:
            nodes = cluster.describe_nodes(list(probe_paths.values()))
        check_python_versions(nodes)
        missing_paths = {path for node in nodes for path in node["missing_paths"]}
        if unreachable := [f"{key}: {local_paths[key]}" for key, path in probe_paths.items() if path in missing_paths]:
            paths = format_truncated_list(unreachable)
            raise InputError(f"The cluster cannot see {paths}. Use s3:// or gs:// URIs, or a shared file system.")
        if unmet := list_unmet_requirements(nodes):
            _print_message(f"A node of the cluster lacks {format_truncated_list(unmet)}.")
        packages = []
        if install or (install is None and unmet):
            _print_message("Ray installs the dependencies first, which takes minutes. A prebuilt image avoids that.")
            packages = list(get_pinned_requirements().values())
        command = ["python", "-m", "pipeline", "run", f"./{job_file_name}", *(f"--force={stage}" for stage in force)]
        command += [f"--until={until}"] if until else []
        command += ["--retry-failed"] if retry_failed else []
        job_id = cluster.submit_job(command, directory, packages)
    _print_message(f"Submitted {job_id}. It keeps running if this command exits.")
    for purpose, ray_command in cluster.format_job_commands(job_id).items():
        _print_message(f"  {purpose + ':':<16}{ray_command}")
    return {"id": job_id, "status": cluster.wait_for_job(job_id, show_log=True)[0] if wait else None}
