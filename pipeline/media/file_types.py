"""The extensions of video files, and of the separate audio file that a video may have."""

from pipeline.storage import files

VIDEO_EXTENSIONS = (
    *("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "f4v", "wmv", "asf", "mpg", "mpeg", "ts", "mts", "m2ts"),
    *("vob", "3gp", "3g2", "ogv", "mxf", "rm", "rmvb", "dv", "gif"),
)
AUDIO_EXTENSIONS = ("m4a", "mp3", "flac", "wav")


def find_audio_location(location: str) -> str | None:
    """Return the location of the audio file that shares the video's stem, if one exists."""
    candidates = (files.replace_extension(location, extension) for extension in AUDIO_EXTENSIONS)
    return next((candidate for candidate in candidates if candidate != location and files.stat(candidate)), None)
