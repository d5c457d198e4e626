"""Weights that follow from a tensor's name, as tests/families/files.rs makes them too."""

import math
import re
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # F32, F16, BF16 or U8
    shape: tuple[int, ...]  # the row length is last
    # One [low, high) of a uniform distribution for each equal part of the tensor.
    ranges: tuple[tuple[float, float], ...]

    def values(self) -> np.ndarray:
        low, high = np.array(self.ranges).T[:, :, None]
        draws = uniform(self.name, math.prod(self.shape)).reshape(len(self.ranges), -1)
        return (low + (high - low) * draws).astype(np.float32).reshape(self.shape)


def uniform(name: str, count: int) -> np.ndarray:
    """Numbers in [0, 1): FNV-1a of the name seeds a counter, which MurmurHash3's finalizer mixes."""
    seed = 0x811C9DC5
    for byte in name.encode():
        seed = (seed ^ byte) * 0x01000193 % 2**32
    x = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(seed)
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35)]:
        x = (x ^ x >> shift) * np.uint32(factor)
    return (x ^ x >> 16) / 2**32


def around(mean: float, deviation: float) -> tuple[tuple[float, float]]:
    reach = math.sqrt(3) * deviation
    return ((float(f"{mean - reach:.2g}"), float(f"{mean + reach:.2g}")),)


def compact(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    """Joins tensors that differ in a number alone, as in `blk.{0,1,2}.attn_q.weight`."""
    for pattern in [r"(.*experts\.)(\d+)(\..*)", r"(.*?\.)(\d+)(\..*)"]:
        numbers = defaultdict(list)
        for tensor in tensors:
            match = re.fullmatch(pattern, tensor.name)
            before, number, after = match.groups() if match else (tensor.name, "", "")
            numbers[replace(tensor, name=f"{before}#{after}")].append(number)
        tensors = [
            replace(tensor, name=tensor.name.replace("#", "{" + ",".join(each) + "}" if each[1:] else each[0]))
            for tensor, each in numbers.items()
        ]
    return [astuple(tensor) for tensor in tensors]
