"""A training worker's interface to its runtime, which is either Ray Train or this process."""

import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from pipeline.runtime.device import get_device, limit_torch_resources
from pipeline.runtime.settings import Resources
from pipeline.storage.state import load_state, save_state

MAX_READER_COUNT = 8  # per worker

# Given a rank, the world size and a pass number (None for the stored order), returns that worker's reads in order.
ReadPlanner = Callable[[int, int, int | None], list[Callable[[], pa.RecordBatch]]]


@dataclass(frozen=True)
class WorkerSession:
    """`report_progress` and `save_checkpoint` are barriers: every worker must call them at the same points."""

    rank: int
    world_size: int
    device: torch.device
    read_batches: Callable[[int | None], Iterator[pa.RecordBatch]]  # runs the worker's reads for a pass number
    use_cache: bool  # whether the worker's rows fit in its memory
    restored_state: dict[str, Any] | None
    save_checkpoint: Callable[[dict[str, Any]], None]
    report_progress: Callable[[float], None]  # takes the completed fraction


@dataclass(frozen=True)
class TrainingRun:
    run_worker: Callable[[WorkerSession], None]
    plan_reads: ReadPlanner
    video_count: int
    feature_bytes: int  # of all the workers' rows
    checkpoint_directory: str  # named by the model's key, since a run resumes from whatever it holds


def train_in_process(run: TrainingRun, resources: Resources, on_progress: Callable[[float], None]) -> None:
    def read_batches(pass_number: int | None) -> Iterator[pa.RecordBatch]:
        thread_count = min(torch.get_num_threads(), MAX_READER_COUNT)
        with ThreadPoolExecutor(thread_count) as pool:
            yield from pool.map(operator.call, run.plan_reads(0, 1, pass_number), buffersize=thread_count)

    with limit_torch_resources(resources):
        session = WorkerSession(
            rank=0,
            world_size=1,
            device=get_device(),
            read_batches=read_batches,
            use_cache=True,
            restored_state=load_state(run.checkpoint_directory),
            save_checkpoint=lambda state: save_state(run.checkpoint_directory, state),
            report_progress=on_progress,
        )
        run.run_worker(session)
