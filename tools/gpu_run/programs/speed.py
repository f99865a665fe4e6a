"""Time work that the device bounds, and work that the calls to its driver bound. Usage: speed.py DEVICE"""

import json
import sys
import time
from collections.abc import Callable

import torch


def seconds_for(work: Callable[[], torch.Tensor], count: int) -> float:
    """The best of several batches. The first also warms up."""
    times = []
    for _ in range(8):
        began = time.perf_counter()
        for _ in range(count):
            result = work()
        # Reading a value waits for the GPU.
        result[0, 0].item()
        times.append(time.perf_counter() - began)
    return min(times)


device = sys.argv[1]
size, kind = (4096, torch.float16) if device == "cuda" else (256, torch.float32)
large, small = torch.randn(size, size, device=device, dtype=kind), torch.randn(8, 8, device=device)
times = {"matrix products": seconds_for(lambda: large @ large, 100), "small kernels": seconds_for(small.sin, 10_000)}
print("report:", json.dumps(times))
