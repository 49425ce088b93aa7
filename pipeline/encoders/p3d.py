"""Pseudo-3D ResNets (Qiu et al. 2017), with the parameter names of the published PyTorch checkpoint."""

import itertools

import torch
from torch import nn

from pipeline.encoders.encoder import Encoder, load_model_weights, read_checkpoint
from pipeline.encoders.settings import EncoderSettings
from pipeline.errors import InputError
from pipeline.media.sampling import Pictures

BLOCKS = {"p3d63": (3, 4, 6, 3), "p3d131": (3, 4, 23, 3), "p3d199": (3, 8, 36, 3)}


class Bottleneck(nn.Module):
    """With S spatial and T temporal, the core is A: T(S(x)), B: S(x) + T(x), C: S(x) + T(S(x)), or a 2D convolution."""

    def __init__(self, channels: int, width: int, stride: int, kind: str) -> None:
        super().__init__()
        self.kind = kind
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if kind == "2D" else (nn.Conv3d, nn.BatchNorm3d)
        strides: tuple = (stride, stride) if kind == "2D" else (1, stride, stride)
        self.conv1 = conv(channels, width, 1, strides, bias=False)
        self.bn1 = norm(width)
        if kind == "2D":
            self.conv_normal = nn.Conv2d(width, width, 3, padding=1, bias=False)
            self.bn_normal = norm(width)
        else:
            self.conv2 = nn.Conv3d(width, width, (1, 3, 3), padding=(0, 1, 1), bias=False)
            self.bn2 = norm(width)
            self.conv3 = nn.Conv3d(width, width, (3, 1, 1), padding=(1, 0, 0), bias=False)
            self.bn3 = norm(width)
        self.conv4 = conv(width, 4 * width, 1, bias=False)
        self.bn4 = norm(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if channels != 4 * width:
            self.downsample = nn.Sequential(conv(channels, 4 * width, 1, strides, bias=False), norm(4 * width))

    def _apply_core(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind == "2D":
            return self.bn_normal(self.conv_normal(x)).relu()
        spatial = self.bn2(self.conv2(x)).relu()
        temporal = self.bn3(self.conv3(x if self.kind == "B" else spatial)).relu()
        return temporal if self.kind == "A" else spatial + temporal

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn4(self.conv4(self._apply_core(self.bn1(self.conv1(x)).relu()))) + self.downsample(x)).relu()


class P3d(nn.Module):
    def __init__(self, blocks: tuple[int, ...], is_bgr: bool = False) -> None:
        super().__init__()
        self.is_bgr = is_bgr
        self.conv1_custom = nn.Conv3d(3, 64, (1, 7, 7), (1, 2, 2), (0, 3, 3), bias=False)
        self.bn1 = nn.BatchNorm3d(64)
        kinds = itertools.cycle("ABC")  # The cycle continues across stages.
        channels = 64
        stages = []
        for stage, count in enumerate(blocks):
            layers = []
            for block in range(count):
                stride = 2 if stage and not block else 1
                layers.append(Bottleneck(channels, 64 << stage, stride, next(kinds) if stage < 3 else "2D"))
                channels = 256 << stage
            stages.append(nn.Sequential(*layers))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        x = clips.transpose(1, 2)
        x = self.bn1(self.conv1_custom(x.flip(1) if self.is_bgr else x)).relu()
        x = nn.functional.max_pool3d(x, (2, 3, 3), 2, (0, 1, 1))
        for stage in (self.layer1, self.layer2, self.layer3):
            x = nn.functional.max_pool3d(stage(x), (2, 1, 1))
        return self.layer4(x[:, :, 0]).mean((2, 3))


def load(settings: EncoderSettings) -> Encoder:
    assert settings.weights
    is_caffe = settings.pixels == "caffe"
    tensors = read_checkpoint(settings.weights)
    network = load_model_weights(lambda: P3d(BLOCKS[settings.encoder], is_caffe), tensors, settings.weights)
    if unused := [name for name in tensors if name.startswith("layer") and name not in network.state_dict()]:
        raise InputError(f"{settings.weights} is a deeper network than {settings.encoder}: it has {unused[0]}.")
    sampling = Pictures(settings.clips, 160, 160, resize=(182, 242), length=16, step=settings.step or 0.0)
    if is_caffe:
        return Encoder(network, sampling, mean=(123 / 255, 117 / 255, 104 / 255), std=(1 / 255,) * 3)
    return Encoder(network, sampling)
