"""Starting a private Ray instance on this machine, or connecting to an existing cluster."""

import contextlib
import logging
import math
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from pipeline.errors import VERBOSE_ENV_VAR
from pipeline.runtime.settings import Resources

_MAX_OBJECT_STORE_BYTES = 2 << 30  # Every stage streams, so more space would only hold queued blocks.
_QUIET = {"TOKENIZERS_PARALLELISM": "false", "RAY_DISABLE_IMPORT_WARNING": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_HIDE_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}  # from workers that request none, including custom encoders
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}  # At Ray's default of 15, any other process starves the workers.
# At Ray's default of 1 s, each streamed training pass starts its reader processes again, at seconds each.
_KEEP_IDLE_WORKERS = {"RAY_idle_worker_killing_time_threshold_ms": "60000"}
_token = secrets.token_hex(32)  # one per process, because Ray caches the first token that it reads


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def override_environment(**variables: str | None) -> Iterator[None]:
    """Set environment variables temporarily. None unsets a variable."""
    original = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(original)


def get_private_environment(token: str) -> dict[str, str]:
    """Return the variables that make Ray listen only on loopback, require `token`, and send no usage statistics."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@contextlib.contextmanager
def create_bootstrap_home() -> Iterator[str]:
    """Yield a home directory whose bootstrap config stops Ray from querying the cloud metadata addresses."""
    with tempfile.TemporaryDirectory(prefix="webly-home-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield home


def _init_ray(**options: Any) -> None:
    import ray

    if os.environ.get(VERBOSE_ENV_VAR):
        ray.init(**options)
        return
    # Ray's native code reads its log level from the environment, and logs that level to file descriptor 2.
    with override_environment(RAY_BACKEND_LOG_LEVEL="fatal"), open(os.devnull, "w") as devnull:
        stderr = os.dup(2)
        os.dup2(devnull.fileno(), 2)
        try:
            ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


@contextlib.contextmanager
def start_private_ray(resources: Resources, **options: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        variables = _QUIET | _NORMAL_PRIORITY | _KEEP_IDLE_WORKERS | get_private_environment(_token)
        stack.enter_context(override_environment(**variables))
        from pipeline.runtime import ray_private

        stack.enter_context(ray_private.restrict_to_loopback())
        home = stack.enter_context(create_bootstrap_home())
        temp_directory = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # Its socket paths must be short.
        if not os.environ.get(VERBOSE_ENV_VAR):
            stack.callback(shutil.rmtree, temp_directory, ignore_errors=True)
        stack.callback(_stop_ray, set(psutil.Process().children(recursive=True)))
        worker_variables = {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with override_environment(HOME=home), ray_private.use_any_agent_port():
            cpus = min(resources.cpus, os.cpu_count() or 1) if resources.cpus else None
            _init_ray(
                address="local",
                object_store_memory=min(_MAX_OBJECT_STORE_BYTES, psutil.virtual_memory().total // 8),
                runtime_env={"env_vars": worker_variables | _HIDE_GPUS},
                **ray_private.get_temp_directory_option(temp_directory),
                **{"num_cpus": cpus, "include_dashboard": False} | options,
            )
        yield


def _stop_ray(other_processes: set[psutil.Process]) -> None:
    import ray

    ray_processes = set(psutil.Process().children(recursive=True)) - other_processes
    try:
        ray.shutdown()
    finally:  # A worker that is running native code survives the shutdown.
        for process in ray_processes:
            with contextlib.suppress(psutil.Error):
                process.kill()


def get_cluster_address() -> str | None:
    """Return the cluster in RAY_ADDRESS, which a Ray job sets. An HTTP address is only for `ray job submit`."""
    address = os.environ.get("RAY_ADDRESS", "local")
    return None if address == "local" or address.startswith("http") else address


def is_submitted() -> bool:
    """Return whether this process is the driver of a Ray job."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def is_in_job_cache(location: str) -> bool:
    """Return whether a path lies in the temporary copy that Ray makes of a submitted job's working directory."""
    return is_submitted() and "/runtime_resources/working_dir_files/" in location


@contextlib.contextmanager
def connect_to_ray(resources: Resources) -> Iterator[None]:
    """Use the caller's Ray connection, or else the cluster at RAY_ADDRESS, or else a private Ray instance."""
    with contextlib.ExitStack() as stack:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            if address := get_cluster_address():
                _init_ray(address=address, runtime_env={"env_vars": _HIDE_GPUS})
                stack.callback(sys.modules["ray"].shutdown)
            else:
                stack.enter_context(start_private_ray(resources))
        yield


def configure_ray_data(resources: Resources) -> None:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    limits = context.execution_options.resource_limits.copy(
        cpu=resources.cpus or math.inf, gpu=resources.gpus or math.inf
    )
    context.execution_options.resource_limits = limits
    for name in ("ray", "ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.INFO if os.environ.get(VERBOSE_ENV_VAR) else logging.CRITICAL)
