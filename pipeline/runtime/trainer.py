"""Training on the workers of a Ray Train `TorchTrainer`, which read a Ray dataset."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator

import ray
from ray.train import CheckpointConfig, FailureConfig, Result, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue

from pipeline.errors import WeblyError
from pipeline.runtime import autoscaler
from pipeline.runtime.capacity import Capacity
from pipeline.runtime.executor import Executor
from pipeline.runtime.session import MAX_READER_COUNT, ReadPlanner, TrainingRun
from pipeline.runtime.train_config import (
    DeferredTorchConfig,
    FeaturesDatasource,
    PartitionedDataConfig,
    ProgressCallback,
)
from pipeline.runtime.train_worker import DATASET_NAME, NODE_ID_LABEL, TrainLoop
from pipeline.storage import files

_VIDEOS_PER_WORKER = 250_000  # with fewer, synchronizing gradients costs more than another worker gains
_BYTES_PER_READER = 1e9  # a reader process takes about as long to start as to read this much
_MAX_GPU_WORKER_THREADS = 8
_MAX_WORKER_FAILURES = 3
_MAX_START_FAILURES = 60  # at the timeout below, enough for a new node to boot
_RAY_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",  # the controller takes one report per interval
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",  # the elastic policy counts a lost node for up to this long
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process whose warnings nothing here reads
}

_log = logging.getLogger(__name__)


def _grow_cluster(executor: Executor, worker_count: int) -> Capacity:
    """Return the cluster's capacity, once its autoscaler has added what it can for `worker_count` workers."""
    cluster = executor.acquire_capacity(needs_cpu=False, use_gpu=True)
    if cluster.gpus:
        autoscaler.wait_for_resources({"GPU": min(worker_count, cluster.limit_gpus(worker_count))})
    else:
        autoscaler.wait_for_resources({"CPU": cluster.limit_cpus(worker_count * cluster.node_cpus)})
    return executor.acquire_capacity(needs_cpu=False, use_gpu=True)


def _plan_scaling(cluster: Capacity, worker_count: int, may_share_nodes: bool) -> tuple[ScalingConfig, int]:
    """Return the scaling of up to `worker_count` workers, and the maximum thread count of each."""
    if cluster.gpus:
        worker_count = min(worker_count, cluster.gpus)
        thread_count = int(max(min(cluster.max_cpus / worker_count, _MAX_GPU_WORKER_THREADS), 1))
        resources = {"CPU": 0.0, "GPU": 1.0}
    else:
        worker_count = worker_count if may_share_nodes else min(worker_count, cluster.node_count, cluster.cpus)
        thread_count = max(min(cluster.cpus // worker_count, cluster.node_cpus), 1)
        cpus = min(thread_count, cluster.cpus / worker_count) / 2  # so that they fit whatever the nodes' sizes
        resources = {"CPU": cpus if cpus < 1 else int(cpus)}
    scaling = ScalingConfig(
        num_workers=(1, worker_count) if worker_count > 1 else 1,
        use_gpu=bool(cluster.gpus),
        resources_per_worker=resources,
        placement_strategy="PACK" if cluster.gpus else "SPREAD",
    )
    return scaling, thread_count


def _create_dataset(plan_reads: ReadPlanner, reader_count: int, reader_cpus: int) -> ray.data.Dataset:
    dataset = ray.data.read_datasource(
        FeaturesDatasource(plan_reads),
        num_cpus=reader_cpus,
        compute=ray.data.TaskPoolStrategy(size=reader_count),
        override_num_blocks=1,  # a minimum: Ray Data would otherwise split the reads' blocks
    )
    dataset.context.target_max_block_size = None
    dataset.context.execution_options.preserve_order = True
    return dataset


def _create_run_config(checkpoint_directory: str, progress_queue: Queue) -> RunConfig:
    filesystem, path = files.resolve_filesystem(checkpoint_directory)
    try:
        Result.from_path(path, filesystem)
    except OSError:
        raise
    except Exception:  # of a private type, if the index is absent or damaged
        files.delete_tree(checkpoint_directory)  # Ray Train cannot start from an index that a kill has truncated
    return RunConfig(
        name=os.path.basename(path),
        storage_path=os.path.dirname(path),
        storage_filesystem=filesystem,
        failure_config=FailureConfig(_MAX_WORKER_FAILURES, controller_failure_limit=_MAX_START_FAILURES),
        checkpoint_config=CheckpointConfig(num_to_keep=1),
        callbacks=[ProgressCallback(progress_queue)],
    )


@contextlib.contextmanager
def _forward_progress(on_progress: Callable[[float], None]) -> Iterator[Queue]:
    """Yield a queue whose items a thread passes to `on_progress`."""
    driver_node = {NODE_ID_LABEL: ray.get_runtime_context().get_node_id()}
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": driver_node})

    def forward_items() -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # the queue is killed after a failure
            while (fraction := queue.get()) is not None:
                on_progress(fraction)

    thread = threading.Thread(target=forward_items, daemon=True)
    thread.start()
    try:
        yield queue
        queue.put(None)
        thread.join()
    finally:
        queue.shutdown(force=True)
        thread.join()


def _fit_trainer(trainer: TorchTrainer) -> None:
    """Ray Train's SIGINT handler aborts the run, exits, and stays installed. This undoes the last two."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit()
    except SystemExit:
        raise KeyboardInterrupt from None
    except ray.train.TrainingFailedError as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise WeblyError(f"Training failed: {cause}") from error
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


def train_on_ray(
    run: TrainingRun, executor: Executor, requested_count: int | None, on_progress: Callable[[float], None]
) -> None:
    """After a failure, Ray Train restarts as many workers as still fit from the latest checkpoint."""
    for name, value in _RAY_TRAIN_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    worker_count = requested_count or max(run.video_count // _VIDEOS_PER_WORKER, 1)
    cluster = _grow_cluster(executor, worker_count)
    scaling, thread_count = _plan_scaling(cluster, worker_count, may_share_nodes=bool(requested_count))
    if scaling.max_workers < (requested_count or 0):
        message = "Training has %d of the %d workers, since there are no more GPUs."
        _log.warning(message, scaling.max_workers, requested_count)
    useful_reader_count = int(run.feature_bytes / scaling.max_workers / _BYTES_PER_READER)
    reader_count = max(min(useful_reader_count, thread_count, MAX_READER_COUNT), 1)
    may_add_cpus = reader_count > 1 and cluster.max_cpus > cluster.cpus
    # A local reader reserves no CPU, so it cannot wait for one that a trainer holds.
    reads_locally = not (cluster.gpus and ("CPU" in ray.cluster_resources() or may_add_cpus))
    with _forward_progress(on_progress) as progress_queue:
        trainer = TorchTrainer(
            TrainLoop(run.run_worker, run.feature_bytes, thread_count, reads_locally).run_on_worker,
            torch_config=DeferredTorchConfig(),
            scaling_config=scaling,
            run_config=_create_run_config(run.checkpoint_directory, progress_queue),
            datasets={DATASET_NAME: _create_dataset(run.plan_reads, reader_count, 0 if reads_locally else 1)},
            dataset_config=PartitionedDataConfig(datasets_to_split=[]),
        )
        _fit_trainer(trainer)
