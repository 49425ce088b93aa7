"""The cluster resources that a job may use, now and after autoscaling."""

import math
from dataclasses import dataclass

from pipeline.runtime.settings import Resources


@dataclass(frozen=True)
class Capacity:
    """Every count is limited by the job's `resources`."""

    cpus: int  # currently in the cluster
    gpus: int  # currently in the cluster, or 0 for work that may not use any
    node_count: int
    node_cpus: int  # of the smallest node
    memory_per_cpu: float  # bytes
    max_cpus: float  # to which the job may scale the cluster
    max_gpus: float

    def limit_cpus(self, useful_count: float) -> int:
        """Return the current CPU count, raised to `useful_count` if the cluster may grow that far."""
        return int(min(max(self.cpus, math.ceil(useful_count)), self.max_cpus))

    def limit_gpus(self, useful_count: float) -> int:
        return int(min(max(self.gpus, math.ceil(useful_count)), self.max_gpus))


def measure_capacity(resources: Resources, is_autoscaling: bool, use_gpu: bool) -> Capacity:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpu_nodes = [node for node in nodes if node.get("CPU")]
    cpu_limit = resources.cpus or math.inf
    gpu_limit = math.inf if resources.gpus is None else resources.gpus
    cpus = max(int(min(sum(node["CPU"] for node in cpu_nodes), cpu_limit)), 1)
    gpus = int(min(sum(node.get("GPU", 0) for node in nodes), gpu_limit)) if use_gpu else 0
    return Capacity(
        cpus=cpus,
        gpus=gpus,
        node_count=max(len(cpu_nodes), 1),
        node_cpus=max(min([cpus, *(int(node["CPU"]) for node in cpu_nodes)]), 1),
        memory_per_cpu=min((node.get("memory", 0) / node["CPU"] for node in cpu_nodes), default=4e9),
        max_cpus=cpu_limit if is_autoscaling else cpus,
        max_gpus=gpu_limit if is_autoscaling and gpus else gpus,
    )
