from collections.abc import Iterator

from trainlint.knowledge.renames import rename_of
from trainlint.model import Crash, Finding, Mismatch, Remedy, RemoveKey, Rule, Run, Truth
from trainlint_rules._names import nearest, respell
from trainlint_rules.crashes._mismatch import mismatches, report_mismatch


class LibraryCallMismatch(Rule):
    """A call does not fit the function, method or class in the run's release of a library.

    It passes a keyword that is not taken, too many or too few arguments, or unpacks a tuple of another length than is
    returned. With a range of releases, every one of them must refuse it. The trainers and their arguments are left
    to TL404.

    ## Example

    ```python
    CosineAnnealingLR(optimizer, T_max=steps, verbose=True)  # torch 2.7 removed `verbose`
    ```

    ## Remedy

    Change the call as the finding says, or install the release that it names.

    ## Fix safety

    Safe for a documented rename. Unsafe for a guessed spelling, and for removing a keyword.

    ## Source

    The tables are generated from the source of the libraries' releases; `docs/versions.md` lists them. The sources of
    an installed library outrank them.
    """

    code = "TL511"
    name = "library-call-mismatch"
    evidence = "cpu"

    def check_run(self, run: Run) -> Iterator[Finding]:
        left_to_tl404 = [argument.span for argument in run.rejected if argument.rejected.holds is Truth.YES]
        for crash, mismatch in mismatches(run, "library-call"):
            if crash.span not in left_to_tl404:
                yield from report_mismatch(self, run, crash, *_way_out(run, crash, mismatch))


def _way_out(run: Run, crash: Crash, mismatch: Mismatch) -> tuple[str, list[Remedy]]:
    keyword, written, version = crash.name, mismatch.written, run.versions[mismatch.library]
    if not keyword:
        return "", []
    renamed = next((new for new in rename_of(keyword).to if new in crash.candidates), None)
    if new := renamed or nearest(keyword, crash.candidates):
        remedy = Remedy(f"write `{new}`", respell(written, keyword, new, True), bool(renamed) and not mismatch.doubt)
        return remedy.title if renamed else f"did you mean `{new}`?", [remedy]
    if mismatch.free_of_it and version.below(mismatch.free_of_it[-1]) is Truth.YES:
        return "", []
    return f"remove `{keyword}`", [Remedy(f"remove `{keyword}`", (RemoveKey(written),) if written else ())]
