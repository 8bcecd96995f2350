from collections.abc import Iterator, Sequence

from trainlint.knowledge import signatures
from trainlint.knowledge.renames import rename_of
from trainlint.knowledge.requirements import completed
from trainlint.model import (
    Conditions,
    Finding,
    Reason,
    RejectedArgument,
    Remedy,
    RemoveKey,
    Rule,
    Run,
    Signature,
    Truth,
)
from trainlint.model.versions import release
from trainlint_rules._names import USE_THE_COUNT, install_accepting, nearest
from trainlint_rules.launch._rewrites import REWRITES, is_given, renaming

UNUSED_FLAGS = "Some specified arguments are not used by the HfArgumentParser"
UNUSED_KEYS = "Some keys are not used by the HfArgumentParser"
UNKNOWN_IN_YAML = "had unknown keys"
LAUNCHER = "accelerate launch"
LAUNCHER_CONFIG = "accelerate.ClusterConfig"
CONVERTED_KEYS = ("fp16", "dynamo_backend")
"""Old keys that accelerate converts before it checks its config."""
UNEXPECTED = "got an unexpected keyword argument"
DASHES = "-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}"
"""What a flag may start with once it has been through a word processor."""
LABELS = {"name": "this argument is unknown", "attribute": "it is read here", "override": "this lacks the parameter"}


class UnknownArgument(Rule):
    """A flag, config key or keyword is not accepted by its receiver.

    The receiver is the script's own parser, a framework, `accelerate launch` for its YAML, or a class of transformers,
    TRL, peft or accelerate. For the libraries, generated tables say which release accepts which name, so a renamed or
    removed argument is found as well as a misspelt one. So is code that still reads a removed argument as an
    attribute, and an override of `compute_loss` that lacks a keyword which Trainer passes.

    It is a warning where the version is unknown or newer than the tables, and no tabled release accepts the name.
    Where only some of the releases that may be installed refuse it, it is listed as not checked.

    ## Example

    ```python
    TrainingArguments(evaluation_strategy="steps")  # transformers 4.51 and later call it eval_strategy
    ```

    ## Remedy

    Use the replacement that the finding names. Where it knows none, it names a release that accepts the argument.

    ## Fix safety

    Safe for a documented rename, and for `warmup_ratio` and `group_by_length` where the value is spelt out beside the
    name. Unsafe for a guessed spelling, and for removing an argument that had an effect.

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
        Signature(rf"(__init__|compute_loss|_checkpointing_enable|_set_gradient_checkpointing)\(\) {UNEXPECTED}"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        found = [
            one for one in (*run.rejected, *_accelerate_keys(run)) if one.fault in LABELS and not one.from_launcher
        ]
        found = [argument for argument in found if argument.rejected.holds >= Truth.MAYBE]
        for argument in found:
            conditions, rejected = Conditions(), argument.rejected
            conditions.add(rejected.holds, (Reason(LABELS[argument.fault], argument.span),), rejected.why_unknown)
            advice, remedies = _ways_out(run, argument, found)
            lacks = "has no attribute" if argument.fault == "attribute" else "does not accept"
            yield from self.report(
                conditions,
                "the run",
                f"stop: {argument.receiver} {lacks} `{argument.name}`",
                also=rejected.reasons,
                symptom=_symptom(argument),
                remedies=remedies,
                help=advice,
            )


def _ways_out(run: Run, argument: RejectedArgument, found: Sequence[RejectedArgument]) -> tuple[str, list[Remedy]]:
    name, knowing = _plain(argument.name), _knowing(run, argument)
    if argument.fault == "override":
        use = f" and use it: {USE_THE_COUNT}" if name == "num_items_in_batch" else ", and pass it on"
        return argument.advice or f"add the parameter `{name}=None`{use}", []
    listed = (one for table in _tables(run, argument) for one in table.names)
    spellings = {_plain(one): one for one in (*listed, *argument.accepted)}
    if name in spellings and (written := _spelt_like(argument.name, spellings[name])) != argument.name:
        return _respelt(argument, written, is_sure=False)
    if renamed := next((new for new in rename_of(name).to if new in (knowing.names if knowing else spellings)), None):
        if argument.fault == "name" and is_given(run, renamed):
            return _removal(argument, f"remove it: `{renamed}` is set too")
        return _respelt(argument, _spelt_like(argument.name, spellings[renamed]), is_sure=bool(knowing))
    if moved := argument.advice or _moved(run, argument, name):
        return moved, []
    if not knowing:
        if close := nearest(name, spellings.keys() - {name}):
            return _respelt(argument, _spelt_like(argument.name, spellings[close]), is_sure=False)
        return "remove it, or correct its name", []
    version, accepting = run.versions[knowing.library(name)], knowing.releases_accepting(name)
    is_removed = version.low is not None and any(release(one) < version.low for one in accepting)
    if is_removed and (advice := rename_of(name).advice):
        rewrite = REWRITES.get(name) if argument.fault == "name" and version.library == "transformers" else None
        remedies = list(rewrite(run, argument)) if rewrite else []
        return (remedies[0].title, remedies) if remedies else _removal(argument, advice)
    # One release for all of the run's arguments, as far as there is one.
    for other in found:
        if (table := _knowing(run, other)) and table.library(_plain(other.name)) == version.library:
            accepting = (
                tuple(one for one in accepting if one in table.releases_accepting(_plain(other.name))) or accepting
            )
    install = completed(install_accepting(version, accepting), run.versions)
    if not install or not install.changes:
        return "remove it", []
    advice = f"remove it, or {install.title}"
    return advice, [Remedy(advice, install.changes)]


def _respelt(argument: RejectedArgument, written: str, is_sure: bool) -> tuple[str, list[Remedy]]:
    advice = f"write `{written}`" if is_sure else f"did you mean `{written}`?"
    return advice, [Remedy(f"write `{written}`", renaming(argument, written), safe=is_sure and argument.rejected.known)]


def _removal(argument: RejectedArgument, advice: str) -> tuple[str, list[Remedy]]:
    if argument.span and argument.fault == "name" and advice.startswith("remove it"):
        return advice, [Remedy(advice.replace("it", f"`{argument.name}`", 1), (RemoveKey(argument.span),))]
    return advice, []


def _tables(run: Run, argument: RejectedArgument) -> Iterator[signatures.Signature]:
    return filter(None, (signatures.signature(key, run.versions) for key in argument.tables))


def _knowing(run: Run, argument: RejectedArgument) -> signatures.Signature | None:
    """A name that some release has is no slip of the keyboard."""
    return next((table for table in _tables(run, argument) if table.ever_accepts(_plain(argument.name))), None)


def _accelerate_keys(run: Run) -> Iterator[RejectedArgument]:
    written = run.launch.accelerate_file if run.launch else None
    table = signatures.signature(LAUNCHER_CONFIG, run.versions) if written else None
    if written and table and written.fact("compute_environment").is_(None, "LOCAL_MACHINE") is Truth.YES:
        for name, node in written.entries.items():
            if name not in CONVERTED_KEYS:
                yield RejectedArgument(name, node.key_span, LAUNCHER, table.rejects(name), tables=(LAUNCHER_CONFIG,))


def _plain(name: str) -> str:
    return name.lstrip(DASHES).replace("-", "_")


def _spelt_like(written: str, accepted: str) -> str:
    """A flag stays a flag. Underscores are kept, since older parsers take nothing else."""
    if not written.startswith(tuple(DASHES)):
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
    if argument.fault == "attribute":
        return f"AttributeError: '{receiver}' object has no attribute '{name}'"
    if receiver == "argparse":
        return f"error: unrecognized arguments: {name}"
    if receiver == LAUNCHER:
        return f"ValueError: The config file {UNKNOWN_IN_YAML} (['{name}'])"
    if "swift" in receiver.lower():
        return f"ValueError: remaining_argv: ['{name}']"
    if name.startswith(tuple(DASHES)):
        return f"ValueError: {UNUSED_FLAGS}: ['{name}']"
    if receiver.endswith("()"):
        return f"TypeError: {receiver.split()[-1]} {UNEXPECTED} '{name}'"
    if receiver == "from_pretrained":
        return f"TypeError: __init__() {UNEXPECTED} '{name}'"
    if receiver.endswith("Parser") or not receiver.isidentifier() or receiver.islower():
        return f"ValueError: {UNUSED_KEYS}: ['{name}']"
    return f"TypeError: {receiver}.__init__() {UNEXPECTED} '{name}'"
