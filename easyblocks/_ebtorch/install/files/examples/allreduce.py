"""Check an all-reduce over all ranks, and print its bandwidth. Start it like any distributed script."""

import argparse
import os
import socket
import sys
import time

import torch
import torch.distributed as dist


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def time_all_reduce(data: torch.Tensor, rounds: int) -> float:
    start = time.perf_counter()
    for _ in range(rounds):
        dist.all_reduce(data)
    # Reading a value waits for the GPU.
    data[0].item()
    return (time.perf_counter() - start) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=positive_int, nargs="+", default=[1, 16, 256], help="message sizes, in MiB")
    parser.add_argument("--rounds", type=positive_int, default=10, help="timed all-reduces of each size")
    parser.add_argument("--cpu", action="store_true", help="use gloo on CPUs, even if torch is built for GPUs")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("RANK is not set. Start this with conda-python-distributed or conda-torchrun.")

    builds = {"cuda": "cuda", "hip": "rocm", "xpu": "xpu"}
    build = next((name for attribute, name in builds.items() if getattr(torch.version, attribute, None)), "cpu")
    if os.environ["RANK"] == "0":
        print(f"torch {torch.__version__}, built for {build}\n", end="", flush=True)
        print(f"Site's plugin: {os.environ.get('EBTORCH_NETWORK_PLUGIN', 'none')}\n", end="", flush=True)
    device = torch.device("cpu")
    if build != "cpu" and not arguments.cpu:
        kind = "xpu" if build == "xpu" else "cuda"
        # Falling back to CPUs would pass an installation whose GPUs do not work.
        if not getattr(torch, kind).is_available():
            sys.exit(f"torch sees no GPU on {socket.gethostname()}. Ask Slurm for GPUs, or pass --cpu.")
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]))
        getattr(torch, kind).set_device(device)
    dist.init_process_group({"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}[device.type])
    rank, size = dist.get_rank(), dist.get_world_size()
    print(f"rank {rank} of {size}: {socket.gethostname()}, {device}, {dist.get_backend()}\n", end="", flush=True)

    for mib in arguments.mib:
        data = torch.full((mib * 2**18,), rank + 1, dtype=torch.int32, device=device)
        dist.all_reduce(data)
        if not data.eq(size * (size + 1) // 2).all():
            sys.exit(f"rank {rank}: the all-reduce of {mib} MiB gave a wrong sum")
        seconds = time_all_reduce(data.zero_(), arguments.rounds)
        if rank == 0:
            # What each link carries in a ring, so that runs with different numbers of ranks compare.
            bus = mib * 2**20 / seconds * 2 * (size - 1) / size
            print(f"{mib:5} MiB {seconds * 1e3:10.3f} ms {bus / 1e9:8.3f} GB/s bus bandwidth", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
