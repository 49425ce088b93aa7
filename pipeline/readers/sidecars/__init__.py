"""Reading the metadata and subtitle files beside a video."""
