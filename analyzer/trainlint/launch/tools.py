"""Training frameworks whose own command starts a launcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from trainlint.knowledge.tables import load
from trainlint.launch.accelerate_launcher import section_of, under_accelerate
from trainlint.launch.context import Context, at_program, default
from trainlint.launch.grammars import ACCELERATE, ACCELERATE_TYPES, TORCHRUN
from trainlint.launch.torch_launchers import single_process, under_python, under_torchrun, with_ranks
from trainlint.model import Fact, Launch, Node, Reason, Span, Tool, Truth, Word
from trainlint.model.launch import RANK_VARIABLES
from trainlint.shell.flags import Flags, Grammar, is_flag, split_flags
from trainlint.sources.documents import CONFIG_SUFFIXES, read_document

_TRL_PRESETS: dict[str, object] = load("trl_presets")["presets"]
_AXOLOTL = Grammar("accelerate no_accelerate", "launcher num_processes main_process_port")
_TORCHRUN_COUNTS = ("nproc_per_node", "nnodes")
# TRL's own parser takes these before accelerate sees them.
_TRAINER_FLAGS = (
    "gradient_accumulation_steps",
    "fsdp_config",
    "fsdp_min_num_params",
    "fsdp_transformer_layer_cls_to_wrap",
)


def _llamafactory(context: Context, arguments: Sequence[Word]) -> Launch:
    """launcher.py of LLaMA-Factory 0.9.5: torchrun if it is forced, or there are several GPUs."""
    launch, gpus = replace(context.base(), arguments=tuple(arguments)), context.visible_gpus
    force = context.command.env.get("FORCE_TORCHRUN", Word("0"))
    local, nodes = context.variable("NPROC_PER_NODE", gpus), context.variable("NNODES", default(1, "LLaMA-Factory"))
    if (force.text or "").lower() in ("1", "true", "y"):
        reason = Reason("FORCE_TORCHRUN makes it start torchrun", force.span)
    elif gpus.test(lambda count: count > 1) is Truth.YES and "USE_RAY" not in context.command.env:
        reason = Reason("several GPUs make it start torchrun", gpus.span)
    elif gpus.value == 1 and force.text is not None and "USE_RAY" not in context.command.env:
        return single_process(launch, Reason("with one GPU and no FORCE_TORCHRUN, it starts no launcher", gpus.span))
    else:
        why = "LLaMA-Factory starts torchrun only if the machine has several GPUs"
        return replace(launch, distributed=Fact.unknown(why), processes=Fact.unknown(why), nodes=nodes)
    return with_ranks(replace(launch, launcher="torchrun"), reason, local, nodes)


def _swift(context: Context, arguments: Sequence[Word]) -> Launch:
    """cli/main.py of ms-swift 4.6.0: torchrun only if NPROC_PER_NODE or NNODES is in the environment."""
    env = _swift_environment(context, arguments) | context.command.env
    launch = replace(context.base(), arguments=tuple(arguments), env=env)
    counts = Flags({name.lower(): env[name] for name in ("NPROC_PER_NODE", "NNODES") if name in env})
    if not counts.options:
        if env.keys() & RANK_VARIABLES[:2]:
            return replace(under_python(context), arguments=launch.arguments)
        return single_process(launch, at_program(context, "without NPROC_PER_NODE, swift starts one process"))
    local, nodes = (counts.number(name, default(1, "torchrun")) for name in ("nproc_per_node", "nnodes"))
    reason = Reason("this makes swift start torchrun", next(iter(counts.options.values())).span)
    return with_ranks(replace(launch, launcher="torchrun"), reason, local, nodes)


def _swift_environment(context: Context, arguments: Sequence[Word]) -> dict[str, Word]:
    """The `ENV` mapping of a config that is given as the first argument."""
    name = arguments[0].text if arguments else None
    if not name or not name.endswith(CONFIG_SUFFIXES) or is_flag(arguments[0]):
        return {}
    return _variables(read_document(context.workspace, context.path(name)).root, "ENV")


def _axolotl(context: Context, arguments: Sequence[Word]) -> Launch:
    """cli/main.py of Axolotl 0.21.0: accelerate unless told otherwise; words after `--` go to the launcher."""
    end = next((index for index, word in enumerate(arguments) if word.text == "--"), len(arguments))
    own, rest = _take_flags(arguments[:end], _AXOLOTL, _AXOLOTL.names.__contains__)
    launcher = "python" if own.pop("no_accelerate", None) else own.pop("launcher", Word("accelerate")).text
    flags = split_flags(arguments[end + 1 :], TORCHRUN if launcher == "torchrun" else ACCELERATE)
    if end + 1 + flags.end < len(arguments):
        flags = replace(flags, opaque=arguments[end + 1 + flags.end])
    if launcher == "accelerate":
        launch = under_accelerate(context, replace(flags, options=own | flags.options))
    elif launcher == "torchrun":
        launch = under_torchrun(context, flags)
    else:
        launch = under_python(context) if launcher else context.base()
    return replace(launch, arguments=rest)


def _trl(context: Context, arguments: Sequence[Word]) -> Launch:
    """cli/commands/training.py of TRL 1.20.0: the flags and config keys that its parser lacks go to the launcher."""
    recipe = _trl_recipe(context, arguments)
    keys = {name: _as_word(node) for name, node in recipe.entries.items() if node.value not in (None, False)}
    options, rest = _take_flags(arguments, ACCELERATE, _is_for_accelerate)
    options = {name: word for name, word in keys.items() if _is_for_accelerate(name)} | options
    counts = {name: keys[name] for name in _TORCHRUN_COUNTS if name in keys}
    counts |= _take_flags(rest, TORCHRUN, _TORCHRUN_COUNTS.__contains__)[0]
    if counts and not options:
        # Unlike torchrun itself, it starts a process on each GPU unless told otherwise.
        launch = under_torchrun(context, Flags(counts, opaque=None if "nproc_per_node" in counts else Word(None)))
    else:
        config, preset = options.pop("accelerate_config", None), None
        if config and config.text in _TRL_PRESETS and not context.workspace.is_file(context.path(config.text)):
            preset = _as_node(_TRL_PRESETS[config.text], config.span)
        elif config:
            options["config_file"] = config
        launch = under_accelerate(context, Flags(options), preset)
    return replace(launch, arguments=rest, env={**launch.env, **_variables(recipe, "env")})


def _trl_recipe(context: Context, arguments: Sequence[Word]) -> Node:
    name = _take_flags(arguments, ACCELERATE, "config".__eq__)[0].get("config", Word(None)).text
    return (read_document(context.workspace, context.path(name), "yaml").root if name else None) or Node({})


def _as_word(node: Node) -> Word:
    return Word(str(node.value), node.span, node.span)


def _variables(config: Node | None, key: str) -> dict[str, Word]:
    mapping = config.get(key) if config else None
    return {name: _as_word(node) for name, node in mapping.entries.items()} if mapping else {}


def _is_for_accelerate(name: str) -> bool:
    is_setting = section_of(name) is not None and name not in _TRAINER_FLAGS
    return is_setting or name in ("accelerate_config", "config_file", *ACCELERATE_TYPES)


def _as_node(value: object, span: Span | None) -> Node:
    if isinstance(value, dict):
        return Node({key: _as_node(entry, span) for key, entry in value.items()}, span)
    assert isinstance(value, bool | int | str)
    return Node(value, span)


def _take_flags(
    words: Sequence[Word], grammar: Grammar, wanted: Callable[[str], object]
) -> tuple[dict[str, Word], tuple[Word, ...]]:
    """The wanted flags, wherever they stand, and the other words."""
    options: dict[str, Word] = {}
    rest, index = [], 0
    while index < len(words):
        if is_flag(words[index]) and wanted(grammar.name_in(words[index])):
            index += grammar.read(words[index : index + 2], options)
        else:
            rest.append(words[index])
            index += 1
    return options, tuple(rest)


READERS: dict[Tool, Callable[[Context, Sequence[Word]], Launch]] = {
    "axolotl": _axolotl,
    "llamafactory": _llamafactory,
    "swift": _swift,
    "trl": _trl,
}
