from collections.abc import Iterator
from itertools import islice

from trainlint.model import Finding, Reason, Rule, Run

MAX_WAYS = 24
MAX_TRIED = 4
MAX_ADVISED = 3


class OutOfMemory(Rule):
    """The run needs more memory than its GPU has.

    trainlint [estimates](memory.md) the peak from the model's `config.json` and the run's settings. The finding is an
    error where what the files make certain exceeds the card, and a warning where only the estimate does. It needs the
    card's size, from `--gpu`, the `gpu` setting, the job's file or `doctor`. `trainlint show` draws the estimate.

    ## Example

    ```sh
    #SBATCH --gres=gpu:v100:1
    python train.py --model_name_or_path models/Llama-2-7b --optim adamw_torch
    ```

    ## Remedy

    The finding lists the smallest changes that fit, each with its own estimate: a smaller micro-batch with more
    accumulation, checkpointing, a fused loss, a higher ZeRO stage, more GPUs, offload, an 8-bit optimizer, or LoRA.

    ## Fix safety

    Unsafe: each change costs speed, and some alter what is learned.

    ## Source

    Held against torch's own count of live tensors on a CPU, and against published measurements on GPUs.
    """

    code = "TL801"
    name = "out-of-memory"

    def check_run(self, run: Run) -> Iterator[Finding]:
        if run.workload is None or not any(card.memory for card in run.gpu.values):
            return
        # Few runs get this far, and the others should not pay for the imports.
        from trainlint.memory import NoEstimate, estimate, gib
        from trainlint.memory.savings import ways_to_fit
        from trainlint_rules.memory._edits import remedies

        try:
            found = estimate(run)
        except NoEstimate:
            return
        if found.fits or not found.capacity:
            return
        is_certain = found.floor > found.capacity
        outcome = "will" if is_certain else "may"
        need = f"{'at least' if found.reading.gaps else 'about'} {gib(found.process)}"
        ways = list(islice(ways_to_fit(found), MAX_WAYS))
        offered = [[remedy for remedy in remedies(found, way) if remedy.changes] for way in ways]
        by_hand = [way for way, edits in zip(ways, offered, strict=True) if not edits]
        as_small = [way.title for way in by_hand if len(way.savings) == len(ways[0].savings)]
        parts = ", ".join(f"{name} {gib(size)}" for name, size in found.parts.items() if size > 2**26)
        reading = found.reading
        lines = [
            run.model.name.labelled(f"the model has {found.parameters / 1e9:.1f} billion weights")[:1],
            reading.batch.labelled(f"the micro-batch is {reading.batch.value}")[: reading.batch.known],
            reading.length.labelled(f"a sample has up to {found.setup.length:,} tokens")[: reading.length.known],
        ]
        if found.overflows_by_batch:  # Then its size is the line to change.
            lines.append(lines.pop(0))
        yield self.finding(
            "error" if is_certain else "warning",
            f"the run {outcome} run out of GPU memory: it needs {need}, and the card offers {gib(found.capacity)}",
            [
                *(reason for cited in lines for reason in cited if reason.span),
                Reason("the run starts here", run.entry),
                *run.gpu.reasons[:1],
                Reason(f"at its peak, in {found.moment.name}: {parts}"),
                *[Reason(f"of that, the files make {gib(found.floor)} certain")] * is_certain,
                *(Reason(f"it also fits if you {title}") for title in as_small[:1] if any(offered)),
            ],
            symptom="torch.OutOfMemoryError: CUDA out of memory.",
            unknowns=() if is_certain else found.open_questions,
            remedies=[remedy for edits in [*filter(None, offered)][:MAX_TRIED] for remedy in edits],
            help=", or ".join(way.title for way in by_hand[:MAX_ADVISED])
            or "shard the model over more GPUs, or use larger ones",
        )
