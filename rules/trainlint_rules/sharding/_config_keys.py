"""Finds where a key that DeepSpeed does not know was meant to go."""

from collections.abc import Iterator

from trainlint.knowledge.deepspeed_schema import names_in
from trainlint.knowledge.tables import load
from trainlint.model import Node, Remedy, RemoveKey, SetKey
from trainlint_rules._deepspeed import ACCUMULATION, GLOBAL_BATCH, MICRO_BATCH, ZERO, Keys
from trainlint_rules._names import nearest, respell

HOMES: tuple[Keys, ...] = ((), (ZERO,), (ZERO, "offload_optimizer"), ("fp16",))
CONSEQUENTIAL = (ACCUMULATION, GLOBAL_BATCH, MICRO_BATCH, ZERO, "gradient_clipping", "optimizer", "scheduler")
"""The top-level keys whose loss changes training."""
NEAR_SPELLING = 0.85
"""Stricter than elsewhere, because scripts keep settings of their own in the blocks that take any key."""


def intended(keys: Keys) -> Keys | None:
    """The likeliest key that was meant: this name in another block, or a near name in this one."""
    block, name = keys[:-1], keys[-1]
    if name in names_in(".".join(block)):
        return None
    # A loss-scale key in the bf16 block is left over from a copy, and does not belong in the fp16 block either.
    homes = (home for home in HOMES if name in names_in(".".join(home)) and not (home == ("fp16",) and block))
    if (home := next(homes, None)) is not None:
        return (*home, name)
    spelling = nearest(name, names_in(".".join(block)), NEAR_SPELLING)
    foreign: Keys = tuple(load("deepspeed_keys")["other libraries' names"].get(name, ()))
    return foreign or ((*block, spelling) if spelling else None)


def ignored_keys(root: Node) -> Iterator[tuple[Keys, Keys]]:
    """The keys that look meant for DeepSpeed in blocks that may take any key, each with the key that was meant."""
    for block in ((), ("fp16",), ("bf16",)):
        for name in (root.get(*block) or Node(None)).entries:
            keys = (*block, name)
            meant = intended(keys)
            if meant is None or root.get(*meant) is not None:
                continue
            if meant[:-1] == block or meant[0] in CONSEQUENTIAL:
                yield keys, meant


def correction(root: Node, keys: Keys, meant: Keys) -> Remedy:
    node = root.get(*keys)
    if node is None or node.key_span is None or root.get(*meant) is not None:
        return Remedy("", ())
    if meant[:-1] == keys[:-1]:
        return Remedy(f"rename it to `{meant[-1]}`", respell(node.key_span, keys[-1], meant[-1]))
    movable = root.span is not None and node.known and all(child.known for child in node.entries.values())
    moves = (RemoveKey(node.key_span), SetKey(root.span, meant, node.plain())) if movable and root.span else ()
    return Remedy(f"move it to `{'.'.join(meant)}`", moves)
