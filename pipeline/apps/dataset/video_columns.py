"""The columns that describe a video in an exported table."""

import polars as pl

from pipeline.storage import files, tar_members

SPLIT = pl.when("test").then(pl.lit("test")).otherwise(pl.lit("train")).alias("split")  # of a catalog's rows


def get_relative_paths(paths: pl.Series, source_location: str | list[str]) -> pl.Series:
    """Return the catalog's `paths` relative to the directory of `videos` that holds each, without a URI's options."""
    if not isinstance(source_location, str):  # with several sources, the paths are absolute
        roots = [files.resolve_filesystem(files.find_root(location))[1].rstrip("/") for location in source_location]
        roots.sort(key=len)

        def remove_root(location: str) -> str:
            path = files.resolve_filesystem(location)[1]
            relative_paths = (path[len(root) + 1 :] for root in roots if path.startswith(f"{root}/"))
            return next(relative_paths, files.get_name(location))

        paths = pl.Series([path and remove_root(path) for path in paths], dtype=pl.String)
    return pl.Series("path", [path and tar_members.format_display_path(path) for path in paths], pl.String)
