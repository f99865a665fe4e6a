"""python -m ebtorch.schema: print the JSON Schema of the matrix."""

from .matrix.schema import format_json_schema

if __name__ == "__main__":
    print(format_json_schema(), end="")
