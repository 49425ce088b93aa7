"""Selection of the CPU or a GPU. No other module chooses a device."""

import contextlib
import contextvars
import functools
import glob
import logging
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from pipeline.errors import WeblyError
from pipeline.runtime.settings import Resources

_CPU = torch.device("cpu")
_PCI_VENDORS = "/sys/bus/pci/devices/*/vendor"
_NVIDIA_VENDOR_ID = "0x10de"
_requested_gpu_count = contextvars.ContextVar[int | None]("requested_gpu_count", default=None)
_log = logging.getLogger(__name__)


def _get_assigned_gpus() -> list[str] | None:
    """Return the ids of the GPUs that Ray assigned to this process, or None if it is not a Ray worker."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    from pipeline.runtime import ray_private

    return list(map(str, ray.get_gpu_ids())) if ray_private.is_worker() else None


def _has_physical_gpu() -> bool:
    """Return whether this node has a GPU, even one without a driver. A test cluster may only declare GPUs to Ray."""
    vendors = (Path(path).read_text().strip() for path in glob.glob(_PCI_VENDORS))
    return bool(torch.cuda.is_available() or glob.glob("/dev/nvidia[0-9]*") or _NVIDIA_VENDOR_ID in vendors)


def _probe_device(device: torch.device) -> str | None:
    """Run a kernel on `device`, and return why that failed, if it did. `torch.cuda.is_available` runs none."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except (RuntimeError, AssertionError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0] if torch.version.cuda else "it was built without CUDA"
        return cause.rstrip(".")
    return None


def _open_worker_gpu(gpu: str) -> torch.device:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")  # A trainer sees all its node's GPUs.
    device = torch.device("cuda", visible.index(gpu) if gpu in visible else 0)
    if cause := _probe_device(device):
        raise WeblyError(f"PyTorch {torch.__version__} cannot use GPU {gpu} of {socket.gethostname()}: {cause}")
    return device


@functools.cache
def _open_local_device(is_gpu_required: bool) -> torch.device:
    if not torch.cuda.is_available():
        return _CPU
    device = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    if not (cause := _probe_device(device)):
        return device
    problem = f"PyTorch {torch.__version__} cannot use this machine's GPU: {cause}"
    if is_gpu_required:
        raise WeblyError(f"{problem}. To use CPUs, set resources.gpus=0.")
    _log.warning("%s. Networks and trainers run on CPUs.", problem)
    return _CPU


def get_device() -> torch.device:
    """Return a Ray worker's assigned GPU or, in other processes, any usable GPU. The fallback is the CPU."""
    gpus = _get_assigned_gpus()
    if gpus is None:
        gpu_count = _requested_gpu_count.get()
        return _CPU if gpu_count == 0 else _open_local_device(is_gpu_required=gpu_count is not None)
    return _open_worker_gpu(gpus[0]) if gpus and _has_physical_gpu() else _CPU


@contextlib.contextmanager
def limit_torch_resources(resources: Resources) -> Iterator[None]:
    """Limit PyTorch's threads and GPU use in this process to `resources`."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(resources.cpus or thread_count, thread_count))
    try:
        with _requested_gpu_count.set(resources.gpus):
            yield
    finally:
        torch.set_num_threads(thread_count)


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Use full float32 on GPUs. Convolutions default to TF32's 10-bit mantissa, and matmul may be set to it."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision
