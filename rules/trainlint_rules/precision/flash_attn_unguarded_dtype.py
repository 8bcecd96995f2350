from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from trainlint.model import (
    Change,
    Finding,
    FlashSite,
    InsertLine,
    Reason,
    Remedy,
    Replace,
    Rule,
    Run,
    SourceFile,
    Truth,
)


class FlashAttnUnguardedDtype(Rule):
    """A flash-attn kernel is called with no cast or check of its inputs' dtype.

    The kernels take fp16 and bf16 only, and autocast does not cast for them. The call works until something makes the
    query, key or value float32: a float32 load, a k-bit upcast, DoRA, or a rotary embedding. TL202 reports a run in
    which that happens.

    A guard is a cast of these tensors, or an assertion or branch on their dtype, on the way to the call. It may be in
    a helper, or in every caller within the file and its base classes. A cast of the output, `.to(device)`, a validator
    that allows float32, and checks of availability or head size are no guards.

    This is a warning, or a note where every run that loads the file avoids the call.

    ## Example

    ```python
    q, k = apply_rotary(q, k)
    out = flash_attn_func(q, k, v, causal=True)
    ```

    ## Remedy

    Cast the float32 inputs, and only those, to the half precision that the other inputs or the weights have. A fixed
    `.bfloat16()` breaks the same model when it is loaded in fp16.

    ## Fix safety

    Unsafe: it rounds float32 inputs. The kernel gets copies in one dtype, that of the first half-precision input or
    weight of the module. Where there is none, it computes in bf16 (fp16 if every run does) and its result is cast back.
    Inputs that are already half precision, and all other uses of them, stay as they are.

    There is no fix where the call is in a conditional expression or a `try`, may go to another function or return a
    tuple (flash-attn 3 and 4, `**kwargs`), or where a hand-written backward pass or an in-place cache keeps the inputs.

    ## Source

    Read from the source of flash-attn 1 to 4; the kernels were not run.
    """

    code = "TL201"
    name = "flash-attn-unguarded-dtype"

    def check_file(self, file: SourceFile, runs: Sequence[Run]) -> Iterator[Finding]:
        for site in file.flash_calls:
            # Where `**kwargs` hold the tensors, nothing is known about them.
            if site.guard or not site.tensors:
                continue
            avoided = bool(runs) and all(_avoids(run, site) for run in runs)
            message = f"`{site.function}` will fail if its inputs are ever float32"
            yield self.finding(
                "note" if avoided else "warning",
                f"{message}; no run reaches it" if avoided else message,
                [Reason("nothing casts or checks the inputs' dtype on the way here", site.callee)],
                symptom="RuntimeError: FlashAttention only support fp16 and bf16 data type",
                remedies=[_cast(site, runs)] if site.replaceable else [],
                help="cast those of the query, key and value that are float32 to the model's own half precision",
            )


def _avoids(run: Run, site: FlashSite) -> bool:
    return run.complete and all(use.reached.holds is Truth.NO for use in run.flash_calls if use.span == site.span)


def _cast(site: FlashSite, runs: Sequence[Run]) -> Remedy:
    """The dtype is chosen as the code runs, since one file serves bf16 training and fp16 scoring alike."""
    sources = [tensor.text for tensor in site.tensors]
    parts = ("q", "k", "v") if len(sources) == 3 else ("q", "kv") if len(sources) == 2 else ("qkv",)
    held, dtype, *casts = _unused(["flash_inputs", "half_dtype", *(f"half_{part}" for part in parts)], site)
    inputs = f"({', '.join(sources)})" if len(sources) > 1 else f"[{sources[0]}]"
    first_half = "next((t.dtype for t in {} if t.element_size() == 2), None)".format
    fallback = "half" if runs and all(run.precision.value == "fp16" for run in runs) else "bfloat16"
    targets = ", ".join(casts) if len(casts) > 1 else f"({casts[0]},)"
    lines = (
        f"{held} = {inputs}",
        f"{dtype} = {first_half(held)}",
        *([f"{dtype} = {dtype} or {first_half('self.parameters()')}"] if site.in_module else []),
        f"{targets} = (t.to({dtype}) if {dtype} else t.{fallback}() for t in {held})",
    )
    end = replace(site.span, line=site.span.end_line, column=site.span.end_column)
    changes: tuple[Change, ...] = (
        InsertLine(site.span, "\n".join(lines), "before"),
        *(Replace(tensor.span, cast) for tensor, cast in zip(site.tensors, casts, strict=True) if tensor.span),
        Replace(end, f".to({dtype} or {held}[0].dtype)"),
    )
    return Remedy("cast float32 inputs to the module's half precision", changes)


def _unused(names: Sequence[str], site: FlashSite) -> list[str]:
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    suffix = next(suffix for suffix in suffixes if site.names_in_use.isdisjoint(name + suffix for name in names))
    return [name + suffix for name in names]
