from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Reason, Rule, Run, Signature
from trainlint_rules.launch._faults import obstacles, report_faults


class UnreadableFile(Rule):
    """A file that the run needs cannot be parsed, or its real reader refuses it.

    The run stops when Python, the shell or a config loader gets to the file. The finding gives the place and the
    parser's reason. Nothing that the file sets is known, so other faults of the run may only show once it parses.
    A file that does not parse and that no run needs is listed as unchecked instead.

    bash runs the commands before a syntax error, so only a launch after it is reported. bash also refuses UTF-16, and
    takes lines that end in CR alone for one. It keeps the CR of a CRLF as part of the line's last word: that is an
    error in a keyword, a flag, a boolean or a script's or config's path, and a warning in other text. `sbatch` refuses
    CRLF and a byte order mark.

    ## Example

    ```yaml
    learning_rate: 1.0e-4
      bf16: true
    ```

    ## Remedy

    Correct the syntax at the place given. Only CRLF line ends have an automatic fix.

    ## Source

    The grammars of Python, YAML, JSON and bash. A Python syntax error was run, and the tests compare
    with real bash.
    """

    code = "TL001"
    name = "unreadable-file"
    evidence = "cpu"
    signatures = (
        Signature(r"\b(SyntaxError|IndentationError|TabError): "),
        Signature(r"\byaml\.(scanner\.ScannerError|parser\.ParserError|composer\.ComposerError)"),
        Signature(r"\byaml\.constructor\.ConstructorError"),
        Signature(r": line \d+: (syntax error|unexpected EOF while looking for)|Batch script contains DOS line breaks"),
        Signature(r"\bHjsonDecodeError: "),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        yield from report_faults(self, obstacles(run, "file"))
        for problem in run.unreadable:
            yield from self.report(
                Conditions(reasons=[Reason("reading stops here", problem.span)]),
                "the run",
                f"stop at a file that cannot be parsed: {problem.reason}",
                also=[Reason("this run needs the file", run.entry)],
                help="correct the file; the settings in it could not be checked",
            )
