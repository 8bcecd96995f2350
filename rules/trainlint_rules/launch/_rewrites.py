"""Edits for the removed arguments whose replacement takes another value, or takes the same one only sometimes."""

from collections.abc import Iterator

from trainlint.model import Change, RejectedArgument, Remedy, RemoveKey, Run, SetValue, Span
from trainlint_rules._deepspeed import numeric
from trainlint_rules._names import respell

STRATEGY = "train_sampling_strategy"
OFF, ON = ("false", "no", "f", "n", "0", "none"), ("true", "yes", "t", "y", "1")


def renaming(argument: RejectedArgument, written: str) -> tuple[Change, ...]:
    in_python = argument.span is not None and argument.span.path.endswith((".py", ".ipynb"))
    return respell(argument.span, argument.name, written, may_hold_value=in_python)


def is_given(run: Run, name: str) -> bool:
    return run.arguments[name].span is not None


def _as_written(argument: RejectedArgument, name: str) -> str:
    return f"--{name}" if argument.name.startswith("-") else name


def _own_literal(argument: RejectedArgument) -> Span | None:
    """The value's text, where it stands right after the name, so that it is the same in every run."""
    name, value = argument.span, argument.value.literal
    if not (name and value and argument.value.known):
        return None
    is_beside = (value.path, value.cell, value.line) == (name.path, name.cell, name.line) and value.column > name.column
    return value if is_beside and argument.rejected.known else None


def _warmup_ratio(run: Run, argument: RejectedArgument) -> Iterator[Remedy]:
    """`warmup_steps` reads 1 as one step. Given both, transformers 4 takes the steps, and 5.0 to 5.14 the ratio."""
    ratio, steps = numeric(argument.value.value), run.arguments["warmup_steps"]
    if not argument.span or (ratio is not None and not (isinstance(ratio, int | float) and 0 <= ratio < 1)):
        return
    is_sure = ratio is not None and _own_literal(argument) is not None and numeric(steps.value) == 0
    if not is_given(run, "warmup_steps"):
        written = _as_written(argument, "warmup_steps")
        yield Remedy(f"write `{written}`, which takes a ratio below 1", renaming(argument, written), safe=is_sure)
    elif is_sure and steps.literal:
        yield Remedy("give the ratio to `warmup_steps`", (SetValue(steps.literal, ratio), RemoveKey(argument.span)))
    else:
        yield Remedy(f"remove `{argument.name}`: `warmup_steps` is set too", (RemoveKey(argument.span),))


def _group_by_length(run: Run, argument: RejectedArgument) -> Iterator[Remedy]:
    literal, word, written = _own_literal(argument), str(argument.value.value).lower(), _as_written(argument, STRATEGY)
    title = f'set `{STRATEGY}` to "group_by_length" instead'
    if argument.span and literal and word in OFF:
        yield Remedy(f"remove `{argument.name}`", (RemoveKey(argument.span),), safe=True)
    elif is_given(run, STRATEGY) or not renaming(argument, written):
        return
    elif literal and word in ON:
        yield Remedy(title, (*renaming(argument, written), SetValue(literal, "group_by_length")), safe=True)
    elif argument.value.value is True and argument.name.startswith("-") and not argument.value.reasons:
        is_shell = argument.span is not None and not argument.span.path.endswith(".py")
        yield Remedy(
            title, renaming(argument, f"{written} group_by_length") if is_shell else (), argument.rejected.known
        )


REWRITES = {"warmup_ratio": _warmup_ratio, "group_by_length": _group_by_length}
