"""Writes the files that a cluster needs, for an installation without a checkout: `python -m webly.cluster DIRECTORY`.

DIRECTORY gets the layout of a checkout, so it is a build context for cluster/Dockerfile and a Ray working directory.
"""

import argparse
import shutil
from pathlib import Path

from pipeline.apps.commands.submit import copy_packages

_PROJECT_FILES = ("cluster", "jobs", "constraints.txt", "pyproject.toml", "README.md")
_WHEEL_DATA = Path(__file__).with_name("_project")  # filled by `force-include` in pyproject.toml


def write_project_files(directory: Path) -> None:
    source = _WHEEL_DATA if _WHEEL_DATA.is_dir() else Path(__file__).parents[1]
    copy_packages(directory)
    for name in _PROJECT_FILES:
        if (source / name).is_dir():
            shutil.copytree(source / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source / name, directory)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m webly.cluster", description="Write the files for a Ray cluster.")
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="The directory to create.")
    directory = parser.parse_args().directory
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        parser.error(f"{directory} already exists. Choose a new directory.")
    write_project_files(directory)
    print(f"Wrote {directory}, with cluster/, jobs/ and the source of webly. Run the cluster commands there.")


if __name__ == "__main__":
    main()
