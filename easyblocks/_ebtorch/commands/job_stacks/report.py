"""Group the processes that have the same stack."""

import itertools
from typing import Any

# The largest group whose processes or nodes are listed individually.
MAX_LISTED = 4


def format_ranges(numbers: "list[int]") -> str:
    """Format [0, 1, 2, 5] as 0-2,5."""
    parts = []
    # Consecutive numbers have the same difference from their index.
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def _format_count(count: int, singular: str, plural: str) -> str:
    return f"{count} {singular if count == 1 else plural}"


def _format_stack(process: "dict[str, Any]", all_threads: bool) -> "tuple[str, ...]":
    if "problem" in process:
        return (f"No stack: {process['problem']}",)
    main_thread, *other_threads = process["threads"] or [[]]
    lines = main_thread[::-1] or ["It runs no Python code."]
    if all_threads:
        # Sorted, because ranks may start their threads in different orders.
        for frames in sorted(filter(None, other_threads)):
            lines += ["Another thread:", *(f"    {frame}" for frame in reversed(frames))]
    return tuple(lines)


def _format_heading(group: "list[dict[str, Any]]", rank_key: str, are_ranks: bool) -> "list[str]":
    ranks = [process[rank_key] for process in group if process.get(rank_key) is not None]
    nodes = sorted({process["node"] for process in group})
    location = ", ".join(nodes) if len(nodes) <= MAX_LISTED else f"{len(nodes)} nodes"
    if are_ranks:
        title = f"{_format_count(len(group), 'rank', 'ranks')} ({format_ranges(ranks)})"
    else:
        title = _format_count(len(group), "other process", "other processes")
        if ranks:
            title += f" (below {'rank' if len(set(ranks)) == 1 else 'ranks'} {format_ranges(list(set(ranks)))})"
    lines = [f"{title} on {location}"]
    if len(group) <= MAX_LISTED:
        for process in sorted(group, key=lambda item: (item.get(rank_key) or 0, item["node"], item["pid"])):
            rank = f"rank {process[rank_key]}, " if are_ranks else ""
            lines.append(f"  {rank}{process['node']}, pid {process['pid']}: {process['command'][:80]}")
    return lines


def render_report(processes: "list[dict[str, Any]]", *, all_threads: bool) -> str:
    """The ranks come last, and the rarest of their stacks at the very end, where a terminal still shows it."""
    rank_key = "rank" if any(process.get("rank") is not None for process in processes) else "task"
    groups: dict[tuple[bool, tuple[str, ...]], list[dict[str, Any]]] = {}
    for process in processes:
        is_rank = process.get(rank_key) is not None and not process.get("is_child")
        groups.setdefault((is_rank, _format_stack(process, all_threads)), []).append(process)
    blocks = []
    for are_ranks, stack in sorted(groups, key=lambda key: (key[0], -len(groups[key]), key[1])):
        heading = _format_heading(groups[are_ranks, stack], rank_key, are_ranks)
        blocks.append("\n".join([*heading, *(f"    {line}" for line in stack)]))
    return "\n".join(f"{block}\n" for block in blocks)
