"""A script that `submit` runs on a cluster before the job, to describe each node. It needs only Ray, on any Python."""

import importlib.metadata
import json
import os
import platform
import sys

OUTPUT_PREFIX = "webly-probe "


def describe_node(paths: list[str]) -> dict[str, object]:
    """Return the `missing_paths`, the `python` version, and the versions of the installed `packages`."""
    distributions = reversed(list(importlib.metadata.distributions()))  # the first on the path takes precedence
    return {
        "missing_paths": [path for path in paths if not os.path.exists(path)],
        "python": platform.python_version(),
        "packages": {package.metadata["Name"].lower().replace("_", "-"): package.version for package in distributions},
    }


def main() -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    with open(sys.argv[1]) as file:
        paths = json.load(file)
    ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False)
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in ray.nodes() if node["Alive"]]
    task = ray.remote(describe_node)
    descriptions = ray.get([task.options(num_cpus=0, scheduling_strategy=node).remote(paths) for node in nodes])
    print(OUTPUT_PREFIX + json.dumps(descriptions))


if __name__ == "__main__":
    main()
