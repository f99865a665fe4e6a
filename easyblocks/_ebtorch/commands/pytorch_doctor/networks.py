"""Check that this Python can use the node's fast network. Otherwise NCCL silently falls back to TCP."""

from __future__ import annotations

import ctypes
import glob
import os

from ...model.interconnect import get_plugin_filenames


def _load_first_library(*names: str) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def _check_infiniband() -> str | None:
    verbs = _load_first_library("libibverbs.so.1")
    if not verbs:
        return "libibverbs is missing"
    device_count = ctypes.c_int(0)
    verbs.ibv_get_device_list(ctypes.byref(device_count))
    return None if device_count.value > 0 else "libibverbs finds no device, so it lacks the provider for this one"


def _check_slingshot(needs_plugin: bool) -> str | None:
    for name in "libcxi.so.1", "libfabric.so.1":
        if not _load_first_library(name):
            return f"{name} is missing"
    plugins = get_plugin_filenames(os.environ.get("NCCL_NET_PLUGIN", ""))
    return "the OFI plugin for NCCL or RCCL is missing" if needs_plugin and not _load_first_library(*plugins) else None


def check_fast_networks(*, uses_nccl: bool) -> dict[str, str | None]:
    """Map each fast network of this node to the reason why this Python cannot use it, or to None."""
    errors = {}
    if glob.glob("/dev/infiniband/uverbs*"):
        errors["InfiniBand"] = _check_infiniband()
    if glob.glob("/dev/cxi[0-9]*"):
        errors["Slingshot"] = _check_slingshot(uses_nccl)
    return errors
