"""A base class for immutable data. Python 3.6 has no dataclasses, and namedtuple is slow to import."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    Self = TypeVar("Self", bound="Value")


class Value:
    """Takes its fields as keyword arguments. A subclass declares them as annotations, with any defaults."""

    def __init__(self, **fields: "Any") -> None:
        vars(self).update(fields)

    def __setattr__(self, name: str, _: object) -> None:
        raise AttributeError(f"{type(self).__name__}.{name} cannot change")

    def replace(self: "Self", **changes: "Any") -> "Self":
        """Return a copy with these fields changed."""
        return type(self)(**{**vars(self), **changes})
