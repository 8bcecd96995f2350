from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from trainlint.model import (
    Change,
    Finding,
    FlashSite,
    FlashUse,
    InsertLine,
    Reason,
    Remedy,
    Replace,
    Rule,
    Run,
    Severity,
    SourceFile,
    Span,
    Truth,
)


class FlashAttnUnguardedDtype(Rule):
    """Float32 can reach a flash-attn kernel: nothing on the way casts it, refuses it or sends it elsewhere.

    The kernels take fp16 and bf16 only, and autocast does not cast for them. The call works until something makes the
    query, key or value float32: a float32 load, a k-bit upcast, DoRA, or a rotary embedding. TL202 reports a run in
    which that happens.

    The dtype of each input is followed to the call, in training mode, from the function around it and from its callers
    in the file and its base classes. That is done with float32 inputs, and again with half-precision ones under
    autocast. A dtype that comes from a weight or a setting counts as half precision.

    - Guards: a cast of all three, also one made only for float32 or only under autocast; an `assert`, `if` or `match`
      on the dtype or on `element_size()`; `custom_fwd(cast_inputs=...)`; projections in an `autocast` block.
    - No guards: a cast that a float32 rotary or norm undoes, or one made only outside training; a test of the value
      alone, or a cast to its dtype; `.to(device)`; checks of availability or head size.

    The kernels are those of flash-attn 1 to 4, with its private forward functions and attention modules, of
    ring-flash-attn, and of `kernels.get_kernel`.

    This is a warning. Where every run that loads the file feeds the call half precision or avoids it, it is a note,
    one for each function. So is a call of `flash_attn_with_kvcache`, which has no backward pass and only decodes.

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

    There is no fix where the call is in a conditional expression or a `try`, may go to another function, takes
    `**kwargs` or float8 scales, or where a hand-written backward pass or an in-place cache keeps the inputs. Versions 3
    and 4 may return a tuple, so their result has to be assigned to a name or indexed with `[0]`.

    ## Source

    Read from the source of flash-attn 1 to 4 and ring-flash-attn 0.1.8; the kernels were not run.
    """

    code = "TL201"
    name = "flash-attn-unguarded-dtype"

    def check_file(self, file: SourceFile, runs: Sequence[Run]) -> Iterator[Finding]:
        noted: dict[Span | None, list[FlashSite]] = {}
        for site in (site for site in file.flash_calls if not site.guard):
            if runs and all(_is_safe_in(run, site) for run in runs):
                noted.setdefault(site.within, []).append(site)
            elif site.function.endswith("with_kvcache"):
                yield self._finding("note", "; it serves generation, and never training", [site], runs)
            else:
                yield self._finding("warning", "", [site], runs)
        for sites in noted.values():
            is_reached = any(_uses(run, site) for run in runs for site in sites)
            yield self._finding("note", "; no run feeds it that" if is_reached else "; no run reaches it", sites, runs)

    def _finding(self, severity: Severity, aside: str, sites: Sequence[FlashSite], runs: Sequence[Run]) -> Finding:
        first, *others = sites
        inputs = " and ".join(", ".join(f"`{name}`" for name in first.float32).rsplit(", ", 1)) or "an input"
        return self.finding(
            severity,
            f"`{first.function}` will fail if its inputs are ever float32{aside}",
            [
                Reason(f"{inputs} can get here as float32", first.callee),
                *first.widened_by,
                *(Reason("likewise here", site.callee) for site in others),
            ],
            symptom="RuntimeError: FlashAttention only support fp16 and bf16 data type",
            remedies=[_cast(first, runs)] if first.replaceable else [],
            help="cast those of the query, key and value that are float32 to the model's own half precision",
        )


def _uses(run: Run, site: FlashSite) -> list[FlashUse]:
    return [use for use in run.flash_calls if use.span == site.span and use.reached.holds is not Truth.NO]


def _is_safe_in(run: Run, site: FlashSite) -> bool:
    uses = _uses(run, site)
    return all(use.fp32.holds is Truth.NO for use in uses) if uses else run.complete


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
    changes: tuple[Change, ...] = (
        InsertLine(site.span, "\n".join(lines), "before"),
        *(Replace(tensor.span, cast) for tensor, cast in zip(site.tensors, casts, strict=True) if tensor.span),
        _cast_back(site, f".to({dtype} or {held}[0].dtype)"),
    )
    return Remedy("cast float32 inputs to the module's half precision", changes)


def _cast_back(site: FlashSite, cast: str) -> Change:
    name, span = (site.output.text, site.output.span or site.span) if site.output else ("", site.span)
    if not name:
        return Replace(replace(span, line=span.end_line, column=span.end_column), cast)
    line = f"{name} = ({name}[0]{cast}, *{name}[1:]) if isinstance({name}, tuple) else {name}{cast}"
    return InsertLine(site.span, line, "after")


def _unused(names: Sequence[str], site: FlashSite) -> list[str]:
    suffixes = (f"_{number}" if number > 1 else "" for number in count(1))
    suffix = next(suffix for suffix in suffixes if site.names_in_use.isdisjoint(name + suffix for name in names))
    return [name + suffix for name in names]
