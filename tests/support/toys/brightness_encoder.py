"""An encoder that returns the mean of each color channel."""

import torch

from pipeline.encoders.encoder import Encoder
from pipeline.media.sampling import Pictures


def load(settings):
    return Encoder(torch.nn.AdaptiveAvgPool2d(1), Pictures(1, 16, 16, resize=16))
