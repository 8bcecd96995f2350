"""The functions whose calls are sites, and a test on bytes that rules most files out."""

from __future__ import annotations

import re

from trainlint.knowledge import flash_kernels

CHECKPOINTS = frozenset({"torch.utils.checkpoint.checkpoint", "torch.utils.checkpoint.checkpoint_sequential"})
CHECKPOINT_NAME = r"checkpoint(?:_sequential)?\b"
ENABLE_NAME = r"_checkpointing_enable\b"
ENABLE_METHODS = frozenset({"gradient_checkpointing_enable", "activation_checkpointing_enable"})

KERNEL_NAME = flash_kernels.FUNCTION
_KERNEL = re.compile(flash_kernels.KERNEL)
_MAKES_KERNEL = re.compile(flash_kernels.MODULE)
LIBRARIES = frozenset({"torch", "functools", "flash_attn", "flash_attn_3", "flash_attn_interface"})
"""Never looked for in the project."""

# Following every import would mean reading every file, so one is followed only if it holds one of these words.
_HINTS = ("checkpoint", "ckpt", "recomput", "remat", "flash")
_IMPORT_HINT = re.compile(r"checkpoint|ckpt|recomput|remat|flash(?<!is_flash)(?:_attn|\w*_f(?:n|unc)\b)")
IMPORT = r"import[ \t\\(*]\s*(?:\([^()]*\)|(?:\\\r?\n|[^\r\n])*)"

_SAVED_WEIGHTS = re.compile(r"load|save|last|shard|convert|resume|dir|path|file")
_PLAIN_IMPORT = "import torch.utils.checkpoint"
_IMPORT = re.compile(IMPORT.encode())
_USES = [
    re.compile(pattern.encode())
    for pattern in (
        r"checkpoint(?:ing_enable\b|(?<!\wcheckpoint)(?:_sequential)?[\s\\]*(?:\(|\.[\s\\]*checkpoint))",
        KERNEL_NAME,
    )
]
_LONGEST_MODULE_NAME = 200


def is_kernel(dotted: str) -> bool:
    return _KERNEL.fullmatch(dotted) is not None


def is_kernel_class(dotted: str) -> bool:
    return _MAKES_KERNEL.fullmatch(dotted) is not None


def is_target(dotted: str) -> bool:
    return dotted in CHECKPOINTS or dotted == flash_kernels.UNPAD or is_kernel(dotted) or is_kernel_class(dotted)


def is_hinted_import(statement: str) -> bool:
    if not _IMPORT_HINT.search(statement) or statement.strip() == _PLAIN_IMPORT:
        return False
    return any(_IMPORT_HINT.search(name) and not _SAVED_WEIGHTS.search(name) for name in re.findall(r"\w+", statement))


def may_have_sites(content: bytes) -> bool:
    """A cheap test of whether a file is worth scanning."""
    if not any(hint.encode() in content for hint in _HINTS):
        return False
    if content.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
        return True  # A notebook's code is escaped.
    return any(pattern.search(content) for pattern in _USES) or any(map(_is_hinted, _IMPORT.finditer(content)))


def _is_hinted(names: re.Match[bytes]) -> bool:
    before = names.string[max(names.start() - _LONGEST_MODULE_NAME, 0) : names.start()]
    return is_hinted_import((before.rpartition(b"\n")[2] + names.group()).decode("latin-1"))
