"""Collective operations of data-parallel workers. A single process is a group of size 1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")

    def to_device(self, values: np.ndarray) -> torch.Tensor:
        """Return `values` as a tensor on the device. The upload is asynchronous."""
        if self.device.type == "cpu":
            return torch.from_numpy(np.require(values, requirements=["C", "W"]))
        pinned = torch.empty(values.shape, dtype=torch.from_numpy(np.empty(0, values.dtype)).dtype, pin_memory=True)
        pinned.numpy()[...] = values
        return pinned.to(self.device, non_blocking=True)

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum `tensor` over the workers in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_coalesced(self, tensors: list[torch.Tensor]) -> None:
        """Sum several tensors over the workers in place, with one collective call."""
        if self.world_size > 1:
            flat = self.all_reduce_sum(torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, chunk in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(chunk.view_as(tensor))

    def all_reduce_array(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` over the workers."""
        return self.all_reduce_sum(self.to_device(values)).cpu().numpy()

    def all_gather_columns(self, columns: torch.Tensor, max_columns: int, padding: float) -> torch.Tensor:
        """Concatenate every worker's columns, each padded to `max_columns` so that no sizes need be exchanged."""
        if self.world_size == 1:
            return columns
        gathered = columns.new_zeros(self.world_size, len(columns), max_columns)
        gathered[self.rank] = torch.nn.functional.pad(columns, (0, max_columns - columns.shape[1]), value=padding)
        return self.all_reduce_sum(gathered).transpose(0, 1).flatten(1)

    def all_gather(self, item: Any) -> list[Any]:
        items = [item] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(items, item)
        return items

    def broadcast_from_rank_zero(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on rank 0 and broadcast its result, so that rounding cannot make the ranks diverge."""
        result = [function(*arguments) if self.rank == 0 else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result)
        return result[0]
