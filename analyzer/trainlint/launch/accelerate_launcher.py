"""`accelerate launch`: its YAML with its flags merged in. It follows commands/launch.py of accelerate 1.10.1."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Literal

from trainlint.knowledge.launchers import distributed_types
from trainlint.knowledge.tables import load
from trainlint.launch.context import Context, at_program, count_devices, default
from trainlint.launch.grammars import ACCELERATE_TYPES
from trainlint.launch.paths import missing_file
from trainlint.launch.torch_launchers import single_process
from trainlint.model import Fact, Launch, Node, Obstacle, Problem, Reason, Scalar, Word
from trainlint.shell.flags import Flags
from trainlint.shell.slurm import share
from trainlint.sources.documents import read_document
from trainlint.sources.refusals import refusal


def under_accelerate(context: Context, flags: Flags, preset: Node | None = None) -> Launch:
    launch = replace(context.base(), launcher="accelerate", options=flags.options)
    launch = replace(launch, accelerate_file=preset) if preset else _with_config(launch, context, flags)
    settings = _merged(launch.accelerate_file, flags)
    if (ids := settings.get("gpu_ids")) and ids.value not in ("all", None):
        launch = replace(launch, visible_gpus=count_devices(Word(str(ids.value), ids.span), "gpu_ids"))
    return _with_counts(replace(launch, accelerate=settings), settings, context, flags)


def section_of(flag: str) -> str | None:
    """Where a flag's setting stands in the YAML: "" at the top level, None if it has no place there."""
    table = load("commands")
    listed = [section for section, names in table["accelerate sections"].items() if flag in names]
    listed += (section for prefix, section in table["accelerate prefixes"].items() if flag.startswith(prefix))
    return next(iter(listed), None)


def _with_config(launch: Launch, context: Context, flags: Flags) -> Launch:
    word, home = flags.options.get("config_file"), context.command.env.get("HF_HOME")
    if word is None and home and home.text and not flags.opaque:
        name = os.path.join(home.text, "accelerate", "default_config.yaml")
        word = replace(home, text=name) if context.probe(name) else None
    if word is None:
        return _unchecked(launch, None, "accelerate's default config lies outside the project; pass --config_file")
    if not word.text:
        return _unchecked(launch, word, "the accelerate config is only known at run time")
    path = context.path(word.text)
    if path in launch.written:
        root = launch.written[path]
        return (
            replace(launch, accelerate_file=root) if root else _unchecked(launch, word, "the script writes this config")
        )
    if not context.probe(word.text):
        named = Fact.of(word.text, Reason("the config is named here", word.span), *word.via, literal=word.literal)
        missing = missing_file(context.workspace, path, named, "accelerate config", context.root, launch.cwd)
        if missing and launch.cwd_known:
            return replace(launch, missing=(missing,))
        return _unchecked(launch, word, f"the accelerate config {word.text} is not on disk")
    syntax: Literal["json", "yaml"] = "json" if path.endswith(".json") else "yaml"
    document = read_document(context.workspace, path, syntax)
    root = document.root if document.root and isinstance(document.root.value, dict) else None
    problem = refusal(document, syntax)
    if root is None and problem is None:
        problem = Problem(word.span or launch.span, "the accelerate config is not a mapping")
    return replace(launch, accelerate_file=root, unreadable=(problem,) if problem else ())


def _unchecked(launch: Launch, word: Word | None, reason: str) -> Launch:
    return replace(launch, unchecked=(Problem(word.span if word and word.span else launch.span, reason),))


def _merged(file: Node | None, flags: Flags) -> Node:
    is_open = file is None or file.open or flags.opaque is not None
    entries = dict(file.entries) if file else {}
    for key, spelling in (("distributed_type", "NO"), ("mixed_precision", "no")):
        if key in entries and entries[key].value is False:  # YAML reads an unquoted `no` as a boolean.
            entries[key] = replace(entries[key], value=spelling)
    if (kind := entries.get("distributed_type")) and kind.value not in distributed_types():
        entries["distributed_type"] = replace(kind, value=None, known=False)  # accelerate refuses it.
    if switch := next((name for name in ACCELERATE_TYPES if name in flags.options), None):
        entries["distributed_type"] = Node(ACCELERATE_TYPES[switch], flags.options[switch].span)
    for name, word in flags.options.items():
        node = Node(_scalar(word.text), word.literal or word.span, known=word.text is not None)
        if (section := section_of(name)) == "":
            entries[name] = node
        elif section:
            old = entries.get(section, Node({}, open=is_open))
            kept = {key: value for key, value in old.entries.items() if f"fsdp_{key}" != name}
            entries[section] = replace(old, value={**kept, name: node})
    return Node(entries, file.span if file else None, open=is_open)


def _scalar(text: str | None) -> Scalar:
    if text and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?", text):
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get((text or "").lower(), text)


def _count(settings: Node, name: str, flags: Flags, absent: Fact[int]) -> Fact[int]:
    node = settings.get(name)
    if node and node.value is not None:
        absent = Fact.unknown(f"{name} is not a count")
        if str(node.value).isdecimal():
            absent = Fact.of(int(str(node.value)), Reason(f"{name} is set here", node.span), literal=node.span)
    elif node:
        absent = Fact.unknown(f"{name} is only known at run time")
    return flags.number(name, absent)


def _with_counts(launch: Launch, settings: Node, context: Context, flags: Flags) -> Launch:
    kind = settings.fact("distributed_type")
    if kind.value == "NO" and not flags.opaque:
        return single_process(launch, Reason("accelerate starts one plain process", kind.span))
    unread: Fact[int] = Fact.unknown("no accelerate config that was read gives the count")
    processes = _count(settings, "num_processes", flags, unread)
    may_span_nodes = settings.open and launch.slurm is not None and launch.slurm.nodes.value != 1
    nodes = _count(settings, "num_machines", flags, unread if may_span_nodes else default(1, "accelerate"))
    distributed: Fact[bool] = Fact.unknown("accelerate's distributed_type is not known")
    if settings.open and not kind.known and launch.visible_gpus.value == 1:
        # With no config at all, it starts one plain process on one GPU, whatever count is asked for.
        processes = replace(processes, open=True, why_unknown="accelerate's default config is not known")
    elif kind.value not in (None, "NO") or (processes.value or 0) > 1:
        distributed = Fact.of(True, *kind.reasons or processes.reasons, at_program(context, "accelerate starts it"))
    launch = replace(
        launch, distributed=distributed, processes=processes, nodes=nodes, local_processes=share(processes, nodes)
    )
    return _without_hostfile(launch, settings) if kind.value == "DEEPSPEED" and (nodes.value or 0) > 1 else launch


def _without_hostfile(launch: Launch, settings: Node) -> Launch:
    """utils/launch.py: all but the `standard` launcher run `deepspeed --hostfile None`, which uses this node alone."""
    section = settings.get("deepspeed_config") or Node({})
    chosen, hostfile = section.get("deepspeed_multinode_launcher"), section.get("deepspeed_hostfile")
    is_other = chosen is None or (chosen.known and chosen.value != "standard")
    if settings.open or section.open or not is_other or (hostfile and (hostfile.value or not hostfile.known)):
        return launch
    unset = Reason("this names neither the `standard` launcher nor a hostfile", section.key_span or launch.span)
    obstacle = Obstacle(
        "each node",
        "train alone: without a hostfile, DeepSpeed uses only the local GPUs",
        (unset, *launch.nodes.labelled("the machine count")),
        "set `deepspeed_multinode_launcher: standard`",
        doubt="whether separate runs are intended",
    )
    processes = replace(launch.processes, open=True, why_unknown="DeepSpeed is given no hostfile")
    return replace(launch, processes=processes, obstacles=(*launch.obstacles, obstacle))
