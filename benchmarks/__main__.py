import argparse
import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.recording import record_measurement
from benchmarks.timing import SMOKE_CONCEPT_COUNT, SMOKE_SIZE

MODULES = {
    "adapt": "adapt",
    "catalog": "catalog",
    "commands": "commands",
    "decode": "decode",
    "driver": "driver",
    "duplicates": "duplicates",
    "extract": "extract",
    "gpu": "gpu",
    "import": "importing",
    "labels": "labels",
    "memory": "memory",
    "moments": "moments",
    "nightly": "nightly",
    "onnx": "onnx_bundle",
    "precision": "precision",
    "queue": "queue",
    "rerun": "rerun",
    "results": "results",
    "review": "review",
    "scale": "scale",
    "search": "search",
    "train": "train",
    "train-step": "train_step",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=MODULES)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--size", type=float, default=1.0, help="multiplies the number of videos")
    parser.add_argument("--record", action="store_true", help="store the output, and regenerate docs/benchmarks.md")
    arguments = parser.parse_args()
    if arguments.size <= SMOKE_SIZE:
        os.environ["WEBLY_BENCHMARK_CONCEPTS"] = str(SMOKE_CONCEPT_COUNT)  # child processes inherit it
    with tempfile.TemporaryDirectory(prefix="webly-benchmark-") as directory, contextlib.redirect_stdout(sys.stderr):
        result = importlib.import_module(f"benchmarks.{MODULES[arguments.name]}").run_benchmark(
            Path(directory), arguments.size
        )
    result = json.loads(json.dumps(result, default=float), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(
        json.dumps(result, indent=1)
        if arguments.json
        else "\n".join(f"{key}: {value}" for key, value in result.items())
    )
    if arguments.record:
        record_measurement(arguments.name, arguments.size, result)
        importlib.import_module("docs.generate").write_pages()
