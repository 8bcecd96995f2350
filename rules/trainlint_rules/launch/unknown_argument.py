from collections.abc import Iterator

from trainlint.knowledge import signatures
from trainlint.knowledge.renames import rename_of
from trainlint.model import Finding, Reason, RejectedArgument, Remedy, RemoveKey, Rule, Run, Signature, Truth
from trainlint_rules._names import install_accepting, nearest, respell

UNUSED_FLAGS = "Some specified arguments are not used by the HfArgumentParser"
UNUSED_KEYS = "Some keys are not used by the HfArgumentParser"
UNKNOWN_IN_YAML = "had unknown keys"
LAUNCHER = "accelerate launch"
LAUNCHER_CONFIG = "accelerate.ClusterConfig"
CONVERTED_KEYS = ("fp16", "dynamo_backend")
"""Old keys that accelerate converts before it checks its config."""
UNEXPECTED = "got an unexpected keyword argument"


class UnknownArgument(Rule):
    """A flag, config key or keyword is not accepted by its receiver.

    The receiver is the script's own parser, a framework, `accelerate launch` for its YAML, or a class of transformers,
    TRL, peft or accelerate. For the libraries, generated tables say which release accepts which name, so a renamed or
    removed argument is found as well as a misspelt one.

    It is a warning where the version is unknown or newer than the tables, and no tabled release accepts the name.
    Nothing is reported where only some releases in a version range refuse it.

    ## Example

    ```python
    TrainingArguments(evaluation_strategy="steps")  # transformers 4.51 and later call it eval_strategy
    ```

    ## Remedy

    Use the name that the finding suggests, or install a release that accepts the argument.

    ## Fix safety

    Safe for a documented rename. Unsafe for a guessed spelling, and for removing the argument.

    ## Source

    The tables are generated from the source of the libraries' releases; `docs/versions.md` lists them.
    """

    code = "TL404"
    name = "unknown-argument"
    evidence = "cpu"
    signatures = (
        Signature(rf"{UNUSED_FLAGS}|{UNUSED_KEYS}"),
        Signature(r"error: unrecognized arguments: |ValueError: remaining_argv: "),
        Signature(rf"The config file at .* {UNKNOWN_IN_YAML}"),
        Signature(rf"(__init__|compute_loss|_checkpointing_enable)\(\) {UNEXPECTED}"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for argument in (*run.rejected, *_accelerate_keys(run)):
            if not argument.from_launcher and argument.rejected.holds >= Truth.MAYBE:
                yield self._report(run, argument)

    def _report(self, run: Run, argument: RejectedArgument) -> Finding:
        tables = list(filter(None, (signatures.signature(key, run.versions) for key in argument.tables)))
        name, rejected = _plain(argument.name), argument.rejected
        spellings = {_plain(one): one for table in tables for one in table.names} | {
            _plain(one): one for one in argument.accepted
        }
        renamed = next((new for new in rename_of(name).to if new in spellings), None)
        knowing = next((table for table in tables if table.ever_accepts(name)), None)
        moved = argument.advice or _moved(run, argument, name)
        # A name that some release had, or that a neighbour takes, is no slip of the keyboard.
        undashed = name if name in spellings and "-" in argument.name.lstrip("-") else None
        better = renamed or undashed or (None if knowing or moved else nearest(name, spellings.keys() - {name}))
        remedies, advice = [], moved or rename_of(name).advice
        if better:
            written = _spelt_like(argument.name, spellings[better])
            in_python = argument.span is not None and argument.span.path.endswith((".py", ".ipynb"))
            edits = respell(argument.span, argument.name, written, may_hold_value=in_python)
            remedies += [Remedy(f"write `{written}`", edits, safe=bool(renamed))] if edits else []
            advice = f"write `{written}`" if renamed else f"did you mean `{written}`?"
        elif argument.span and advice.startswith("remove it"):
            remedies.append(Remedy(f"remove `{argument.name}`", (RemoveKey(argument.span),)))
        if knowing:
            other = install_accepting(run.versions[knowing.library(name)], knowing.releases_accepting(name))
            # Where no edit applies, the advice must not be lost behind a change of version.
            remedies.append(Remedy(f"{advice}, or {other.title}", other.changes) if advice and not remedies else other)
        outcome = "will stop" if rejected.known else "may stop"
        return self.finding(
            "error" if rejected.known else "warning",
            f"the run {outcome}: {argument.receiver} does not accept `{argument.name}`",
            (Reason("this argument is unknown", argument.span), *rejected.reasons),
            symptom=_symptom(argument),
            unknowns=() if rejected.known else (rejected.why_unknown,),
            remedies=remedies,
            help=advice or "remove it, or correct its name",
        )


def _accelerate_keys(run: Run) -> Iterator[RejectedArgument]:
    written = run.launch.accelerate_file if run.launch else None
    table = signatures.signature(LAUNCHER_CONFIG, run.versions) if written else None
    if written and table and written.fact("compute_environment").is_(None, "LOCAL_MACHINE") is Truth.YES:
        for name, node in written.entries.items():
            if name not in CONVERTED_KEYS:
                yield RejectedArgument(name, node.key_span, LAUNCHER, table.rejects(name), tables=(LAUNCHER_CONFIG,))


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _spelt_like(written: str, accepted: str) -> str:
    """A flag stays a flag. Underscores are kept, since older parsers take nothing else."""
    if not written.startswith("-"):
        return _plain(accepted)
    return accepted if accepted.startswith("-") else f"--{accepted}"


def _moved(run: Run, argument: RejectedArgument, name: str) -> str:
    """TRL moved many of its trainers' keywords into their configs."""
    for key in argument.tables:
        config = key.removesuffix("Trainer") + "Config"
        table = signatures.signature(config, run.versions) if key.endswith("Trainer") else None
        for new in (name, *rename_of(name).to):
            if table and table.accepts(new) is Truth.YES:
                return f"pass `{new}` to `{config.partition('.')[2]}`"
    return ""


def _symptom(argument: RejectedArgument) -> str:
    name, receiver = argument.name, argument.receiver
    if receiver == "argparse":
        return f"error: unrecognized arguments: {name}"
    if receiver == LAUNCHER:
        return f"ValueError: The config file {UNKNOWN_IN_YAML} (['{name}'])"
    if "swift" in receiver.lower():
        return f"ValueError: remaining_argv: ['{name}']"
    if name.startswith("-"):
        return f"ValueError: {UNUSED_FLAGS}: ['{name}']"
    if receiver.endswith("()"):
        return f"TypeError: {receiver.split()[-1]} {UNEXPECTED} '{name}'"
    if receiver == "from_pretrained":
        return f"TypeError: __init__() {UNEXPECTED} '{name}'"
    if receiver.endswith("Parser") or not receiver.isidentifier() or receiver.islower():
        return f"ValueError: {UNUSED_KEYS}: ['{name}']"
    return f"TypeError: {receiver}.__init__() {UNEXPECTED} '{name}'"
