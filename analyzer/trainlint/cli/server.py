"""`trainlint server`."""

from __future__ import annotations


def server() -> None:
    """Run the language server on standard input and output."""
    from trainlint.lsp.server import serve

    serve()
