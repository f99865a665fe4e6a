"""Messages, file descriptors and signals between the processes of the launcher."""
