"""Which GPUs the `deepspeed` launcher uses. It follows `main` in launcher/runner.py of DeepSpeed 0.19.3."""

from __future__ import annotations

import re
from dataclasses import replace

from trainlint.launch.context import Context, at_program
from trainlint.launch.torch_launchers import with_ranks
from trainlint.model import Fact, Launch, Reason, Word
from trainlint.shell.flags import Flags
from trainlint.shell.interpreter import read_code
from trainlint.sources.workspace import Unreadable

_HOST = re.compile(r"^[ \t]*([^\s#]+)[ \t]+slots=([0-9]{1,6})", re.MULTILINE)
_FILTER = re.compile(r"([^:@]+)(?::([0-9]+(?:,[0-9]+)*))?")


def under_deepspeed(context: Context, flags: Flags) -> Launch:
    options = flags.options
    passes_rank = "no_local_rank" not in options and not flags.opaque and _spawns_itself(options.get("launcher"))
    launch = replace(context.base(), launcher="deepspeed", options=options)
    launch = replace(launch, rank_flag="--local_rank" if passes_rank else None)
    if flags.opaque or options.keys() & {"include", "exclude", "num_gpus", "hostfile"}:
        # The launcher then ignores CUDA_VISIBLE_DEVICES.
        slurm = context.command.slurm
        why = "the launcher's flags choose the GPUs"
        launch = replace(launch, visible_gpus=slurm.gpus_per_node if slurm else Fact.unknown(why))
    slots, reason = _slots(context, flags, launch.visible_gpus), at_program(context, "deepspeed starts it")
    nodes = flags.number("num_nodes", slots.map(len))
    sizes = slots.map(lambda counts: counts[: nodes.value])
    local = flags.number("num_gpus", _each(sizes))
    launch = with_ranks(launch, reason, local, nodes)
    if sizes.value and 0 not in sizes.value and "num_gpus" not in options and not flags.opaque:
        launch = replace(launch, processes=sizes.map(sum))
    return launch


def _spawns_itself(launcher: Word | None) -> bool:
    """The MPI and SLURM back ends start the script directly, with no rank flag."""
    return launcher is None or (launcher.text or "").lower() == "pdsh"


def _each(sizes: Fact[tuple[int, ...]]) -> Fact[int]:
    if sizes.value and len(set(sizes.value)) == 1 and sizes.value[0]:
        return sizes.map(max)
    return Fact.unknown(sizes.why_unknown or "nothing says how many GPUs the machine has")


def _slots(context: Context, flags: Flags, gpus: Fact[int]) -> Fact[tuple[int, ...]]:
    """How many GPUs each host contributes; 0 where that is unknown."""
    hosts: Fact[dict[str, int]] = Fact.of({"localhost": gpus.value or 0}, *gpus.reasons or [Reason("with no hostfile")])
    if hostfile := flags.options.get("hostfile"):
        hosts = _read_hostfile(context, hostfile)
    word = flags.options.get("include") or flags.options.get("exclude")
    if word is None or word.text == "":
        return hosts.map(lambda pool: tuple(pool.values()))
    matches = [_FILTER.fullmatch(part) for part in (word.text or "").split("@")]
    chosen = {match[1]: set(match[2].split(",")) if match[2] else set() for match in matches if match}
    reasons = (Reason("the GPUs are chosen here", word.span), *word.via)
    if not all(matches):
        if word.prefix.startswith("localhost:"):
            return Fact.of((0,), *reasons)
        return Fact.unknown("the GPUs are chosen at run time", *reasons)
    if "include" in flags.options:
        return Fact.of(tuple(len(ids) or (hosts.value or {}).get(host, 0) for host, ids in chosen.items()), *reasons)
    if hosts.value is None:
        return Fact.unknown(hosts.why_unknown, *reasons)
    kept = {host: count for host, count in hosts.value.items() if chosen.get(host) != set()}
    return Fact.of(tuple(max(count - len(chosen.get(host, ())), 0) for host, count in kept.items()), *reasons)


def _read_hostfile(context: Context, word: Word) -> Fact[dict[str, int]]:
    named = Reason("the hostfile is named here", word.span)
    if word.text:
        path = context.path(word.text)
        try:
            content = context.command.written.get(path) or read_code(context.workspace, path)
        except Unreadable:
            return Fact.unknown("the hostfile is not on disk", named)
        if content.known and (hosts := {host: int(count) for host, count in _HOST.findall(content.text)}):
            return Fact.of(hosts, named)
    return Fact.unknown("the hostfile is only known at run time", named)
