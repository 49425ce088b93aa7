"""One module per command. Each function returns data, which `pipeline.cli` prints."""
