"""The objects that Ray Train's controller and dataset manager unpickle.

This module imports neither PyTorch nor Polars, which would add seconds to the start of each of those processes.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, DataIterator, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata
from ray.train import BackendConfig, Checkpoint, DataConfig, UserCallback
from ray.train.backend import Backend
from ray.util.queue import Queue

PARTITION_KEY = "webly.partition"  # in a dataset's context: the arguments of its `ReadPlanner`


def _create_read_task(read_batch: Callable[[], pa.RecordBatch]) -> ReadTask:
    return ReadTask(lambda: [pa.Table.from_batches([read_batch()])], BlockMetadata(None, None, None, None))


class FeaturesDatasource(Datasource):
    """The reads of a `ReadPlanner`: all of them, or those of the partition that the dataset's context names."""

    def __init__(self, plan_reads: Callable[..., list[Callable[[], pa.RecordBatch]]]) -> None:
        super().__init__()
        self._planner_ref = ray.put(plan_reads)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: DataContext | None = None
    ) -> list[ReadTask]:
        partition = (data_context and data_context.get_config(PARTITION_KEY)) or (0, 1, None)
        return [_create_read_task(read_batch) for read_batch in ray.get(self._planner_ref)(*partition)]


class PartitionedDataConfig(DataConfig):
    """Gives each worker its own execution of the dataset, in which it selects its partition with `PARTITION_KEY`.

    Ray's default split drops rows to equalize the workers, and assigns rows to other workers in each pass.
    """

    def configure(self, datasets: dict[str, Dataset], world_size: int, **_: Any) -> list[dict[str, DataIterator]]:
        def create_iterator(dataset: Dataset, rank: int) -> DataIterator:
            dataset = Dataset.copy(dataset)
            dataset.set_name(f"rank_{rank}")  # executions of the same name would cancel each other's resource requests
            return dataset.iterator()

        return [{name: create_iterator(data, rank) for name, data in datasets.items()} for rank in range(world_size)]


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True  # which NCCL needs for transfers within a node


class DeferredTorchConfig(BackendConfig):
    """Leaves the process group to the workers. `TorchConfig` would open a rendezvous server on every interface."""

    backend = "deferred"
    backend_cls = _SharedGpusBackend


class ProgressCallback(UserCallback):
    """Forwards the reported progress from Ray Train's controller to the driver."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None) -> None:
        if "progress" in metrics[0]:
            self._queue.put(metrics[0]["progress"])
