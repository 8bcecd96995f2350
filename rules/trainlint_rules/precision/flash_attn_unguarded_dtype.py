import re
from collections.abc import Iterator, Sequence

from trainlint.model import (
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

CASTS = {"bf16": "bfloat16", "fp16": "half"}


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

    Cast the inputs to the half precision in which the model trains, just before the call.

    ## Fix safety

    Unsafe: the output takes the dtype of the cast, which the next layer must accept.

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
                remedies=[_cast(site, runs)],
                help="cast the query, key and value to fp16 or bf16 before the call",
            )


def _avoids(run: Run, site: FlashSite) -> bool:
    return run.complete and all(use.reached.holds is Truth.NO for use in run.flash_calls if use.span == site.span)


def _cast(site: FlashSite, runs: Sequence[Run]) -> Remedy:
    half = _half_precision(runs)
    method = CASTS[half or "bf16"]
    names = [tensor.text for tensor in site.tensors]
    if half is None and all(name.isidentifier() for name in names):
        # The model may well run in fp16, so inputs that are already half precision are left alone.
        cast = f"{{0}}.{method}() if {{0}}.element_size() > 2 else {{0}}"
        listed = ", ".join(names)
        value = cast.format(listed) if len(names) == 1 else f"({cast.format('t')} for t in ({listed}))"
        return Remedy(
            "cast float32 inputs to bf16 before the call", (InsertLine(site.span, f"{listed} = {value}", "before"),)
        )
    if half is None and any("(" in name or name.startswith("*") for name in names):
        return Remedy("cast float32 inputs to the model's half precision before the call", ())
    if half is None:
        casts = ((tensor, "{0}.bfloat16() if {0}.element_size() > 2 else {0}") for tensor in site.tensors)
        edits = tuple(Replace(tensor.span, cast.format(_operand(tensor.text))) for tensor, cast in casts if tensor.span)
        return Remedy("cast float32 inputs to bf16", edits)
    changes = [Replace(tensor.span, _with_cast(tensor.text, method)) for tensor in site.tensors if tensor.span]
    return Remedy(f"cast the inputs to {half}", tuple(changes))


def _half_precision(runs: Sequence[Run]) -> str | None:
    """The half-precision dtype in which all the runs compute, if they agree on one."""
    dtypes = {run.precision.value if run.precision.value in CASTS else run.model.dtype.value for run in runs}
    return next((half for half in CASTS if dtypes == {half}), None)


def _with_cast(source: str, method: str) -> str:
    if source.startswith("*"):
        return f"*(t.{method}() for t in {source[1:]})"
    return f"{_operand(source)}.{method}()"


def _operand(source: str) -> str:
    return source if re.fullmatch(r"[\w.]+(\[[^][]*\]|\([^()]*\))?", source) else f"({source})"
