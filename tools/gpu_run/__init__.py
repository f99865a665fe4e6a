"""./run-tests --gpu. It runs on the machine's own Python, and uses the standard library alone."""
