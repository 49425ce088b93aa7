"""The source classes, by job key. To add one, implement `Source` and list it in SOURCES."""

import pkgutil

from pipeline.readers.source import Source

SOURCES = {
    "videos": "pipeline.readers.videos.video_source:VideoSource",
    "urls": "pipeline.readers.urls.url_source:UrlSource",
    "youtube8m": "pipeline.readers.features.youtube8m:YouTube8MSource",
    "table": "pipeline.readers.features.feature_table:FeatureTable",
}


def open_source(kind: str, location: str | list[str]) -> Source:
    return pkgutil.resolve_name(SOURCES[kind])(location)
