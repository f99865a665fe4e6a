"""Connect to the other rank at MASTER_ADDR, as torch.distributed would. Rank 0 prints the details of both."""

import json
import os
import socket
import time
from pathlib import Path

import torch

rank_info = {
    "rank": "{RANK} of {WORLD_SIZE}".format_map(os.environ),
    "torch": torch.__version__,
    "namespaces": [os.readlink(f"/proc/self/ns/{name}") for name in ("mnt", "user")],
    "cgroup": Path("/proc/self/cgroup").read_text().strip(),
    "no_new_privs": "NoNewPrivs:\t1" in Path("/proc/self/status").read_text(),
}
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    with socket.create_server(master) as server:
        print(json.dumps([rank_info, json.load(server.accept()[0].makefile())]))
else:
    while (connection := socket.socket()).connect_ex(master):
        time.sleep(0.5)
    connection.sendall(json.dumps(rank_info).encode())
