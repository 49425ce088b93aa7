"""A worker of Ray Train: its process group, its partition of the dataset, and its checkpoints."""

import contextlib
import os
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pyarrow as pa
import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero

from pipeline.runtime.device import get_device
from pipeline.runtime.session import WorkerSession
from pipeline.runtime.train_config import PARTITION_KEY
from pipeline.storage.state import load_state, save_state

DATASET_NAME = "train"
NODE_ID_LABEL = "ray.io/node-id"
_MIN_CACHE_BYTES = 2e9
_CACHE_MEMORY_FRACTION = 0.25  # of a node's memory, for all its workers
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def _create_rendezvous_url() -> str:
    """PyTorch's rendezvous server listens on every interface, so workers on loopback use a file."""
    address = ray.util.get_node_ip_address()
    if address.startswith("127."):
        return f"file://{os.path.join(tempfile.gettempdir(), f'webly-{uuid.uuid4().hex}')}"
    is_ipv6 = ":" in address
    with socket.create_server((address, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        return f"tcp://{f'[{address}]' if is_ipv6 else address}:{probe.getsockname()[1]}"


@contextlib.contextmanager
def _join_process_group(rank: int, world_size: int, device: torch.device) -> Iterator[None]:
    if world_size > 1:
        url = broadcast_from_rank_zero(_create_rendezvous_url() if rank == 0 else None)
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, url, _COLLECTIVE_TIMEOUT, world_size, rank)
    yield
    if world_size > 1:
        torch.distributed.destroy_process_group()


def _load_checkpoint() -> dict[str, Any] | None:
    if not (checkpoint := ray.train.get_checkpoint()):
        return None
    with checkpoint.as_directory() as directory:
        return load_state(directory)


def _report_checkpoint(state: dict[str, Any]) -> None:
    if ray.train.get_context().get_world_rank() > 0:  # the state is equal on all workers
        ray.train.report({})
        return
    with tempfile.TemporaryDirectory(prefix="webly-checkpoint-") as directory:
        save_state(directory, state)
        ray.train.report({}, ray.train.Checkpoint.from_directory(directory))


@dataclass(frozen=True)
class TrainLoop:
    run_worker: Callable[[WorkerSession], None]
    feature_bytes: int
    max_thread_count: int
    reads_locally: bool  # whether the read tasks run on the worker's own node

    def run_on_worker(self) -> None:
        context = ray.train.get_context()
        rank = context.get_world_rank()
        world_size = context.get_world_size()
        node_id = ray.get_runtime_context().get_node_id()
        [node] = (node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
        node_fraction = 1 / context.get_local_world_size()
        cpu_count = node["CPU"] * node_fraction if "CPU" in node else self.max_thread_count
        torch.set_num_threads(max(min(int(cpu_count), self.max_thread_count), 1))
        cache_bytes = max(node.get("memory", 0) * node_fraction * _CACHE_MEMORY_FRACTION, _MIN_CACHE_BYTES)
        use_cache = self.feature_bytes / world_size < cache_bytes
        iterator = ray.train.get_dataset_shard(DATASET_NAME)
        if self.reads_locally:
            iterator.get_context().execution_options.label_selector = {NODE_ID_LABEL: node_id}

        def read_batches(pass_number: int | None) -> Iterator[pa.RecordBatch]:
            iterator.get_context().set_config(PARTITION_KEY, (rank, world_size, pass_number))
            for table in iterator.iter_batches(batch_size=None, batch_format="pyarrow"):
                for batch in table.to_batches():
                    # A cached view would pin its block in the object store.
                    yield batch.copy_to(pa.default_cpu_memory_manager()) if use_cache else batch

        device = get_device()
        session = WorkerSession(
            rank=rank,
            world_size=world_size,
            device=device,
            read_batches=read_batches,
            use_cache=use_cache,
            restored_state=_load_checkpoint(),
            save_checkpoint=_report_checkpoint,
            report_progress=lambda fraction: ray.train.report({"progress": fraction}),
        )
        with _join_process_group(rank, world_size, device):
            self.run_worker(session)
