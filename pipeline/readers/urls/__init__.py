"""The `urls` source: its list, the downloader, and the downloaded files."""
