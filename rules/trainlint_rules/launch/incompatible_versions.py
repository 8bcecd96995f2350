from collections.abc import Iterator

from trainlint.knowledge.bad_versions import BadSet, bad_sets
from trainlint.model import Conditions, Finding, Rule, Run, Signature, Truth
from trainlint_rules._names import install
from trainlint_rules._step import in_training, will
from trainlint_rules.launch._triggers import TRIGGERS


class IncompatibleVersions(Rule):
    """The run uses a feature that is broken in this set of library versions.

    Each known set is a row in a table, with the releases, the feature that breaks, and a link to its source. For
    example, DeepSpeed 0.16 forbids `no_sync` under ZeRO-2 and ZeRO-3, and Trainer enters it to accumulate gradients up
    to transformers 4.47.0.

    It is an error where every pinned release, or the whole of a range, is in the set. It is a warning where the newest
    release in a range is. Nothing is reported while one of the versions is unknown.

    ## Example

    ```text
    transformers==4.37.2
    accelerate==1.2.1
    ```

    ## Remedy

    Install one of the releases that the finding names.

    ## Fix safety

    There is no fix: trainlint never edits a pin.

    ## Source

    `docs/versions.md` lists the sets. Their bounds are read from the releases on both sides of each edge.
    The set of torch 2.13.0, transformers 4.57.6 and LoRA under DeepSpeed was run on a CPU.
    """

    code = "TL405"
    name = "incompatible-versions"
    evidence = "cpu"
    blames_pins = True
    signatures = tuple(Signature(pattern, pattern) for pattern in dict.fromkeys(bad.pattern for bad in bad_sets()))

    def check_run(self, run: Run) -> Iterator[Finding]:
        surest: dict[str, tuple[BadSet, Conditions]] = {}
        for bad in bad_sets():
            conditions = _conditions(run, bad)
            if conditions.truth > (surest[bad.fault][1].truth if bad.fault in surest else Truth.NO):
                surest[bad.fault] = bad, conditions
        for bad, conditions in surest.values():
            remedies = [install(library, version) for library, version in bad.ways_out]
            yield self.finding(
                conditions.severity,
                f"the run {will(conditions)} crash: {bad.fault}",
                conditions.reasons,
                symptom=bad.symptom,
                unknowns=conditions.unknowns,
                remedies=remedies,
                help=", or ".join(filter(None, (bad.advice, *(remedy.title for remedy in remedies)))),
            )


def _conditions(run: Run, bad: BadSet) -> Conditions:
    truths = {run.versions[bound.library]: bound.holds(run.versions[bound.library]) for bound in bad.bounds}
    # Open-ended ranges alone are no evidence: an installer would pick current releases, which fit together.
    if min(truths.values()) < Truth.MAYBE or Truth.YES not in truths.values():
        return Conditions(Truth.NO)
    conditions = in_training(run)
    for version, truth in truths.items():
        conditions.add(truth, (version.cited("is affected"),), f"which {version.library} release is installed")
    for name in bad.triggers:
        TRIGGERS[name](conditions, run)
    if bad.unconfirmed:
        conditions.add(Truth.MAYBE, unknown=bad.unconfirmed)
    return conditions
