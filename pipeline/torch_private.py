"""Every use of PyTorch's private names. Tested on torch 2.16: check each of them before allowing another version."""

import torch


def compute_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return x @ weight.T, computed by oneDNN, for contiguous float32 tensors on the CPU."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions that oneDNN can use."""
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_int8_linear(integers: torch.Tensor, scale: torch.Tensor, zeros: torch.Tensor, zero_point: int) -> tuple:
    """Return the operands of `int8_linear`, from int8 weights and each output channel's scale and zero point.

    `zero_point` is folded into the bias, because oneDNN's AVX2 kernel would sum the weights for it on every call.
    """
    bias = -zero_point * integers.sum(1) * scale
    return 1.0, 0, torch.ops.onednn.qlinear_prepack(integers, None), scale, zeros, bias


def int8_linear(x: torch.Tensor, operands: tuple) -> torch.Tensor:
    """Return the float32 output of a linear layer without bias, from uint8."""
    return torch.ops.onednn.qlinear_pointwise(x, *operands, 1.0, 0, torch.float32, "none", [], "")


def pack_int8_convolution(
    integers: torch.Tensor,
    scale: torch.Tensor,
    zeros: torch.Tensor,
    zero_point: int,
    bias: torch.Tensor,
    geometry: tuple,
) -> tuple:
    """Return the operands of `int8_convolution`. `geometry` holds the stride, padding, dilation and groups."""
    packed = torch.ops.onednn.qconv_prepack(integers, scale, 1.0, zero_point, *geometry, None)
    return 1.0, zero_point, packed, scale, zeros, bias, *geometry


def int8_convolution(x: torch.Tensor, operands: tuple) -> torch.Tensor:
    """Return the uint8 output of a convolution and its ReLU, from uint8."""
    return torch.ops.onednn.qconv_pointwise(x, *operands, 1.0, 0, None, "relu", [], "")
