from collections.abc import Iterator

from trainlint.model import Finding, Reason, Rule, Run, Signature


class UnreadableFile(Rule):
    """A file that the run needs cannot be parsed.

    The run stops when Python, the shell or a config loader gets to the file. The finding gives the place and the
    parser's reason. Nothing that the file sets is known, so other faults of the run may only show once it parses.
    A file that does not parse and that no run needs is listed as unchecked instead.

    ## Example

    ```yaml
    learning_rate: 1.0e-4
      bf16: true
    ```

    ## Remedy

    Correct the syntax at the place given. There is no automatic fix.

    ## Source

    The grammars of Python, YAML, JSON and bash. A Python syntax error was run.
    """

    code = "TL001"
    name = "unreadable-file"
    evidence = "cpu"
    signatures = (
        Signature(r"\b(SyntaxError|IndentationError|TabError): "),
        Signature(r"\byaml\.(scanner\.ScannerError|parser\.ParserError|composer\.ComposerError)"),
        Signature(r"\bHjsonDecodeError: "),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for problem in run.unreadable:
            yield self.finding(
                "error",
                f"the run will stop at a file that cannot be parsed: {problem.reason}",
                [Reason("reading stops here", problem.span), Reason("this run needs the file", run.entry)],
                help="correct the file; the settings in it could not be checked",
            )
