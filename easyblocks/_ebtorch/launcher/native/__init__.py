"""The launcher of PyTorch-tools, for modules that have no container."""
