"""Porting a source build to a real tree."""

from support import debian

from . import make_timer, print_comparison


def benchmark_port(directory):
    command = [
        "ebtorch",
        "port",
        "--source",
        debian.unpack_pytorch_source("2.6.0", directory),
        "2.3.0-foss-2023b-ebtorch",
    ]
    variants = {"`eb --version`": make_timer(["eb", "--version"]), "2.3.0 to 2.6.0": make_timer(command, cwd=directory)}
    print_comparison("`ebtorch port`", variants, rounds=11)
