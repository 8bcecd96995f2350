from collections.abc import Iterator
from itertools import groupby

from trainlint.model import Break, Conditions, Finding, Reason, Remedy, Rule, Run, Signature, UseLfLineEnds, Word

# For each kind of mistake: the part that its line plays, and the cure.
WORDING = {
    "space": ("this backslash does not end the line", "end the line with the backslash"),
    "comment": ("a comment ends the command", "put the comment in backticks and continue the line"),
    "blank-line": ("a blank line follows this backslash", "remove the blank line"),
    "missing-backslash": ("this line has no backslash", "end the line with a backslash"),
    "glued": ("no space sets this word apart from the next line's flag", "put a space before the backslash"),
    "crlf": ("this backslash escapes a carriage return", "save the file with LF line ends"),
}
NAMED_FLAGS = 3


class BrokenContinuation(Rule):
    r"""A launch command ends before the lines that were meant to continue it.

    A backslash continues a command only if it is the last character of its line, and only onto the next line. A space
    after it, a CRLF line end, a comment or a blank line in between, or no backslash at all, ends the command. The job
    then stops on a missing argument, or trains with defaults in place of the lost flags. With no space on either side
    of the line break, the next flag is lost too: it becomes part of the last word.

    It is an error where flags are lost. A space after the last backslash loses none, but passes a stray argument, and
    is a warning.

    ## Example

    ```sh
    torchrun --nproc_per_node 8 train.py \
        # --fp16 \
        --deepspeed zero3.json
    ```

    ## Remedy

    Join the lines. To comment out a flag, put it in backticks (`` `# --fp16` \ ``), or keep the flags in an array.

    ## Fix safety

    Unsafe: the lost flags take effect, which changes what a job that did start will do.

    ## Source

    The POSIX shell's rules for backslashes and comments. The tests compare each form, and its fix, with real bash.
    """

    code = "TL403"
    name = "broken-continuation"
    evidence = "cpu"
    signatures = (
        Signature(r": --?[A-Za-z][\w.-]*(=\S*)?: (command )?not found"),
        Signature(r"\$'\\r': command not found"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        # A command with a comment above each flag has one mistake, made many times.
        for _, alike in groupby(run.launch.breaks if run.launch else (), lambda cut: (cut.kind, bool(cut.lost))):
            yield from self._report(list(alike))

    def _report(self, breaks: list[Break]) -> Iterator[Finding]:
        found, lost = breaks[0], [word for cut in breaks for word in cut.lost]
        label, cure = WORDING[found.kind]
        repairs = [UseLfLineEnds(found.span.path)] if found.kind == "crlf" else [cut.repair for cut in breaks]
        orphans = [] if found.kind == "glued" else lost[:1]
        conditions = Conditions(reasons=[Reason(label, found.span)])
        if not lost:
            conditions.doubt("whether its parser takes one")
        return self.report(
            conditions,
            "the command" if lost else "the script",
            f"be cut short, and not get {_named(lost)}" if lost else "stop on a stray argument",
            also=[
                *(Reason("this runs as a command of its own", word.span) for word in orphans),
                *(Reason("and again here", cut.span) for cut in breaks[1 : 1 + NAMED_FLAGS]),
            ],
            symptom=f"{lost[0].text or lost[0].prefix}: command not found" if orphans else "",
            remedies=[Remedy(cure, tuple(repair for repair in repairs if repair) if all(repairs) else ())],
            help=cure,
        )


def _named(lost: list[Word]) -> str:
    texts = [(word.text or word.prefix).partition("=")[0] for word in lost]
    names = [text for text in dict.fromkeys(texts) if text.startswith("--")] or texts[:1]
    more = f" and {len(names) - NAMED_FLAGS} more" if len(names) > NAMED_FLAGS else ""
    return ", ".join(names[:NAMED_FLAGS]) + more
