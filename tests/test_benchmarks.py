"""Every benchmark runs at a tiny size. No timing is asserted."""

import json
import subprocess
import sys

import pytest

from benchmarks.__main__ import MODULES
from benchmarks.timing import SMOKE_SIZE
from tests.support.projects import ROOT

SMALLER_SIZES = {
    "catalog": 0.001,
    "commands": 0.002,
    "labels": 0.001,
    "nightly": 0.002,
    "rerun": 0.0003,
    "scale": 0.001,
    "import": 0.001,
    "review": 0.005,
    "search": 0.005,
    "moments": 0.005,
}
NEEDS_SHARED_DATA = {"onnx", "precision", "queue", "results", "train"}


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_prints_its_ratio(name, request):
    if name in NEEDS_SHARED_DATA:
        request.getfixturevalue("shared")
    command = [sys.executable, "-m", "benchmarks", name, "--json", f"--size={SMALLER_SIZES.get(name, SMOKE_SIZE)}"]
    assert isinstance(json.loads(subprocess.check_output(command, cwd=ROOT))["ratio"], float)
