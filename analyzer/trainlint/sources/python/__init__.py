"""Python source, outlined with regular expressions and parsed by libcst one piece at a time, on demand."""

from trainlint.sources.python.module import Definition, PythonModule, read_module
from trainlint.sources.python.names import last_name

__all__ = ["Definition", "PythonModule", "last_name", "read_module"]
