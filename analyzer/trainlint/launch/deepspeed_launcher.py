"""Which GPUs the `deepspeed` launcher uses. It follows `main` in launcher/runner.py of DeepSpeed 0.19.3."""

from __future__ import annotations

import re
from dataclasses import replace

from trainlint.launch.context import Context, at_program
from trainlint.launch.torch_launchers import with_ranks
from trainlint.model import Fact, Launch, Obstacle, Reason, Word
from trainlint.shell.chars import UNKNOWN
from trainlint.shell.flags import Flags
from trainlint.shell.interpreter import read_code
from trainlint.sources.workspace import Unreadable

_HOST = re.compile(r"(\S+)\s+slots=([0-9]{1,6})")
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
    gpus, hostfile = launch.visible_gpus, options.get("hostfile")
    hosts: Fact[dict[str, int]] = Fact.of({"localhost": gpus.value or 0}, *gpus.reasons or [Reason("with no hostfile")])
    hosts, refused = _read_hostfile(context, hostfile) if hostfile else (hosts, None)
    if refused := refused or _absent_slot(flags, hosts):
        launch = replace(launch, obstacles=(*launch.obstacles, refused))
    slots, reason = _slots(flags, hosts), at_program(context, "deepspeed starts it")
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


def _chosen(word: Word) -> dict[str, set[str]] | None:
    """The slots that `--include` or `--exclude` names on each host; none means all."""
    matches = [_FILTER.fullmatch(part) for part in (word.text or "").split("@")]
    chosen = {match[1]: set(match[2].split(",")) if match[2] else set() for match in matches if match}
    return chosen if all(matches) else None


def _absent_slot(flags: Flags, hosts: Fact[dict[str, int]]) -> Obstacle | None:
    word, listed = flags.options.get("include") or flags.options.get("exclude"), "hostfile" in flags.options
    if word is None or hosts.value is None or flags.opaque:
        return None
    reasons = (Reason("the GPUs are chosen here", word.span), *word.via, *hosts.reasons)
    doubt = "" if listed else "whether the job sees only its own GPUs"
    for host, slots in (_chosen(word) or {}).items():
        count = hosts.value.get(host)
        if count is None and listed:
            outcome = f"refuse the host {host}, which the hostfile lacks"
            error = f"Hostname '{host}' not found in hostfile"
        elif count and (slot := max((int(slot[:9]) for slot in slots), default=0)) >= count:
            outcome = f"refuse GPU {slot} of {host}, which has {count}"
            error = f"No slot '{slot}' specified on host '{host}'"
        else:
            continue
        advice = "choose among the hosts and GPUs that the job has; each host's are numbered from 0"
        return Obstacle("deepspeed", outcome, reasons, advice, f"ValueError: {error}", doubt=doubt)
    return None


def _slots(flags: Flags, hosts: Fact[dict[str, int]]) -> Fact[tuple[int, ...]]:
    """How many GPUs each host contributes; 0 where that is unknown."""
    word = flags.options.get("include") or flags.options.get("exclude")
    if word is None or word.text == "":
        return hosts.map(lambda pool: tuple(pool.values()))
    chosen = _chosen(word)
    reasons = (Reason("the GPUs are chosen here", word.span), *word.via)
    if chosen is None:
        if word.prefix.startswith("localhost:"):
            return Fact.of((0,), *reasons)
        return Fact.unknown("the GPUs are chosen at run time", *reasons)
    if "include" in flags.options:
        return Fact.of(tuple(len(ids) or (hosts.value or {}).get(host, 0) for host, ids in chosen.items()), *reasons)
    if hosts.value is None:
        return Fact.unknown(hosts.why_unknown, *reasons)
    kept = {host: count for host, count in hosts.value.items() if chosen.get(host) != set()}
    return Fact.of(tuple(max(count - len(chosen.get(host, ())), 0) for host, count in kept.items()), *reasons)


def _read_hostfile(context: Context, word: Word) -> tuple[Fact[dict[str, int]], Obstacle | None]:
    named = Reason("the hostfile is named here", word.span)
    content, path = UNKNOWN, context.path(word.text or "")
    try:
        content = context.command.written.get(path) or read_code(context.workspace, path) if word.text else content
    except Unreadable:
        return Fact.unknown("the hostfile is not on disk", named), None
    hosts: dict[str, int] = {}
    for line in (line.strip() for line in content.find_all(r"(?m)^[ \t]*[^#\s].*") if content.known):
        match, place = _HOST.match(line.text), line.place
        if match is None or match[1] in hosts:
            reasons = (Reason("this line is refused", place.span if place else word.span), named)
            outcome = f"refuse a hostfile {'that lists a host twice' if match else 'line that is not `HOST slots=N`'}"
            error = f"ValueError: Hostfile contains {'multiple entries' if match else 'a bad entry'}"
            advice = "give each host one line: `HOST slots=N`"
            refused = Obstacle("deepspeed", outcome, reasons, advice, error, topic="launcher")
            # What the script writes in a loop, or leaves blank, may be read wrongly here.
            is_exact = path not in context.command.written and not re.search(r"[<{$]|\.\.\.", line.text)
            return Fact.unknown("the hostfile is malformed", named), refused if is_exact else None
        hosts[match[1]] = int(match[2])
    return Fact.of(hosts, named) if hosts else Fact.unknown("the hostfile is only known at run time", named), None
