"""Building and consuming Ray datasets of Arrow tables."""

import pickle
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.errors import WeblyError

MAX_BLOCK_BYTES = 32 << 20  # Every block costs the driver milliseconds, and an actor passes on only complete ones.


@dataclass(frozen=True)
class ActorPool:
    """One operator of a dataset, whose actors each hold expensive state such as a network."""

    operator: type  # An instance maps a table to tables.
    arguments: tuple  # of the operator's constructor
    initial_size: int
    max_size: int  # The pool grows while it is the bottleneck, which makes an autoscaler add nodes.
    cpus_per_actor: float
    gpus_per_actor: float = 0
    batch_size: int | None = None  # rows per call; None passes each block as it is


class ItemMapper:
    """Applies a function to pickled items, each of which describes a task such as a shard to write."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __call__(self, batch: pa.Table) -> pa.Table:
        results = [pickle.dumps(self._function(pickle.loads(item)), protocol=5) for item in batch["item"].to_pylist()]
        return pa.table({"index": batch["index"], "result": pa.array(results, pa.large_binary())})


def pack_items(items: Iterable[tuple[int, Any]]) -> list[pa.Table]:
    """Return one block for `ItemMapper` per (index, item)."""
    return [
        pa.table({"index": [index], "item": pa.array([pickle.dumps(item, protocol=5)], pa.large_binary())})
        for index, item in items
    ]


def unpack_results(batches: Iterable[pa.Table]) -> Iterator[tuple[int, Any]]:
    """Yield the (index, result) pairs in the batches from `ItemMapper`."""
    for batch in batches:
        yield from ((row["index"], pickle.loads(row["result"])) for row in batch.to_pylist())


def _create_dataset(blocks: list[pa.Table]) -> Any:
    import ray.data

    dataset = ray.data.from_blocks(blocks)  # `from_arrow` would wait for a free CPU, which a trainer may hold.
    dataset.context.raise_original_map_exception = True
    dataset.context.execution_no_progress_timeout_s = -1  # One task may fit a model for hours.
    return dataset


def _iterate_batches(dataset: Any) -> Generator[pa.Table]:
    """Yield the dataset's blocks as they arrive. Errors for the user are raised without Ray's traceback."""
    import ray

    try:
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, WeblyError | OSError):
            raise error.cause from None
        raise


def map_with_tasks(blocks: list[pa.Table], mapper: ItemMapper, task_count: int, cpus: int) -> Generator[pa.Table]:
    """Yield `mapper` of each block, in any order, from up to `task_count` concurrent tasks with `cpus` each."""
    import ray.data

    def map_items(batch: pa.Table) -> pa.Table:
        return mapper(batch)

    dataset = _create_dataset(blocks)
    dataset.context.op_resource_reservation_enabled = False
    compute = ray.data.TaskPoolStrategy(size=min(task_count, len(blocks)))
    return _iterate_batches(
        dataset.map_batches(map_items, batch_size=None, batch_format="pyarrow", compute=compute, num_cpus=cpus)
    )


def map_with_actors(blocks: list[pa.Table], pools: Sequence[ActorPool], is_autoscaling: bool) -> Generator[pa.Table]:
    """Yield the last pool's tables, in any order.

    Ray restarts a lost node's actors once there is room. Without an autoscaler there may never be, so the stream then
    raises one of Ray's errors instead.
    """
    import ray.data

    dataset = _create_dataset(blocks)
    dataset.context.target_max_block_size = MAX_BLOCK_BYTES
    for pool in pools:
        compute = ray.data.ActorPoolStrategy(
            min_size=1, max_size=pool.max_size, initial_size=pool.initial_size, max_tasks_in_flight_per_actor=2
        )
        # Ray deprecates extra actor options, but has no named parameter for `max_restarts` yet.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            dataset = dataset.map_batches(
                pool.operator,
                fn_constructor_args=pool.arguments,
                batch_size=pool.batch_size,
                batch_format="pyarrow",
                compute=compute,
                num_cpus=pool.cpus_per_actor,
                num_gpus=pool.gpus_per_actor,
                max_restarts=-1 if is_autoscaling else 0,
            )
    return _iterate_batches(dataset)
