"""Models of Python's own library, and of the small packages that scripts read their settings with."""

from trainlint.script.stdlib import argparse, builtins, commands, files, system, tools

TABLES = [builtins.table, files.table, system.table, tools.table, argparse.table, commands.table]
