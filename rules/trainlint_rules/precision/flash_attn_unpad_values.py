from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainlint.model import Conditions, Finding, Reason, Remedy, Replace, Rule, Run, SourceFile, Span, Truth, UnpadSite

FIFTH_VALUE_SINCE = "2.7.0"


class FlashAttnUnpadValues(Rule):
    """flash-attn's `unpad_input` is unpacked into more or fewer names than the pinned release returns.

    It returns four values up to 2.6.3, and five from 2.7.0. Model files that were copied from older code unpack four.

    This is an error where a run is seen to go through the statement, and otherwise a warning: such calls often sit in
    an arm that only some masks take. Nothing is reported where the release is not known.

    ## Example

    ```python
    qkv, indices, cu_seqlens, max_length = unpad_input(qkv, mask)  # with flash-attn 2.8.3
    ```

    ## Remedy

    End the names with `*_`, which suits every release.

    ## Fix safety

    Safe. There is none for five names on an old release, since the code may need the fifth value.

    ## Source

    Read from `flash_attn/bert_padding.py` in 2.6.3, 2.7.0 and 2.8.3.
    """

    code = "TL208"
    name = "flash-attn-unpad-values"

    def check_file(self, file: SourceFile, runs: Sequence[Run]) -> Iterator[Finding]:
        version = file.versions["flash-attn"]
        returned = {Truth.YES: 5, Truth.NO: 4}.get(version.at_least(FIFTH_VALUE_SINCE))
        for site in file.unpads:
            if returned is None or (names := len(site.targets)) == returned:
                continue
            conditions, last = Conditions(), site.targets[-1]
            is_reached = any(_goes_through(run, site) and run.versions["flash-attn"] == version for run in runs)
            conditions.add(Truth.YES if is_reached else Truth.MAYBE, unknown="whether a run gets to this line")
            end = replace(last, line=last.end_line, column=last.end_column)
            yield from self.report(
                conditions,
                "this call of `unpad_input`",
                f"fail: it returns {returned} values, and {names} are unpacked",
                also=[Reason(f"{names} names take its result", site.span), version.cited(f"returns {returned}")],
                symptom=f"ValueError: {'too many' if names < returned else 'not enough'} values to unpack",
                remedies=[Remedy("end the names with `*_`", (Replace(end, ", *_"),), safe=True)] if names == 4 else [],
                help="unpack the first four values and `*_`",
            )


def _goes_through(run: Run, site: UnpadSite) -> bool:
    return any(use.span and use.reached.holds is Truth.YES and _holds(site.onward, use.span) for use in run.flash_calls)


def _holds(outer: Span, inner: Span) -> bool:
    return (outer.path, outer.cell) == (inner.path, inner.cell) and outer.line <= inner.line <= outer.end_line
