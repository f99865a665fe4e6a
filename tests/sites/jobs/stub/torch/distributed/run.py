"""A stub of torchrun, which reads PET_X as the default of --x."""

import argparse
import os


def parse_args(arguments):
    return argparse.Namespace(run_path=False, no_python=False)


def main(arguments):
    print("{PET_NODE_RANK} of {PET_NNODES} at {PET_MASTER_ADDR}".format_map(os.environ), *arguments)
