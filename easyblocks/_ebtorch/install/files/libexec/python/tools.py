"""Run one of the users' commands. As a script, it puts no directory of the user's on Python's search path."""

import os
import sys

# -I and -S leave this directory out.
if os.path.dirname(__file__) not in sys.path:
    sys.path.append(os.path.dirname(__file__))
from _ebtorch.command_runner import main

# multiprocessing imports this file again in the workers of `conda-torchrun --run-path`.
if __name__ == "__main__":
    main(*sys.argv[1:])
