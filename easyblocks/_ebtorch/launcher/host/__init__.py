"""The launcher's code on the host: it plans a container, starts or joins it, and runs the servers that stay outside."""
