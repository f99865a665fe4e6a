"""Run the launcher. Even a Python that is too old for it must be able to read this file."""

import os
import sys

sys.path.append(os.path.dirname(__file__) + "/python")
try:
    from _ebtorch import installed
    from _ebtorch.main import main

    status = main(installed.VALUES, sys.argv[1:])
except (ImportError, SyntaxError) as error:
    sys.exit(
        "This module needs a whole Python 3.6 or later on the node, and " + sys.executable + " fails with "
        + repr(error) + ". Ask your site to install one, or name another in EBTORCH_HOST_PYTHON."
    )  # fmt: skip
sys.exit(status)
