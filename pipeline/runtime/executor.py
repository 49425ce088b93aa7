"""Mapping a function over items, with Ray Data, or in this process if that is faster than starting Ray."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from pipeline.errors import WeblyError
from pipeline.runtime import connection, datasets, shared_object
from pipeline.runtime.capacity import Capacity, measure_capacity
from pipeline.runtime.datasets import ActorPool, ItemMapper
from pipeline.runtime.settings import Resources

_ITEMS_PER_NEW_CPU = 50  # An item takes seconds, whereas a node takes minutes to start.
_ITEMS_PER_NEW_GPU = 200
_MAX_RETRIES = 5  # consecutive ones that complete nothing

_log = logging.getLogger(__name__)


def _get_device_type() -> str:
    from pipeline.runtime.device import get_device

    return get_device().type


class Executor:
    """`acquire_capacity`, and every map that uses Ray, connects to Ray. Closing `exit_stack` disconnects.

    `exit_stack` closes each dataset's iterator first. A traceback could otherwise keep it alive, and its threads would
    then crash the process or start another Ray.
    """

    def __init__(self, resources: Resources, exit_stack: contextlib.ExitStack) -> None:
        self.resources = resources
        self.exit_stack = exit_stack
        self._may_use_gpus = resources.gpus != 0
        self._is_connected = False
        self._is_autoscaling = False
        self._has_probed_gpu = False

    def _connect_to_ray(self) -> None:
        if self._is_connected:
            return
        if connection.is_submitted():
            # A node that shares this disk unpacks the job's directory again, and MKL aborts in a deleted directory.
            self.exit_stack.enter_context(contextlib.chdir("/"))
        self.exit_stack.enter_context(connection.connect_to_ray(self.resources))
        connection.configure_ray_data(self.resources)
        if connection.get_cluster_address():
            from pipeline.runtime import autoscaler, ray_private

            self.exit_stack.enter_context(autoscaler.warn_about_pending_requests())
            self._is_autoscaling = ray_private.get_autoscaler_status().is_autoscaling
            if self._is_autoscaling:
                self.exit_stack.enter_context(ray_private.disable_spare_requests())
        self._is_connected = True

    def _wait_for_resources(self, needs_cpu: bool, use_gpu: bool) -> None:
        from pipeline.runtime import autoscaler

        is_gpu_required = bool(self.resources.gpus and connection.get_cluster_address())
        needs_gpu = use_gpu and (self._is_autoscaling or is_gpu_required)
        failures = autoscaler.wait_for_resources({"CPU": int(needs_cpu), "GPU": int(needs_gpu)})
        if "CPU" in failures:
            raise WeblyError(f"The job needs a CPU, and the cluster cannot get one: {failures['CPU']}.")
        if "GPU" in failures:
            problem = f"the cluster cannot get a GPU: {failures['GPU']}"
            if is_gpu_required:
                raise WeblyError(f"resources.gpus is {self.resources.gpus}, but {problem}. To use CPUs, set it to 0.")
            _log.warning("Networks and trainers run on CPUs, since %s.", problem)
            self._may_use_gpus = False

    def _probe_gpu(self) -> None:
        """Run a kernel on one of the cluster's GPUs, which detects an outdated driver before any work is sent."""
        import ray

        self._has_probed_gpu = True
        try:
            if ray.get(ray.remote(_get_device_type).options(num_cpus=0, num_gpus=0.1).remote()) == "cpu":
                _log.warning("The cluster's GPU nodes have no physical GPU. Their work runs on their CPUs.")
        except WeblyError as error:
            cause = getattr(error, "cause", error)  # Ray's wrapper adds a traceback to the message.
            if self.resources.gpus:
                raise WeblyError(f"{cause}. Repair that node, or set resources.gpus=0.") from None
            _log.warning("%s. Networks and trainers run on CPUs.", cause)
            self._may_use_gpus = False

    def acquire_capacity(self, needs_cpu: bool = True, use_gpu: bool = False) -> Capacity:
        """Return the capacity once the cluster has a CPU if `needs_cpu`, and a GPU if `use_gpu` and it can get one."""
        self._connect_to_ray()
        self._wait_for_resources(needs_cpu, use_gpu and self._may_use_gpus)
        capacity = measure_capacity(self.resources, self._is_autoscaling, use_gpu and self._may_use_gpus)
        if not capacity.gpus and not needs_cpu:
            return self.acquire_capacity()
        if capacity.gpus and not self._has_probed_gpu:
            self._probe_gpu()
            return self.acquire_capacity(needs_cpu, use_gpu)
        _log.info("Ray has %s", capacity)
        return capacity

    def count_cores(self) -> int:
        """Return the number of cores that the job has now: the cluster's once it is connected, else this machine's."""
        if self._is_connected and connection.get_cluster_address():
            return measure_capacity(self.resources, self._is_autoscaling, use_gpu=False).cpus
        core_count = os.process_cpu_count() or 1
        return min(self.resources.cpus or core_count, core_count)

    def should_run_in_process(self, is_small: bool) -> bool:
        """Return whether to run a network in this process. That suits small work, except on a cluster's head."""
        return is_small and not connection.get_cluster_address()

    def map_with_actors(self, blocks: list[pa.Table], pools: Sequence[ActorPool]) -> Iterator[pa.Table]:
        """Yield the last pool's tables. Size `pools` by `acquire_capacity`, and call this in `retry_on_worker_loss`."""
        self._connect_to_ray()
        batches = datasets.map_with_actors(blocks, pools, self._is_autoscaling)
        return self.exit_stack.enter_context(contextlib.closing(batches))

    def share_object(self, object_type: type, *arguments: Any) -> contextlib.AbstractContextManager[Any]:
        """Yield a proxy of `object_type(*arguments)`, whose methods the functions that are mapped on Ray can call."""
        self._connect_to_ray()
        return shared_object.host_object(object_type, *arguments)

    def _map_with_tasks(
        self, function: Callable[[Any], Any], blocks: list[pa.Table], cpus: int, max_task_count: int | None = None
    ) -> Iterator[pa.Table]:
        capacity = self.acquire_capacity()
        cpus = min(cpus, capacity.node_cpus)
        task_count = max(capacity.limit_cpus(len(blocks) / _ITEMS_PER_NEW_CPU) // cpus, 1)
        # Ray Data takes 0.1 s to notice that a task has ended, so extra tasks are queued in Ray's scheduler. They would
        # exceed a CPU limit, and would make an autoscaler add nodes.
        if not self.resources.cpus and not self._is_autoscaling:
            task_count *= 4
        task_count = min(task_count, max_task_count or task_count)
        batches = datasets.map_with_tasks(blocks, ItemMapper(function), task_count, cpus)
        return self.exit_stack.enter_context(contextlib.closing(batches))

    def retry_on_worker_loss[Result](
        self, process_pending: Callable[[], Iterator[Result]], count_pending: Callable[[], int]
    ) -> Iterator[Result]:
        """Yield from `process_pending` until `count_pending` is 0. Each call plans for the nodes that remain."""
        from ray.exceptions import ActorUnschedulableError, ObjectLostError, OutOfMemoryError, RayActorError

        retry_count = 0
        while pending_count := count_pending():
            try:
                yield from process_pending()
            except (RayActorError, ActorUnschedulableError, ObjectLostError, OutOfMemoryError) as error:
                _log.info("A worker was lost: %s", error)
            retry_count = retry_count + 1 if count_pending() == pending_count else 0
            if retry_count == _MAX_RETRIES:
                raise WeblyError(
                    f"Workers died in {_MAX_RETRIES} consecutive attempts. Completed shards are kept; "
                    "run again with --verbose."
                )

    def map_on_device[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], in_process: bool, cpus: int = 1
    ) -> Iterator[Result]:
        """Like `map_items`, for a `function` that uses `get_device`. Without GPUs, each task reserves up to `cpus`."""
        if not items:
            return
        if self.should_run_in_process(in_process):
            from pipeline.runtime.device import limit_torch_resources

            for item in items:
                with limit_torch_resources(self.resources):
                    result = function(item)
                yield result
            return
        pending_items = dict(enumerate(items))

        def process_pending() -> Iterator[Result]:
            capacity = self.acquire_capacity(needs_cpu=False, use_gpu=True)
            blocks = datasets.pack_items(pending_items.items())
            if capacity.gpus:  # Actors load a network once, whereas Ray ends a GPU task's process after each call.
                max_size = min(2 * capacity.limit_gpus(len(blocks) / _ITEMS_PER_NEW_GPU), len(blocks))
                pool = ActorPool(
                    ItemMapper, (function,), min(2 * capacity.gpus, max_size), max_size, 0, 0.5, batch_size=1
                )
                batches = self.map_with_actors(blocks, [pool])
            else:
                batches = self._map_with_tasks(function, blocks, cpus)
            for index, result in datasets.unpack_results(batches):
                if index in pending_items:
                    del pending_items[index]
                    yield result

        yield from self.retry_on_worker_loss(process_pending, lambda: len(pending_items))

    def map_items[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        use_ray: bool,
        cpus: int = 1,
        max_task_count: int | None = None,
    ) -> Iterator[Result]:
        """Yield `function` of each item, in any order. With `use_ray`, each task reserves up to `cpus`."""
        if not use_ray or not items:
            yield from map(function, items)
            return
        batches = self._map_with_tasks(function, datasets.pack_items(enumerate(items)), cpus, max_task_count)
        yield from (result for _, result in datasets.unpack_results(batches))
