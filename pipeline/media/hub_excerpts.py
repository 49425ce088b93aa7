"""Downloading an excerpt's `hf://` files before it is rendered, so that the decoder's timeout excludes the download."""

import dataclasses

from pipeline.media.sampling import Excerpt
from pipeline.storage.files import download_if_on_hub


def download_excerpt_files(excerpt: Excerpt) -> Excerpt:
    """Return `excerpt` with a local path in place of each `hf://` location."""
    audio_location = excerpt.audio_location and download_if_on_hub(excerpt.audio_location)
    return dataclasses.replace(excerpt, location=download_if_on_hub(excerpt.location), audio_location=audio_location)
