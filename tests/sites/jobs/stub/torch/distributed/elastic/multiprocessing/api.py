"""A stub of the two classes through which conda-torchrun replaces torchrun's signal handlers."""


class SignalException(Exception):
    pass


class PContext:
    def start(self):
        pass
