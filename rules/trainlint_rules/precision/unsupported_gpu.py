from collections.abc import Iterator

from trainlint.model import Conditions, Fact, Finding, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._step import in_training, rewrite, set_argument, switch_precision

AMPERE = (8, 0)
TURING = (7, 5)
NO_BF16 = "Your setup doesn't support bf16/gpu"
NO_AUTOCAST = "Current CUDA Device does not support bfloat16"
NO_TF32 = "--tf32 requires Ampere or a newer GPU arch"
NO_FLASH = "FlashAttention only supports Ampere GPUs or newer"
NO_FLASH_4 = "Unsupported compute capability"


class UnsupportedGpu(Rule):
    """The run asks for bf16, tf32 or flash attention on a card without it.

    All three need compute capability 8.0 (Ampere), which V100, T4 and RTX 20 cards lack. The card comes from `--gpu`,
    the settings, SLURM's `--gres`, `--gpus` or `--constraint`, or `trainlint doctor`.

    bf16 is an error up to transformers 4.34 or torch 2.2. Later releases emulate it, slowly, so it is a warning.
    A setting that the script chooses at run time is not reported, since such scripts usually ask the card.

    ## Example

    ```bash
    #SBATCH --gres=gpu:v100:4
    torchrun --nproc_per_node 4 train.py --tf32 true
    ```

    ## Remedy

    Use fp16 and the "sdpa" attention, turn tf32 off, or ask for a newer card.

    ## Fix safety

    Unsafe: fp16 has a narrower range than bf16, and "sdpa" can need more memory. Turning tf32 off is safe where
    the card certainly lacks it.

    ## Source

    Read from `is_torch_bf16_gpu_available` and `TrainingArguments` in transformers 4.26 to 5.27, from
    `torch.cuda.is_bf16_supported` in torch 2.13.0, from flash-attn's requirements, and from `cute/interface.py` in
    flash-attn-4 4.0.0b43. Emulation came with
    https://github.com/pytorch/pytorch/pull/115924; https://github.com/pytorch/pytorch/issues/124996
    shows 2.2.2 without it.
    """

    code = "TL207"
    name = "unsupported-gpu"
    signatures = (
        Signature(NO_BF16),
        Signature(NO_AUTOCAST),
        Signature(r"Type bf16 is not supported on your device|bf16 mixed precision requires PyTorch"),
        Signature(NO_TF32),
        Signature(NO_FLASH),
        Signature(NO_FLASH_4),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        yield from self._bf16(run)
        yield from self._tf32(run)
        yield from self._flash(run)

    def _bf16(self, run: Run) -> Iterator[Finding]:
        by_argument = run.arguments["bf16"].value is True
        asked = run.arguments["bf16"] if by_argument else run.precision.map(lambda dtype: dtype == "bf16")
        conditions = _asks(run, asked, "bf16 is on")
        torch, transformers = run.versions["torch"], run.versions["transformers"]
        autocasts = run.driver.value == "torch" and run.sharding.value in ("none", "ddp")
        if by_argument and transformers.below("4.35") is Truth.YES:
            conditions.version(transformers, Truth.YES, "refuses bf16 on it")
        elif (autocasts or run.driver.value in ("trainer", "accelerate")) and torch.below("2.3") is not Truth.NO:
            conditions.version(torch, torch.below("2.3"), "does not emulate bf16")
        else:
            conditions.doubt("whether every kernel that the run needs can emulate bf16")
        outcome = "stop at start-up" if conditions.truth is Truth.YES else "stop, or emulate it slowly"
        remedy = Remedy("train in fp16 instead of bf16", rewrite(run.precision, "fp16"))
        yield from self._report(
            conditions,
            "the card has no bf16, so the run",
            outcome,
            f"ValueError: {NO_BF16}" if by_argument else f"RuntimeError: {NO_AUTOCAST}",
            switch_precision(run, "bf16", "fp16") if by_argument else remedy,
        )

    def _tf32(self, run: Run) -> Iterator[Finding]:
        conditions = _asks(run, run.arguments["tf32"].map(lambda value: value is True), "tf32 is on")
        words = "the card has no tf32, so the run", "stop at start-up"
        remedy = Remedy("turn `tf32` off", set_argument(run, "tf32", False), safe=conditions.truth is Truth.YES)
        yield from self._report(conditions, *words, f"ValueError: {NO_TF32}", remedy)

    def _flash(self, run: Run) -> Iterator[Finding]:
        attention = run.model.attention
        chosen = attention.map(lambda name: name in ("flash_attention_2", "flash_attention_3", "flash_attention_4"))
        called = next((call.reached for call in run.flash_calls if call.reached.value), Fact.of(False))
        conditions = _asks(run, chosen if chosen.value else called, "flash attention is on")
        if not chosen.value and run.gpu.test(lambda gpu: gpu.capability == TURING) >= Truth.MAYBE:
            flash = run.versions["flash-attn"]
            conditions.version(flash, flash.at_least("2"), "dropped Turing cards")
        words = "the card cannot run flash attention, so the first forward pass", "fail"
        remedy = Remedy('use the "sdpa" attention', rewrite(attention, "sdpa"))
        symptom = (
            f"AssertionError: {NO_FLASH_4}" if attention.value == "flash_attention_4" else f"RuntimeError: {NO_FLASH}"
        )
        yield from self._report(conditions, *words, f"{symptom}.", remedy)

    def _report(
        self, conditions: Conditions, subject: str, outcome: str, symptom: str, remedy: Remedy
    ) -> Iterator[Finding]:
        advice = f"{remedy.title}, or ask for an Ampere card or newer"
        return self.report(conditions, subject, outcome, symptom=symptom, remedies=[remedy], help=advice)


def _asks(run: Run, setting: Fact[object], part: str) -> Conditions:
    conditions = in_training(run)
    conditions.add(Truth.of(bool(setting.value)), setting.labelled(part))
    cards = " or ".join(gpu.name for gpu in run.gpu.values)
    conditions.require(run.gpu, f"the card ({cards}) predates Ampere", lambda gpu: (gpu.capability or AMPERE) < AMPERE)
    return conditions
