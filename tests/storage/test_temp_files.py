"""Writes that are killed or that fill the disk."""

import contextlib
import os
import resource
import signal
import subprocess
import sys

import pytest

import pipeline
from pipeline.storage import files, temp_files, updates

WRITER = """
import os, sys
from pipeline.storage import files
if sys.argv[2] == "named":
    del os.O_TMPFILE
with files.open_atomic(sys.argv[1]) as file:
    file.write(bytes(1 << 20))
    file.flush()
    print(os.fstat(file.fileno()).st_size, flush=True)
    sys.stdin.read()
"""
STALE_TEMP_FILE = ".partial-0123abcd-draft"


@contextlib.contextmanager
def run_writer(path, temp_file_kind):
    """Yield while a process is in the middle of writing `path`, and then kill it."""
    command = [sys.executable, "-c", WRITER, str(path), temp_file_kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert int(process.stdout.readline()) == 1 << 20
            yield
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs O_TMPFILE")
def test_a_killed_write_leaves_no_temp_file(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("earlier")
    with run_writer(path, "unnamed"):
        pass
    assert os.listdir(tmp_path) == ["scores.csv"] and path.read_text() == "earlier"


def test_an_export_removes_named_temp_files_once_their_writer_is_dead(table, tmp_path):
    with run_writer(tmp_path / "scores.csv", "named"):
        pipeline.export(table.job, "labels", tmp_path / "labels.csv")
        assert sum(map(temp_files.is_temp_file, os.listdir(tmp_path))) == 1
    pipeline.export(table.job, "scores", tmp_path / "scores.csv")
    assert sorted(os.listdir(tmp_path)) == ["labels.csv", "scores.csv"]


def test_a_temp_file_does_not_block_a_bundle(table, tmp_path):
    (tmp_path / STALE_TEMP_FILE).write_bytes(bytes(100))
    pipeline.bundle(table.directory / "out", tmp_path)
    assert (tmp_path / "model.json").exists() and not (tmp_path / STALE_TEMP_FILE).exists()


def test_a_retried_bundle_keeps_nothing_of_the_interrupted_one(table, tmp_path):
    (tmp_path / ".bundling").write_text('["weights-other.safetensors"]')
    (tmp_path / "encoders").mkdir()
    for name in ("weights-other.safetensors", f"encoders/{STALE_TEMP_FILE}", "notes.txt"):
        (tmp_path / name).touch()
    pipeline.bundle(table.directory / "out", tmp_path)
    paths = files.list_files(str(tmp_path))
    assert "notes.txt" in paths
    assert not [path for path in paths if "other" in path or "." in (path[0], os.path.basename(path)[0])]


@pytest.mark.parametrize("new", [b"id,concept\ni1,cat\n", b"another header\ni1,cat\n"], ids=["append", "rewrite"])
def test_an_update_that_runs_out_of_space_changes_nothing(tmp_path, new):
    path = tmp_path / "reviewed.csv"
    path.write_bytes(old := b"id,concept\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="reviewed.csv"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) + 3, limits[1]))
        try:
            updates.update_file(str(path), old, new)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old and os.listdir(tmp_path) == ["reviewed.csv"]
