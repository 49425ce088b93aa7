"""What a user would run instead: decord, and SigLIP 2 from transformers on batches of frames."""

import numpy as np

_SHORT_VIDEO_SECONDS = 30
_SHORT_VIDEO_FRAME_COUNT = 8
_LONG_VIDEO_STEP_SECONDS = 2


def decode_frames(path):
    """Return evenly spaced uint8 frames of shape (frames, 224, 224, 3): eight, or of a long video one every 2 s."""
    import decord

    reader = decord.VideoReader(str(path), width=224, height=224, num_threads=1)
    duration = len(reader) / reader.get_avg_fps()
    is_long = round(duration) > _SHORT_VIDEO_SECONDS
    count = round(duration / _LONG_VIDEO_STEP_SECONDS) if is_long else _SHORT_VIDEO_FRAME_COUNT
    return reader.get_batch(((np.arange(count) + 0.5) * len(reader) / count).astype(int).tolist()).asnumpy()


def load_frame_encoder(device="cpu"):
    """Return a function from frames to their vectors. It runs in float16 on a GPU, and in float32 on a CPU."""
    import torch  # The decoding processes import this module too.
    from transformers import SiglipVisionModel

    from pipeline.encoders.hub import load_pretrained
    from pipeline.encoders.siglip import REPOSITORY

    dtype = torch.float16 if device == "cuda" else torch.float32
    tower = load_pretrained(SiglipVisionModel, REPOSITORY, None).to(device, dtype)

    @torch.inference_mode()
    def encode_frames(frames):
        pixels = torch.from_numpy(frames).to(device).permute(0, 3, 1, 2).to(dtype) / 127.5 - 1
        return tower(pixels.contiguous()).pooler_output.cpu()

    return encode_frames
