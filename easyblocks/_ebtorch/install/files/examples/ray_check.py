"""Check that every node of a Ray cluster computes with torch. With --wait-for, only wait for the nodes."""

from __future__ import annotations

import argparse
import socket
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

CHUNK_SIZE = 1000
TIMEOUT_SECONDS = 300


def list_live_nodes() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"]]


def wait_for_nodes(count: int) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            ray.init(ignore_reinit_error=True, logging_level="ERROR")
            if len(list_live_nodes()) >= count:
                return
        except ConnectionError:
            ray.shutdown()
        time.sleep(1)
    sys.exit(f"Ray does not have {count} nodes after {TIMEOUT_SECONDS} s.")


def sum_chunk(start: int) -> tuple[str, int]:
    import torch

    return socket.gethostname(), int(torch.arange(start, start + CHUNK_SIZE).sum())


def check_cluster() -> None:
    ray.init()
    task = ray.remote(sum_chunk)
    strategies = [NodeAffinitySchedulingStrategy(node, soft=False) for node in list_live_nodes()]
    parts = ray.get(
        [task.options(scheduling_strategy=strategy).remote(n * CHUNK_SIZE) for n, strategy in enumerate(strategies)]
    )
    total = sum(part for _, part in parts)
    if total != sum(range(len(strategies) * CHUNK_SIZE)):
        sys.exit("the nodes' parts gave a wrong sum")
    print(f"sum {total} from {' '.join(sorted(host for host, _ in parts))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wait-for", type=int, metavar="NODES")
    count = parser.parse_args().wait_for
    if count:
        wait_for_nodes(count)
    else:
        check_cluster()
