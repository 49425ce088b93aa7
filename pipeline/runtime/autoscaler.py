"""Requesting resources from a cluster's autoscaler, and reporting the requests that it cannot meet.

Ray has no API for the size to which a cluster can grow, so the job makes a request and polls the autoscaler's status.
"""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator

import ray

from pipeline.runtime.ray_private import AutoscalerStatus, get_autoscaler_status

_RESPONSE_TIMEOUT_SECONDS = 60.0  # for the autoscaler to start launching a node
_LAUNCH_FAILURE_TIMEOUT_SECONDS = 180.0  # for launches that keep failing, as under a quota
_BOOT_TIMEOUT_SECONDS = 1200.0  # for a machine to boot and pull a large image
_WARNING_DELAY_SECONDS = 45.0

_log = logging.getLogger(__name__)


def _get_failure_reason(resource: str, status: AutoscalerStatus, total_seconds: float, idle_seconds: float) -> str:
    """Return why waiting for `resource` should stop, or "". `idle_seconds` have passed since a node was launching."""
    is_infeasible = any(resource in request for request in status.infeasible_requests)
    if status.is_autoscaling and not status.is_launching and is_infeasible:
        return "its autoscaler has no node group that can provide one"
    if status.failure and total_seconds > _LAUNCH_FAILURE_TIMEOUT_SECONDS:
        return f"its nodes fail to launch: {status.failure}"
    if total_seconds > _BOOT_TIMEOUT_SECONDS:
        return f"no such node has started within {_BOOT_TIMEOUT_SECONDS / 60:.0f} minutes"
    return "no node that has one is running or starting" if idle_seconds > _RESPONSE_TIMEOUT_SECONDS else ""


def wait_for_resources(counts: dict[str, int]) -> dict[str, str]:
    """Wait until the cluster has these `counts` of CPU or GPU. Return the reason for each that it cannot provide."""

    def list_missing() -> list[str]:
        return [resource for resource, count in counts.items() if ray.cluster_resources().get(resource, 0) < count]

    # Each unit has its own placement group, because an autoscaler launches nothing for a partly infeasible group.
    groups = [ray.util.placement_group([{name: 1}]) for name in list_missing() for _ in range(counts[name])]
    start_time = last_launch_time = time.monotonic()
    failures: dict[str, str] = {}
    try:
        while pending := [resource for resource in list_missing() if resource not in failures]:
            time.sleep(0.5)
            status = get_autoscaler_status()
            now = time.monotonic()
            if status.is_launching:
                last_launch_time = now
            for resource in pending:
                if reason := _get_failure_reason(resource, status, now - start_time, now - last_launch_time):
                    failures[resource] = reason
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)
    return failures


def _log_pending_requests(requests: list[dict[str, float]], status: AutoscalerStatus) -> None:
    shapes = Counter(" and ".join(f"{amount:g} {name}" for name, amount in request.items()) for request in requests)
    summary = ", ".join(f"{count} of {shape}" for shape, count in shapes.items())
    reason = "Nodes are starting" if status.is_launching else "The cluster has no free capacity, and is not growing"
    reason += f", and a launch failed: {status.failure}" if status.failure else ""
    _log.warning("Pending resource requests: %s. %s.", summary, reason)


@contextlib.contextmanager
def warn_about_pending_requests() -> Iterator[None]:
    """Log one warning for each combination of resources whose requests stay pending."""
    stop_event = threading.Event()

    def poll_status() -> None:
        start_times: dict[tuple, float] = {}  # by the names of the requested resources
        reported = set()
        while not stop_event.wait(5):
            status = get_autoscaler_status()
            now = time.monotonic()
            # A cluster of fixed size always has pending requests.
            requests = status.pending_requests if status.is_autoscaling else status.infeasible_requests
            start_times = {names: start_times.get(names, now) for names in map(tuple, requests)}
            for names, start_time in start_times.items():
                if now - start_time > _WARNING_DELAY_SECONDS and (names, status.is_launching) not in reported:
                    reported.add((names, status.is_launching))
                    _log_pending_requests([request for request in requests if tuple(request) == names], status)

    thread = threading.Thread(target=poll_status, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
