import re
from collections.abc import Iterator

from trainlint.knowledge.launchers import LIBRARIES, Parser, distributed_types, parsers, releases_of
from trainlint.knowledge.tables import load
from trainlint.model import Finding, Launch, Node, Obstacle, Reason, Remedy, Rule, Run, SetValue, Signature, Word
from trainlint_rules._names import nearest, respell
from trainlint_rules.launch._faults import obstacles, remove_flag, report_faults


class LauncherRefuses(Rule):
    """The launcher refuses one of its flags, its config or its hostfile.

    It stops before any process starts. The rule finds:

    - a flag that the pinned `torchrun`, `torch.distributed.launch`, `accelerate launch` or `deepspeed` lacks, or a
      value that is not the number or one of the choices that it takes;
    - a flag of the script, such as `--r`, that is the start of several of the launcher's own. argparse refuses it
      even after the script's name, in some releases of Python, so this is a warning;
    - an accelerate config with no `num_processes`, no valid `distributed_type`, `gpu_ids` that is not text, or an
      unquoted `mixed_precision: no`;
    - a DeepSpeed hostfile with a line that is not `HOST slots=N`, or with a host twice.

    ## Example

    ```sh
    torchrun --nproc_per_node 8 --use_env train.py
    ```

    ## Remedy

    Use the launcher's own spelling, or remove the flag. In YAML, put `'no'` and `'0'` in quotes.

    ## Fix safety

    Unsafe: launchers count differently. `--num_processes` is for all nodes, and `--nproc_per_node` for each.

    ## Source

    The flags are generated from the parser of each release: torch from 1.10, accelerate from 0.16 and DeepSpeed from
    0.7. The tests compare them, and the refusals of configs, with the real launchers. The refusal of a script's flag
    was run on Python 3.10.13, 3.11.7, 3.12.1 and 3.13.0.
    """

    code = "TL407"
    name = "launcher-refuses"
    evidence = "cpu"
    signatures = (
        Signature(r"error: ambiguous option: "),
        Signature(r"unrecognized arguments:", r"\b(torchrun|accelerate <command> \[<args>\]|deepspeed): error"),
        Signature(r"is not a valid DistributedType|manually pass in `--num_processes`|`distributed_type` must be"),
        Signature(r"Hostfile contains (a bad entry|multiple entries)"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        yield from report_faults(self, obstacles(run, "launcher"))
        if run.launch and run.launch.launcher in LIBRARIES:
            yield from report_faults(self, _flag_faults(run, run.launch))
        if run.launch and run.launch.accelerate_file and run.launch.accelerate:
            yield from report_faults(
                self, _config_faults(run.launch, run.launch.accelerate_file, run.launch.accelerate)
            )


def _flag_faults(run: Run, launch: Launch) -> Iterator[Obstacle]:
    """The newest release that the pins allow is the one that gets installed, so it decides."""
    releases = releases_of(launch.launcher, run.versions)
    *older, newest = parsers(launch.launcher, releases)
    version = releases.version
    flags = [word for word in launch.flags if word.text != "--"]
    for word in flags:
        spelling = _spelling(word)
        if refused := _refusal(newest, spelling, launch):
            outcome, symptom, value = refused
            is_everywhere = all(_refusal(parser, spelling, launch) for parser in older)
            doubt = releases.gap if is_everywhere else f"which {version.library} release is installed"
            if symptom.startswith("ambiguous") and len({flag.name for flag in newest.matching(spelling).values()}) == 1:
                doubt = "whether Python's argparse takes two spellings of one flag for two flags"
            place = Reason("the value is given here", value.span) if value else Reason("the flag", word.span)
            reasons = (place, *(value or word).via, version.cited("has this parser"))
            advice, remedy = ("correct the value", None) if value else _instead(launch, word, newest)
            yield Obstacle(launch.launcher, outcome, reasons, advice, f"error: {symptom}", remedy, doubt)
    for word in launch.arguments if launch.target and len(flags) == len(launch.flags) else ():
        if word.text == "--":
            break
        spelling = _spelling(word)
        if re.fullmatch(r"--[\w-]+", spelling) and len(matches := newest.matching(spelling)) > 1:
            yield Obstacle(
                launch.launcher,
                f"take the script's {spelling} for an abbreviation of its own flags, and refuse it",
                (Reason("the flag", word.span),),
                "give the flag a longer name, or put `--` before the script's name",
                f"error: ambiguous option: {spelling} could match {', '.join(list(matches)[:2])}",
                doubt="which release of Python runs the launcher",
            )


def _spelling(word: Word) -> str:
    return (word.text or word.prefix).partition("=")[0] if word.text or word.assigned else ""


def _refusal(parser: Parser, spelling: str, launch: Launch) -> tuple[str, str, Word | None] | None:
    """The outcome, what argparse says, and the value if that is at fault."""
    matches = list(parser.matching(spelling).values())
    if len(matches) != 1:
        symptom = "ambiguous option" if matches else "unrecognized arguments"
        return f"refuse the {'ambiguous' if matches else 'unknown'} flag {spelling}", f"{symptom}: {spelling}", None
    takes, value = matches[0].takes, launch.options.get(matches[0].name)
    # A flag with no value may have lost it to a variable that the user is meant to fill in.
    if value is None or value.text in (None, "", "true") or re.search(r"[<{]|xx|XX", value.text or ""):
        return None
    if takes == "int" and not re.fullmatch(r"\s*[-+]?[\d_]+\s*", value.text or ""):
        return f"refuse `{value.text}` for {spelling}, which takes a whole number", "invalid int value", value
    if isinstance(takes, list) and value.text not in takes:
        return f"refuse `{value.text}` for {spelling}, which takes one of {', '.join(takes)}", "invalid choice", value
    return None


def _instead(launch: Launch, word: Word, parser: Parser) -> tuple[str, Remedy | None]:
    spelling = _spelling(word)
    name = spelling.lstrip("-").replace("-", "_")
    same = (f"--{other}" for names in load("commands")["counterparts"] if name in names for other in names)
    if meant := next(filter(parser.flags.__contains__, same), None) or nearest(spelling, parser.flags):
        return f"did you mean `{meant}`?", Remedy(f"use `{meant}`", respell(word.literal, spelling, meant, True))
    removal = remove_flag(launch, name, word) if name == "use_env" else None
    return "remove it, or put it after the script's name if it is the script's", removal


def _config_faults(launch: Launch, file: Node, settings: Node) -> Iterator[Obstacle]:
    """`load_config_from_file` and `_validate_launch_command`, which agree in this from accelerate 0.16 to 1.16."""
    if file.open or file.fact("compute_environment").value == "AMAZON_SAGEMAKER":
        return
    kind, ids, precision = (file.get(key) for key in ("distributed_type", "gpu_ids", "mixed_precision"))
    config = (Reason("the config", file.span), Reason("the launch", launch.span))
    if kind is None:
        symptom = "ValueError: A `distributed_type` must be specified in the config file."
        yield Obstacle("accelerate", "refuse a config with no `distributed_type`", config, "add it", symptom)
    elif isinstance(kind.value, str) and kind.value not in distributed_types():
        meant = nearest(kind.value, distributed_types())
        symptom = f"ValueError: '{kind.value}' is not a valid DistributedType"
        yield _misspelt(kind, f"refuse `{kind.value}` for `distributed_type`", symptom, meant)
    if settings.open:  # Flags that are not known may set the rest.
        return
    if kind and kind.known and kind.value != "NO" and not settings.get("num_processes"):
        symptom = "ValueError: You need to manually pass in `--num_processes` using this config yaml."
        advice = "set `num_processes` in the config, or pass `--num_processes`"
        yield Obstacle("accelerate", "refuse a config with no `num_processes`", config, advice, symptom)
    if ids and ids.known and not isinstance(ids.value, str | None) and "gpu_ids" not in launch.options:
        listed = ids.plain()
        text = ",".join(map(str, listed)) if isinstance(listed, list | tuple) else str(listed)
        yield _misspelt(ids, "crash on `gpu_ids` that is not text", "AttributeError: no attribute 'split'", text)
    if precision and precision.value is False and "mixed_precision" not in launch.options:
        symptom = "AttributeError: 'bool' object has no attribute 'lower'"
        yield _misspelt(precision, "crash on `mixed_precision`, which YAML reads as false", symptom, "no")


def _misspelt(node: Node, outcome: str, symptom: str, meant: str | None) -> Obstacle:
    advice = f"write `'{meant}'`" if meant else f"use one of {', '.join(distributed_types())}"
    remedy = Remedy(advice, (SetValue(node.span, meant),)) if meant and node.span else None
    return Obstacle("accelerate", outcome, (Reason("it is set here", node.span),), advice, symptom, remedy)
