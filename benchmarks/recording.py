"""Reads and updates measurements.yaml, the source of every figure in docs/benchmarks.md.

Each record has the `command` that was run, its `output`, and the `hardware`, `software` and `code` that it ran on.
"""

import importlib.metadata
import platform
import subprocess
from pathlib import Path

import psutil
import yaml

MEASUREMENTS_PATH = Path(__file__).with_name("measurements.yaml")
_HEADER = "# Updated by `python -m benchmarks NAME --record`. After a manual edit, run `python -m docs.generate`.\n"


def read_measurements():
    return yaml.safe_load(MEASUREMENTS_PATH.read_text())


def write_measurements(measurements):
    text = yaml.safe_dump(measurements, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)
    MEASUREMENTS_PATH.write_text(_HEADER + text)


def _describe_hardware():
    import torch  # slow to import, and not needed to generate the docs

    cpu_info_path = Path("/proc/cpuinfo")
    cpu_info = cpu_info_path.read_text().splitlines() if cpu_info_path.exists() else []
    cpu_names = [line.partition(":")[2].strip() for line in cpu_info if line.startswith("model name")]
    cpu_name = cpu_names[0] if cpu_names else platform.processor()
    instruction_set = torch.backends.cpu.get_cpu_capability()
    memory_gb = psutil.virtual_memory().total / 1e9
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{psutil.cpu_count()} logical cores of {cpu_name} ({instruction_set}), {memory_gb:.0f} GB, {gpu_name}"


def _describe_software():
    torch_version = importlib.metadata.version("torch")
    return f"Python {platform.python_version()}, PyTorch {torch_version}, Ray {importlib.metadata.version('ray')}"


def _describe_code():
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.check_output(command, cwd=MEASUREMENTS_PATH.parent, text=True).strip()
    return f"{importlib.metadata.version('webly')}, commit {commit}"


def record_measurement(name, size, output):
    """Replace the record of benchmark `name` with `output` and a description of this machine."""
    record = {
        "command": f"python -m benchmarks {name}" + (f" --size {size:g}" if size != 1 else ""),
        "hardware": _describe_hardware(),
        "software": _describe_software(),
        "code": _describe_code(),
        "output": output,
    }
    write_measurements(read_measurements() | {name: record})
