"""A trivial encoder, for measuring everything except the networks."""

import torch

from pipeline.encoders.encoder import Encoder
from pipeline.media.sampling import Pictures


def load(settings):
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())
    return Encoder(network, Pictures(settings.frames, 224, 224, resize=256))
