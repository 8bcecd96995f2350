from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Reason, Remedy, Rule, Run, SetKey, Signature, Truth
from trainlint_rules._step import in_training, rewrite

HALF_ONLY = "FlashAttention only support fp16 and bf16 data type"


class FlashAttnFp32Run(Rule):
    """The run hands float32 tensors to flash attention.

    flash-attn's kernels take fp16 and bf16 only, and autocast does not cast for them. Float32 gets there from:

    - a model loaded in float32 and run without autocast;
    - `prepare_model_for_kbit_training`, whose float32 embedding passes its dtype through bitsandbytes' layers;
    - DoRA's float32 magnitude on a quantized layer;
    - a rotary function under `@torch.jit.script`, which multiplies in float32 under autocast;
    - bf16 weights under fp16 autocast, or the reverse, since the product of the two is float32;
    - an explicit upcast.

    Under autocast, transformers' own attention casts such inputs back. Custom model files and patches often do not.

    ## Example

    ```python
    model = prepare_model_for_kbit_training(model)
    LlamaAttention.forward = forward_with_flash_attn_func  # no cast of q, k and v
    ```

    ## Remedy

    Cast the query, key and value to half precision just before the call, remove the cause, or use SDPA.

    ## Fix safety

    Unsafe: it changes the attention kernel or the model's precision.

    ## Source

    The dtypes were traced on a CPU with torch 2.0.0 to 2.13.0, bitsandbytes 0.50.2 and GLM-4's model file. The kernel's
    refusal is read from flash-attn's source, and was not run.
    """

    code = "TL202"
    name = "flash-attn-fp32-run"
    signatures = (Signature(r"FlashAttention only supports? fp16(,| and) bf16"),)
    supersedes = ("TL201",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        forward_only = run.launch is not None and run.trains.holds is Truth.NO
        conditions = Conditions() if forward_only else in_training(run)
        conditions.add(run.flash_fp32.holds, unknown=run.flash_fp32.why_unknown or "whether the inputs are float32")
        if run.flash_fp32.holds < Truth.MAYBE:
            return
        calls = [call for call in run.flash_calls if call.fp32.holds >= Truth.MAYBE and call.reached.holds > Truth.NO]
        calls.sort(key=lambda call: min(call.reached.holds, call.fp32.holds), reverse=True)
        yield from self.report(
            conditions,
            "the first forward pass",
            "fail: flash attention gets float32",
            also=[
                *(Reason("this kernel takes only fp16 and bf16", call.span) for call in calls if call.span),
                *run.flash_fp32.reasons,
                *(reason for call in calls for reason in call.fp32.reasons),
                *(run.model.attention.labelled("flash attention is chosen") if _chooses_flash(run) else ()),
                *run.stand_ins,
            ],
            symptom=f"RuntimeError: {HALF_ONLY}",
            remedies=_remedies(run),
            help="cast float32 inputs to the model's half precision before the call, or use SDPA",
        )


def _chooses_flash(run: Run) -> bool:
    return run.model.attention.test(lambda name: "flash" in name) >= Truth.MAYBE


def _remedies(run: Run) -> Iterator[Remedy]:
    if run.model.dtype.value == "fp32":
        loads = tuple(SetKey(load.span, ("torch_dtype",), "auto") for load in run.loads[:1] if load.span)
        yield Remedy('load the model in its saved dtype with `torch_dtype="auto"`', loads)
    if _chooses_flash(run):
        yield Remedy("use `sdpa` attention", rewrite(run.model.attention, "sdpa"))
        if run.framework == "axolotl":
            yield Remedy("set `flash_attention` to false", rewrite(run.model.attention, False))
