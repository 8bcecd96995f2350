"""Sets a run going: gives the program its arguments and environment, and follows it to its end."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from trainlint.model import Cause, Doubt, Launch, Plan, Problem, Reason, Truth, Versions, Word
from trainlint.model.launch import RANK_VARIABLES
from trainlint.script.convert import from_fact, from_node
from trainlint.script.evaluator import FIRST_BACKWARD, MAX_STEPS, Evaluator, OutOfSteps
from trainlint.script.library import TableLibrary
from trainlint.script.paths import PathEnded, Raised
from trainlint.script.process import WRITTEN, Process
from trainlint.script.stdlib import TABLES
from trainlint.script.stdlib.command_line import Argument
from trainlint.script.values import MISSING, Const, Site, Unknown, Value, constant, options
from trainlint.sources.documents import read_document
from trainlint.sources.ignores import folders_up
from trainlint.sources.pins import with_framework_ranges
from trainlint.sources.workspace import Workspace
from trainlint.stacks import configs
from trainlint.stacks.core import keys
from trainlint.stacks.core.copies import PATCHERS
from trainlint.stacks.core.logic import convert
from trainlint.stacks.core.recognise import is_trainer_arguments, trainer_framework
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.core.surface import Releases
from trainlint.stacks.frameworks import axolotl, diffusers, lightning, llamafactory, swift, trl  # noqa: F401
from trainlint.stacks.torch import batches, flash, spawners  # noqa: F401
from trainlint.stacks.transformers import lone_config
from trainlint.stacks.transformers.trainer import vendored

RECURSION_LIMIT = 8000
"""Each call that is evaluated takes a few dozen of Python's own frames."""

LIBRARIES = frozenset(
    {"torch", "transformers", "peft", "trl", "accelerate", "deepspeed", "flash_attn", "diffusers", "lightning"}
    | {"pytorch_lightning", "llamafactory", "llmtuner", "axolotl", "swift", "datasets", "bitsandbytes", "yaml"}
    | {"unsloth", "unsloth_zoo"}
)
FRAMEWORKS: dict[str, Callable[[RunState], None]] = {
    "llamafactory": llamafactory.train,
    "axolotl": axolotl.train,
    "swift": swift.train,
    "trl": trl.train,
}


def start(
    plan: Plan, workspace: Workspace, evaluator: Callable[[Process], Evaluator] = Evaluator, rank: int | None = None
) -> RunState:
    """A `rank` is given where ranks are compared. Otherwise the process is rank 0, and perhaps alone."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    state = RunState(plan, _process(plan, workspace, rank), evaluator)
    ev = state.ev
    ev.libraries = [TableLibrary(ev, [*TABLES, configs.table]), TableLibrary(state, [library])]
    ev.interfaces = Releases(state)
    for path, node in plan.launch.written.items() if plan.launch else ():
        content = from_node(node) if node else Unknown("the launch script writes it")
        ev.write(ev.process.changes, (WRITTEN, path), content)
    try:
        ev.paths.until(ev.end, lambda: _follow(state))
    except OutOfSteps:
        _stop(state, Doubt(f"evaluation stopped at its limit of {MAX_STEPS:,} steps", Cause.LIMIT), ev.site)
    except RecursionError:
        _stop(state, Doubt("evaluation stopped: the code is nested too deeply", Cause.LIMIT), ev.site)
    return state


def _follow(state: RunState) -> None:
    """Paths that train and then exit are merged with the one that goes on, unless that one trains as well."""
    ev = state.ev
    try:
        _enter(state)
    except PathEnded as ended:
        if ev.end.outcomes and state[keys.TRAINS] is MISSING:
            raise
        if not (isinstance(ended, Raised) and ended.succeeds):
            when = "" if state[keys.TRAINS].truth() else ", before it trains"
            _stop(state, f"with these settings the script stops here{when}", getattr(ended, "site", None))
    if state[keys.TRAINS] is not MISSING:
        ev.end.outcomes.clear()
        kept = set(map(constant, options(ev.latest[FIRST_BACKWARD])))
        for site, backward in ev.exits:
            if kept.isdisjoint(map(constant, options(backward))):
                state.uncheck("the path that ends here trains too, and was not checked", site and site.span)


def _stop(state: RunState, why: str, site: Site | None) -> None:
    state.note(keys.STOP, Const(Problem(site.span if site else state.plan.entry, str(why), Cause.of(why))))


def _enter(state: RunState) -> None:
    plan, ev = state.plan, state.ev
    launch, workspace = plan.launch, ev.process.workspace
    if launch and launch.tool:
        return FRAMEWORKS[launch.tool](state)
    script = launch.script or _module_file(state, launch.module) if launch else plan.file
    if script is None:
        return state.uncheck("what this command starts is not in the project")
    if launch or script.endswith((".py", ".ipynb")):
        ev.importer.run_main(script)
    elif (root := read_document(workspace, script).root) and (framework := trainer_framework(root)):
        FRAMEWORKS[framework](state)
    elif root and is_trainer_arguments(root):
        lone_config.train(state, root)
    return None


def _module_file(state: RunState, module: str | None) -> str | None:
    folder = state.ev.importer.locate(module) if module else None
    if module is None or folder is None:
        return None
    stem = os.path.join(folder, *module.split("."))
    return next(filter(state.ev.process.workspace.is_file, (f"{stem}.py", os.path.join(stem, "__main__.py"))), None)


def _process(plan: Plan, workspace: Workspace, rank: int | None) -> Process:
    launch = plan.launch
    entry = (launch.script if launch else plan.file) or plan.entry.path
    cwd = launch.cwd if launch else _working_directory(plan, workspace, entry)
    named = launch.env.get("PYTHONPATH") if launch else None
    extra = (named.text or named.prefix).split(":") if named else []
    # A project is often installed, so its packages are importable from every folder above the script.
    above = [path for folder in folders_up(os.path.dirname(entry), plan.root) for path in (folder, f"{folder}/src")]
    search_path = [*above[:1], *(os.path.normpath(os.path.join(cwd, path)) for path in extra if path), cwd, *above]
    local_rank = (rank or 0) % ((launch and launch.distributed.value and launch.local_processes.value) or 2)
    return Process(
        workspace,
        cwd,
        plan.root,
        with_framework_ranges(plan.versions, "trl"),  # A framework narrows them once it runs; TRL is a library too.
        _argv(plan, local_rank),
        _environment(launch, rank, local_rank),
        [path for path in dict.fromkeys(search_path) if workspace.is_dir(path)],
        LIBRARIES,
        flags_expected=bool(plan.deepspeed or plan.nearby_deepspeed),
        vendored=vendored,
        patchers=PATCHERS,
        rank=rank or 0,
        local_rank=local_rank,
        has_peer=rank is not None,
    )


def _working_directory(plan: Plan, workspace: Workspace, entry: str) -> str:
    """The nearest folder above a lone config from which its paths resolve."""
    folder = os.path.dirname(entry)
    root = None if entry.endswith((".py", ".ipynb")) else read_document(workspace, entry).root
    named = [root.fact(key).value for key in ("deepspeed", "model_name_or_path", "base_model")] if root else []
    paths = [path for path in named if isinstance(path, str) and not os.path.isabs(path)]
    above = list(folders_up(folder, plan.root))
    for probe in (*paths, *(path.partition("/")[0] for path in paths[:1])):
        if found := next((at for at in above if workspace.exists(os.path.join(at, probe))), None):
            return found
    return folder


def _argv(plan: Plan, local_rank: int) -> list[Value] | None:
    launch = plan.launch
    if not launch:
        if plan.trainer_config:
            return [Const(plan.file), Const(plan.trainer_config)]
        return None
    flag = f"{_rank_flag(launch, plan.versions)}={local_rank}"
    rank = [Argument(flag, (Reason("the launcher passes this", launch.span),))]
    words = [_word(word) for word in launch.arguments]
    lost = [Unknown("the command is cut short")] if any(cut.lost for cut in launch.breaks) else []
    # An unknown word may be the value of a switch, so a flag that nothing takes stands between them.
    return [
        Const(launch.script or launch.module),
        *(rank if launch.rank_flag else ()),
        *words,
        *([Const("--"), *lost] if lost else []),
    ]


def _rank_flag(launch: Launch, versions: Versions) -> str:
    if launch.launcher == "torch.distributed.launch" and versions["torch"].at_least("2.0") is not Truth.YES:
        return "--local_rank"
    return launch.rank_flag or ""


def _word(word: Word) -> Value:
    assigned = _word(word.assigned) if word.assigned else None
    if word.text is None and not (assigned and "=" in word.prefix):
        return Unknown(
            Doubt("it comes from a shell variable that is not set in the files", Cause.SURROUNDINGS), exists=True
        )
    reasons = (Reason("passed here", word.span), *word.via) if word.span else ()
    return Argument(word.prefix if word.text is None else word.text, reasons, word.literal, word.span, assigned)


def _environment(launch: Launch | None, rank: int | None, local_rank: int) -> dict[str, Value]:
    unknown = Unknown(Doubt("it depends on how the script is launched", Cause.SURROUNDINGS))
    ranks: dict[str, Value]
    if launch is None or not launch.distributed.known:
        ranks = dict.fromkeys(RANK_VARIABLES, unknown)
    elif launch.distributed.value:
        sizes = (convert(from_fact(count), str) for count in (launch.processes, launch.local_processes))
        ranks = dict(zip(RANK_VARIABLES, (Const("0"), Const("0"), *sizes), strict=True))
    else:
        ranks = dict.fromkeys(RANK_VARIABLES, unknown if launch.may_inherit_ranks else MISSING)
    variables = {name: _word(word) for name, word in launch.env.items()} if launch else {}
    if rank is not None and (launch is None or launch.distributed.value is not False):
        count = ranks["WORLD_SIZE"] if isinstance(ranks["WORLD_SIZE"], Const) else Const("2")
        variables |= {"RANK": Const(str(rank)), "LOCAL_RANK": Const(str(local_rank)), "WORLD_SIZE": count}
    return {**ranks, **variables}
