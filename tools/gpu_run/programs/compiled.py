"""Compile a function, and compare its values and gradients with eager mode. Usage: compiled.py DEVICE"""

import json
import os
import sys
from pathlib import Path

import torch


def function(x: torch.Tensor) -> torch.Tensor:
    return (x.sin() * x.cos() + x.relu()).sum(dim=1)


torch.manual_seed(0)
device = sys.argv[1]
x = torch.randn(256, 256, device=device, requires_grad=True)
results = []
for variant in function, torch.compile(function, fullgraph=True):
    y = variant(x)
    results.append([y, *torch.autograd.grad(y.sum(), x)])
torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

# Right values alone would also come from a fall-back to eager mode.
variable, pattern = ("TRITON_CACHE_DIR", "*.cubin") if device == "cuda" else ("TORCHINDUCTOR_CACHE_DIR", "*.so")
kernels = list(Path(os.environ[variable]).rglob(pattern))
if not kernels:
    sys.exit(f"No {pattern} was compiled into {variable}={os.environ[variable]}.")
print(
    "report:", json.dumps(f"values and gradients agree with eager mode; {len(kernels)} {pattern} in the node's cache")
)
