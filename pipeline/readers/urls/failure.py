"""The error that ends the download of one URL."""


class DownloadFailure(Exception):
    """It is not one of yt-dlp's errors, so yt-dlp neither retries nor suppresses it."""

    def __init__(self, reason: str, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.is_transient = is_transient  # whether the next run retries the URL
