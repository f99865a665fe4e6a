"""The launcher's code in the container: it prepares the environment, creates the stubs and executes the command."""
