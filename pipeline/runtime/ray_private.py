"""Every use of Ray's private names. Tested on Ray 2.61, and pyproject.toml allows no other."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ray


@contextlib.contextmanager
def _patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def restrict_to_loopback() -> contextlib.AbstractContextManager[None]:
    """Disable cluster mode. Ray reads the equivalent variable on import, which may have happened already."""
    return _patch_attribute(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)


def use_any_agent_port() -> contextlib.AbstractContextManager[None]:
    """Give Ray's agent a free port. A cluster on the same machine needs the default port for submitted jobs."""
    parameters = ray._private.parameter
    return _patch_attribute(
        parameters, "RayParams", functools.partial(parameters.RayParams, dashboard_agent_listen_port=0)
    )


def get_temp_directory_option(directory: str) -> dict[str, str]:
    """Return the `ray.init` argument that sets the directory of Ray's sockets and logs."""
    return {"_temp_dir": directory}


def is_worker() -> bool:
    """Return whether this process runs tasks or an actor. Any thread may call this."""
    return ray._private.worker.global_worker.mode == ray.WORKER_MODE


@dataclass(frozen=True)
class AutoscalerStatus:
    is_autoscaling: bool  # whether an autoscaler can add nodes
    is_launching: bool  # whether it is adding nodes now
    failure: str  # the reason for its last failed launch, or ""
    pending_requests: list[dict[str, float]]  # for which no node has free capacity
    infeasible_requests: list[dict[str, float]]  # which the autoscaler cannot meet


def _list_bundles(requests: Iterable[Any], gang_requests: Iterable[Any]) -> list[dict[str, float]]:
    requests = [*requests, *(request for gang in gang_requests for request in gang.requests)]
    return [dict(sorted(request.resources_bundle.items())) for request in requests]


def _get_v1_status(client: Any, pending: list[dict[str, float]]) -> AutoscalerStatus:
    status = client.internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), namespace=None)
    report = json.loads(status or "{}").get("autoscaler_report", {})
    records = report.get("node_availability_summary", {}).get("node_availabilities", {}).values()
    failures = [entry["unavailable_node_information"]["description"] for entry in records if not entry["is_available"]]
    is_fixed = any(name.startswith("node_") for name in report.get("active_nodes", ()))  # a node outside any group
    is_launching = bool(report.get("pending_nodes") or any(report.get("pending_launches", {}).values()))
    return AutoscalerStatus(not is_fixed, is_launching, next(iter(failures), ""), pending, [])


def get_autoscaler_status() -> AutoscalerStatus:
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    client = ray._private.worker.global_worker.gcs_client
    reply = GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=60))
    cluster = reply.cluster_resource_state
    state = reply.autoscaling_state
    requests = (entry.request for entry in cluster.pending_resource_requests for _ in range(min(entry.count, 999)))
    pending = _list_bundles(requests, cluster.pending_gang_resource_requests)
    if not is_autoscaler_v2():
        return _get_v1_status(client, pending)
    return AutoscalerStatus(
        is_autoscaling=any(node.instance_id for node in cluster.node_states),
        is_launching=bool(state.pending_instance_requests or state.pending_instances),
        failure=next((request.reason for request in state.failed_instance_requests), ""),
        pending_requests=pending,
        infeasible_requests=_list_bundles(state.infeasible_resource_requests, state.infeasible_gang_resource_requests),
    )


def disable_spare_requests() -> contextlib.AbstractContextManager[None]:
    """Stop Ray Data from requesting a spare actor beyond a busy pool's maximum size, which starts an unused node."""
    from ray.data._internal.cluster_autoscaler import rate_based_cluster_autoscaler

    return _patch_attribute(rate_based_cluster_autoscaler, "select_over_utilized_shapes", lambda *_: [])
