"""The `webly` package: its names, its laziness, and the files that it writes for a cluster."""

import ast
import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import pipeline
import webly
from webly import cluster

ROOT = Path(__file__).parents[1]


def test_webly_has_the_names_of_pipeline_and_declares_them_for_type_checkers():
    tree = ast.parse(Path(webly.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    declared_modules = {alias.name: node.module for node in imports for alias in node.names}
    assert dir(webly) == dir(pipeline)
    for name in webly.__all__:
        expected = getattr(importlib.import_module(declared_modules[name]), name)
        assert getattr(webly, name) is getattr(pipeline, name) is expected
    with pytest.raises(AttributeError, match="module 'webly' has no attribute 'train'"):
        _ = webly.train


def test_importing_webly_loads_no_large_library():
    code = "import sys, webly; print(sorted({'numpy', 'polars', 'torch', 'ray'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == "[]"


def test_the_cluster_files_are_in_the_wheel_and_form_a_build_context(tmp_path):
    cluster.write_project_files(tmp_path)
    wheel = tomllib.loads((tmp_path / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    copy_lines = [
        line for line in (tmp_path / "cluster/Dockerfile").read_text().splitlines() if line.startswith("COPY")
    ]
    copied_names = {name for line in copy_lines for name in line.split()[1:-1]}
    assert {path.name for path in tmp_path.iterdir()} == {*wheel["packages"], *wheel["force-include"]} == copied_names


def test_a_command_that_loaded_triton_exits_without_a_leak_report():
    pytest.importorskip("triton")
    program = "import torch, triton; from pipeline.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
