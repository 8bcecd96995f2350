from collections.abc import Iterator
from contextlib import suppress

from trainlint.model import Conditions, Finding, Reason, RejectedArgument, Remedy, Rule, Run, Signature
from trainlint_rules._names import nearest
from trainlint_rules._step import rewrite

MAX_LISTED_CHOICES = 12


class InvalidArgumentValue(Rule):
    """A flag or a trainer's argument has a value that its receiver refuses.

    argparse and `HfArgumentParser` refuse a value of the wrong type, one that is not among the choices, and a flag
    that has none. `TrainingArguments` refuses an unknown strategy, scheduler or optimizer, wherever it comes from. That
    includes a bare `no` in YAML, which is read as false.

    For the libraries' arguments, generated tables give each release's types and choices. It is a warning where the
    version is unknown or newer than the tables, and every tabled release refuses the value. It is a warning too where
    the value is an empty shell variable, which its user may yet fill.

    ## Example

    ```sh
    python train.py --max_steps 1e4 --save_strategy epochs
    ```

    ## Remedy

    Write the value that the finding suggests, or another of those that it lists.

    ## Fix safety

    Unsafe: the new value is a guess at what was meant.

    ## Source

    `hf_argparser.py` and `training_args.py` in the releases that `docs/versions.md` lists. Run on a CPU with
    transformers 4.57.6.
    """

    code = "TL410"
    name = "invalid-argument-value"
    evidence = "cpu"
    signatures = (
        Signature(r"error: argument \S+: (invalid (choice|\S+ value)|Truthy value expected|expected one argument)"),
        Signature(r" is not a valid \w+, please select one of \["),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for argument in run.rejected:
            if argument.fault != "value":
                continue
            given, meant = argument.value.value, _meant(argument)
            conditions = Conditions()
            conditions.add(
                argument.rejected.holds, (Reason("it is refused", argument.span),), argument.rejected.why_unknown
            )
            if not given and _is_left_blank(argument, run):
                conditions.doubt("whether the empty variable after it is given a value before the job starts")
            advice = f"write `{meant}`" + (", in quotes: YAML reads the bare word as false" if given is False else "")
            what = f"{given!r} for" if argument.value.known else "a bare"
            yield from self.report(
                conditions,
                "the run",
                f"stop: {argument.receiver} does not accept {what} `{argument.name}`",
                also=(*argument.value.reasons[1:], *argument.rejected.reasons),
                symptom=argument.error,
                remedies=[] if meant is None else [Remedy(advice, rewrite(argument.value, meant))],
                help=_otherwise(argument) if meant is None else advice,
            )


def _is_left_blank(argument: RejectedArgument, run: Run) -> bool:
    """Its span is the flag's where it has no value, and else the value's."""
    blanks = run.launch.before_blanks if run.launch else ()
    return argument.span in blanks or (bool(blanks) and argument.value.value == "")


def _meant(argument: RejectedArgument) -> object:
    given = argument.value.value
    if argument.accepted:
        return "no" if given is False and "no" in argument.accepted else nearest(str(given), argument.accepted)
    with suppress(ValueError):
        if "invalid int" in argument.error and float(str(given)).is_integer():
            return int(float(str(given)))
    return None


def _otherwise(argument: RejectedArgument) -> str:
    if not argument.value.known:
        return "give the flag a value"
    if 0 < len(argument.accepted) <= MAX_LISTED_CHOICES:
        return f"write one of {', '.join(f'`{choice}`' for choice in argument.accepted)}"
    close = nearest(str(argument.value.value), argument.accepted, 0)
    return f"write one that it takes, such as `{close}`" if close else "write a value of the type that it takes"
