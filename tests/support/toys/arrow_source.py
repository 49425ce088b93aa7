"""A source of precomputed features in Arrow IPC files."""

import polars as pl

from pipeline.readers.features.feature_source import FeatureSource, FileScan


class ArrowFiles(FeatureSource):
    file_description = "Arrow files"
    suffixes = (".arrow",)

    def scan_file(self, location):
        table = pl.read_ipc(location)
        feature_dims = [(name, kind.size) for name, kind in table.schema.items() if isinstance(kind, pl.Array)]
        return FileScan(table["id"], table.hash_rows().to_numpy(), feature_dims)

    def read_features(self, location, offsets, into, rows):
        table = pl.read_ipc(location)[offsets]
        for name, vectors in into.items():
            vectors[rows] = table[name].to_numpy()
