"""A run's peak on one GPU, and what the allocator and CUDA add to it."""

from __future__ import annotations

from contextlib import suppress

from trainlint.memory import activations
from trainlint.memory.activations import FP32
from trainlint.memory.peak import Weights, peak, resident
from trainlint.memory.reading import Reading
from trainlint.memory.setup import Setup
from trainlint.memory.shape import NoEstimate
from trainlint.model import Run, Truth

__all__ = ["Estimate", "NoEstimate", "estimate", "gib"]

GIB = 2**30
CUBLAS_WORKSPACES = 2 * 8.125 * 2**20
FRAGMENTATION = 0.04
"""The share above its tensors that the allocator cannot give back."""
CACHE = 0.1
"""What it keeps while there is room: this share of all tensors, and again of those that come and go."""
VARYING_CACHE = 0.5
"""Where batches vary in length, the largest blocks are seldom reused. It then also keeps this share of the logits."""
ECC = 1.08
"""A card offers at most this much more with error correction off, or under another driver."""
H100_NVL = 94 / 80
"""Clusters call this larger card "h100" too."""


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


class Estimate:
    """All sizes are bytes on one GPU."""

    def __init__(self, reading: Reading, setup: Setup) -> None:
        self.reading, self.setup = reading, setup
        cards = reading.run.gpu
        is_sized = bool(cards.values) and not cards.open and all(card.memory for card in cards.values)
        self.capacity = max(card.memory[-1] for card in cards.values) if is_sized else None
        """Of the largest card that the run may get."""
        self.moment = peak(setup)
        self.allocated = int(self.moment.total + CUBLAS_WORKSPACES)
        context, kept = _context(reading.run, setup), resident(setup)
        self.needed = int(self.allocated * (1 + FRAGMENTATION) + context)
        """The least that a card must offer."""
        passing = self.allocated - kept.weights - kept.optimizer - kept.gradients * setup.accumulates
        paged = Weights(setup).trainable * setup.optimizer.paged / setup.sharding.ranks
        roomy = self.allocated * (1 + CACHE) + passing * CACHE + paged + context
        roomy += setup.varies * setup.tokens * max(activations.logits(setup)) * VARYING_CACHE
        self.process = int(max(self.needed, min(roomy, self.capacity or roomy)))
        """As nvidia-smi would show it. The allocator empties its cache before it fails."""

    @property
    def fits(self) -> bool:
        return self.capacity is None or self.needed <= self.capacity

    @property
    def overflows_by_batch(self) -> bool:
        """What grows with the batch is more than the excess."""
        return self.moment.activations + self.moment.logits > self.needed - (self.capacity or 0)

    @property
    def costliest(self) -> int:
        """What is needed if each setting with several possible values has the one that takes most."""
        with suppress(NoEstimate):
            reading = Reading(self.reading.run, costliest=True)
            return max(Estimate(reading, reading.setup).needed, self.needed)
        return self.needed

    @property
    def floor(self) -> int:
        """A lower bound of `allocated`, from what the files make certain."""
        if (least := self.reading.least()) is None:
            return 0
        shape, kept = least.shape, resident(least)
        logits = 3 * (FP32 if least.fp32_logits else 2) * shape.vocabulary * (least.has_head and not least.fused_loss)
        loss = kept.weights + least.tokens * (2 * shape.hidden * shape.layers + logits)
        floor = min(int(max(kept.total, loss)), self.allocated)
        margin = H100_NVL if any(card.name == "H100" for card in self.reading.run.gpu.values) else ECC
        return min(floor, self.capacity) if self.capacity and floor < self.capacity * margin else floor

    @property
    def parts(self) -> dict[str, int]:
        """They add up to `process`."""
        names = ("weights", "gradients", "optimizer", "activations", "logits")
        tensors = {name: int(getattr(self.moment, name)) for name in names}
        return tensors | {"overhead": self.process - sum(tensors.values())}

    @property
    def assumed(self) -> list[str]:
        reading, cards = self.reading, self.reading.run.gpu.values
        sizes = {size for card in cards for size in card.memory}
        largest = (
            [f"the card is the largest of that name; the smallest offers {gib(min(sizes))}"] if len(sizes) > 1 else []
        )
        return [*(f"{gap}, so this is a lower bound" for gap in reading.gaps), *reading.assumed, *largest]

    @property
    def doubts(self) -> list[str]:
        """What else may make the run differ from the estimate."""
        return [doubt for doubt in self.reading.doubts if not any(doubt in text for text in self.reading.assumed)]

    @property
    def open_questions(self) -> list[str]:
        """Why an estimate above the card's size is no certainty."""
        questions = [f"the true peak ({doubt})" for doubt in self.reading.doubts[:1]]
        if self.setup.varies and self.overflows_by_batch:
            questions.insert(0, f"whether a batch reaches {self.setup.length:,} tokens a sample")
        return questions or ["the true peak (`trainlint show` lists what the estimate assumes)"]

    @property
    def parameters(self) -> int:
        return Weights(self.setup).count


def estimate(run: Run) -> Estimate:
    """Raises `NoEstimate` where too little is known, unless what is known already overflows the card."""
    reading = Reading(run)
    found = Estimate(reading, reading.setup)
    if reading.gaps and found.fits:
        raise NoEstimate(reading.gaps[0])
    if reading.may_spread and not found.fits:
        raise NoEstimate(f"a device map may spread the model over several GPUs; on one it needs {gib(found.needed)}")
    return found


def _context(run: Run, setup: Setup) -> float:
    """CUDA's own. Before torch 1.13 it loaded every kernel at once."""
    is_small = run.gpu.test(lambda card: (card.capability or (8, 0)) < (8, 0)) is Truth.YES
    own = 1.3 if run.versions["torch"].below("1.13") is Truth.YES else 0.15 if is_small else 0.5
    nccl = 0.5 * (setup.sharding.engine != "none")
    return (own + nccl) * GIB
