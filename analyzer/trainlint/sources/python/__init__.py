"""Python source, outlined with regular expressions and parsed by libcst one piece at a time, on demand."""

from trainlint.sources.python.module import Definition, PythonModule, read_module

__all__ = ["Definition", "PythonModule", "read_module"]
