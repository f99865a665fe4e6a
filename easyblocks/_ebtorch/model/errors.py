"""The error that ends a command, and a lightweight contextlib.suppress."""


class CommandError(Exception):
    """Ends the command with the exit status `status`. The message gives the cause and the fix."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class suppress:
    """contextlib.suppress, without the cost of importing contextlib."""

    def __init__(self, *exception_types: "type[BaseException]") -> None:
        self.exception_types = exception_types

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: object, __: object) -> bool:
        return isinstance(error, self.exception_types)
