"""Tells a job script with an unusual name from the logs, notes and backups that hold one."""

from __future__ import annotations

import os
import re

SHELL_SUFFIXES = (
    *(".sh", ".bash", ".zsh", ".ksh", ".slurm", ".sbatch", ".srun", ".slrm", ".sl"),
    *(".sub", ".qsub", ".bsub", ".job", ".pbs", ".lsf", ".sge"),
)
HEAD_BYTES = 4096

_OTHER_FORMAT = re.compile(
    r"jpe?g|png|gif|bmp|webp|tiff?|svg|pdf|wav|mp[34]|flac|ogg|opus|m4a|avi|mov|mkv|webm|dcm|nii|ply"
    r"|jsonl|[ct]sv|parquet|arrow|np[yz]|pkl|h5|hdf5|tfrecord|idx|bin|pth?|ckpt|safetensors|gguf|onnx|model"
    r"|zip|tar|t?gz|bz2|xz|zst|so|o|py[ci]|cc?|cpp|h|hpp|cuh?|rs|go|java|[jt]s|css|html|xml|toml|lock"
    r"|mdx?|rst|tex|diff|patch|log|out|err|old|orig|rej|save|swp|tmp|j2|jinja2?|tm?pl|template|in|example|sample"
)
_NO_SCRIPT_NAME = re.compile(
    r"^[.#]|~$|\.[oe]\d+(?:[-.]\d+)?$|^events\.out\.|(?<![a-z])(?:readme|stdout|stderr|bak|backup)(?![a-z])"
)
_COPY_NAME = re.compile(
    rf"(?:{'|'.join(map(re.escape, SHELL_SUFFIXES))})[-_. ]|\d{{6}}|\.\d+$"
    r"|(?<![a-z])(?:logs?|out|output|err|old|orig|copy|notes?|template)(?![a-z])"
)
_START = re.compile(
    rb"(?:\xef\xbb\xbf|\xff\xfe)?\s*(?:#![^\n]*?[/ ](?:ba|da|k|z)?sh\b"
    rb"|(?!#!)(?:#[^\n]*\n\s*)*?#(?:SBATCH|PBS|BSUB|COBALT|PJM|OAR|\$)[ \t]+-)"
)
_PRINTED_LINE = re.compile(
    rb"^(?:\++ \w|Traceback \(|\[?[IWE]?\d{4}-\d\d-\d\d[ T]\d|\{'loss'|slurmstepd:|```)", re.MULTILINE
)
_LAUNCH_LINE = re.compile(
    rb"^[ \t@-]*(?:\w+: +|\w+=\S* +){0,9}(?:srun [^\n#]{0,200}?)?"
    rb"(?:(?:torchrun|deepspeed) +(?:-|\\|\S+\.py\b)|accelerate +launch|python3? -m torch\.distributed"
    rb"|(?:llamafactory-cli|axolotl) +train|swift +sft)",
    re.MULTILINE,
)
_CONTAINER_COMMAND = re.compile(rb"\b(?:command|args|entrypoint):")
_SKYPILOT_RUN = re.compile(rb"(?:^|\r|\xef\xbb\xbf)run: *[^\s#{]", re.MULTILINE)


def may_be_script(name: str) -> bool:
    _, dot, suffix = name.lower().rpartition(".")
    return not (dot and _OTHER_FORMAT.fullmatch(suffix)) and not _NO_SCRIPT_NAME.search(name.lower())


def starts_like_script(head: bytes) -> bool:
    """It opens with a shell's `#!` line, or with comments that hold a scheduler's directive."""
    return _START.match(head.replace(b"\0", b"") if head.startswith(b"\xff\xfe") else head) is not None


def holds_launch(content: bytes) -> bool:
    """Whether a line looks like a launch, as in a job's YAML or a script that has no `#!` line."""
    return _LAUNCH_LINE.search(content) is not None


def may_be_job(content: bytes) -> bool:
    """Whether a YAML file may be a SkyPilot task, or a Kubernetes object that starts a command."""
    if b"apiVersion" in content:
        return _CONTAINER_COMMAND.search(content) is not None
    return b"run:" in content and _SKYPILOT_RUN.search(content) is not None


def may_be_copy(path: str, head: bytes) -> bool:
    """Whether it may be an old copy, or the log of a job that printed its own script."""
    folder, name = os.path.split(path.lower())
    return os.path.basename(folder) in ("log", "logs") or bool(_COPY_NAME.search(name) or _PRINTED_LINE.search(head))
