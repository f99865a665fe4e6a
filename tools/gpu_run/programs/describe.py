"""Report the fields of machine.Machine."""

import json
import os
import site
import sys
from pathlib import Path

import torch


def list_directories(variable: str) -> list[str]:
    return [
        os.path.realpath(directory)
        for directory in os.environ.get(variable, "").split(":")
        if directory.startswith("/")
    ]


gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
ones = torch.ones(8, 8, device="cuda" if gpus else "cpu")
(ones @ ones).sum().item()

prefix = os.path.realpath(sys.base_prefix)
own = set(map(os.path.realpath, site.getsitepackages([sys.base_prefix])))
of_torch = os.path.realpath(Path(torch.__file__).parents[1])
searched = [path for path in dict.fromkeys(map(os.path.realpath, sys.path)) if os.path.isdir(path)]
mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
description = {
    "torch": str(torch.__version__),
    "cuda": torch.version.cuda,
    "gpus": gpus,
    "python": f"{prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}",
    "prefix": prefix,
    "sites": [path for path in searched if path not in own and (path == of_torch or path.endswith("-packages"))],
    "libraries": sorted(path for path in mapped if ".so" in os.path.basename(path) and os.path.isfile(path)),
    "path": list_directories("PATH"),
    "library_path": list_directories("LD_LIBRARY_PATH"),
}
print("report:", json.dumps(description))
