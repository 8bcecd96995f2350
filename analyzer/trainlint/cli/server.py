"""`trainlint server`."""

from __future__ import annotations

from typing import Annotated

import typer


def server(
    stdio: Annotated[bool, typer.Option("--stdio", help="The default, which some editors pass.")] = True,
) -> None:
    """Run the language server on standard input and output."""
    from trainlint.lsp.server import serve

    serve()
