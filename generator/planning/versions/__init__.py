"""The compatibility tables for PyTorch, CUDA and ROCm releases, and the checks that use them."""
