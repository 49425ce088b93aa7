"""An object that the tasks on every node can call, hosted by a Ray actor on the driver's node."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class _ActorProxy:
    """Forwards each method call to an actor, and waits for the result."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        import ray

        if name.startswith("_"):  # unpickling looks up such names before `_actor` is set
            raise AttributeError(name)
        return lambda *arguments: ray.get(getattr(self._actor, name).remote(*arguments))


@contextlib.contextmanager
def host_object(object_type: type, *arguments: Any) -> Iterator[Any]:
    """Yield a picklable proxy of `object_type(*arguments)`. The driver's node is the one that cannot be lost."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(object_type).options(num_cpus=0, scheduling_strategy=strategy).remote(*arguments)
    try:
        yield _ActorProxy(actor)
    finally:
        ray.kill(actor)
