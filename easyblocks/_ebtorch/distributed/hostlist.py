"""Parse Slurm's host lists, such as r[1-2]n[01-04],gpu7. Images have no scontrol."""

from ..model.errors import CommandError


def is_number(text: str) -> bool:
    """Return whether `text` consists of ASCII digits. str.isdigit() accepts other characters too."""
    return bool(text) and not text.strip("0123456789")


def get_first_host(hostlist: str) -> str:
    syntax_error = CommandError(f"'{hostlist}' is not a Slurm host list. Expected a value such as n[01-04,07],gpu1.")
    # Replace each list in brackets by its first number.
    expanded, *bracketed_parts = hostlist.split("[")
    for part in bracketed_parts:
        ranges, closing_bracket, suffix = part.partition("]")
        bounds = [number_range.split("-", 1) for number_range in ranges.split(",")]
        if not closing_bracket or not all(is_number(bound) for pair in bounds for bound in pair):
            raise syntax_error
        expanded += bounds[0][0] + suffix
    hosts = expanded.replace(",", " ").split()
    if not hosts or "]" in expanded:
        raise syntax_error
    return hosts[0]
