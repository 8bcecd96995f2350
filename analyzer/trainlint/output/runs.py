"""`trainlint show`: each run's effective settings, and the line or default that decided each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from trainlint.model import Fact, Reach, Reason, Run, Span, Truth, Version
from trainlint.output.json_report import dumps, entry_name, problem_json, reach_json, reason_json
from trainlint.output.summary import besides_the_stop, how_far
from trainlint.output.text import Style, pad, place, printable, problem_line, relative, width, without_cwd

MAX_ALIGNED_VALUE = 28
_ALWAYS_SHOWN = ("torch", "transformers")


def runs_json(runs: Sequence[Run]) -> str:
    return dumps({"runs": [_run_json(run) for run in runs]})


def runs_text(runs: Sequence[Run], style: Style) -> str:
    return (
        "\n\n".join("\n".join(_run_text(run, style)) for run in runs) + "\n" if runs else "No training run was found.\n"
    )


def effective_settings(run: Run) -> dict[str, Fact[object]]:
    checkpointing = run.checkpointing
    mode: Fact[object] = checkpointing.reentrant.map(lambda reentrant: "reentrant" if reentrant else "non-reentrant")
    return {
        "model": run.model.name,
        "processes": run.processes,
        "sharding": run.sharding,
        "precision": run.precision,
        "weights": run.model.dtype,
        "adapter": run.model.adapter,
        "quantization": run.model.quantization,
        "attention": run.model.attention,
        "checkpointing": checkpointing.enabled,
        "checkpoint_mode": Fact.of("none") if checkpointing.enabled.value is False else mode,
        "gpu": run.gpu.map(lambda gpu: gpu.name),
    }


def _versions(run: Run) -> dict[str, Fact[object]]:
    sharded = ["deepspeed"] if run.deepspeed.configs else []
    adapted = ["peft"] if any(kind != "none" for kind in run.model.adapter.values) else []
    libraries = dict.fromkeys((*_ALWAYS_SHOWN, *sharded, *adapted, *sorted(run.versions.libraries)))
    return {library: _version_fact(run.versions[library]) for library in libraries}


def _version_fact(version: Version) -> Fact[object]:
    if not version.text:
        return Fact.unknown("not pinned or installed; see --target and --python")
    return Fact.of(version.text, *filter(None, [version.source]))


def _run_json(run: Run) -> dict[str, object]:
    from trainlint.output.memory import memory_json

    return {
        **reach_json(_reach(run)),
        "launcher": run.launch.launcher if run.launch else None,
        "script": relative(run.launch.script) if run.launch and run.launch.script else None,
        "framework": run.framework,
        "trains": _trains(run),
        "settings": _facts_json(effective_settings(run)),
        "versions": _facts_json(_versions(run)),
        **memory_json(run),
        "unchecked": [problem_json(problem) for problem in (*run.unreadable, *run.unchecked)],
    }


def _reach(run: Run) -> Reach:
    return run.reach or Reach(run.entry or Span(""))


def _trains(run: Run) -> bool | None:
    """None where no training was seen, in a run that was not seen whole."""
    return _reach(run).trains and (run.trains.holds >= Truth.MAYBE or None)


def _facts_json(facts: Mapping[str, Fact[object]]) -> dict[str, object]:
    return {
        name: {
            "known": fact.known,
            "value": fact.value,
            "candidates": list(fact.values),
            "reasons": [reason_json(reason) for reason in fact.reasons],
            "why_unknown": "" if fact.known else without_cwd(fact.why_unknown),
        }
        for name, fact in facts.items()
    }


def _run_text(run: Run, style: Style) -> Iterator[str]:
    from trainlint.output.memory import memory_lines

    launch = run.launch
    target = launch and (launch.tool or launch.module or (launch.script and relative(launch.script)))
    how = f"{launch.launcher} {target or '(unknown script)'}" if launch else "no launch command"
    framework = None if run.framework == target else run.framework
    about = ", ".join(filter(None, (how, framework, run.trainer.value or run.driver.value)))
    yield style(printable(f"run {entry_name(run.entry or Span(''))} ({about})"), "bold")
    facts = {name.replace("_", " "): fact for name, fact in {**effective_settings(run), **_versions(run)}.items()}
    values = {name: printable(_value(fact)) for name, fact in facts.items()}
    name_cells = max(map(len, facts))
    value_cells = max(width(value) for value in ["", *values.values()] if width(value) <= MAX_ALIGNED_VALUE)
    for name, fact in facts.items():
        value = pad(values[name], value_cells)
        source = style(printable(without_cwd(_source(fact))), "dim")
        yield f"  {pad(name, name_cells)}  {value if fact.known else style(value, 'warning')}  {source}".rstrip()
    yield from memory_lines(run, style) if _trains(run) else ()
    yield f"  {printable(how_far(_reach(run)))}"
    for problem in besides_the_stop((*run.unreadable, *run.unchecked), [_reach(run)]):
        yield f"  {style('not checked:', 'dim')} {problem_line(problem)}"


def _value(fact: Fact[object]) -> str:
    words = [("on" if value else "off") if isinstance(value, bool) else str(value) for value in fact.values]
    return "unknown" if fact.open or not words or None in fact.values else " or ".join(words)


def _source(fact: Fact[object]) -> str:
    cited = dict.fromkeys(map(_cited, fact.reasons[:3]))
    return "; ".join(filter(None, [*([] if fact.known else [fact.why_unknown]), *cited]))


def _cited(reason: Reason) -> str:
    return place(reason.span, column=False) if reason.span else reason.text
