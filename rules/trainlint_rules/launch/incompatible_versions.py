from collections.abc import Iterator
from dataclasses import replace

from trainlint.knowledge.bad_versions import BadSet, bad_sets
from trainlint.knowledge.requirements import completed
from trainlint.model import Conditions, Finding, Rule, Run, Signature, Truth, Version
from trainlint_rules._names import install
from trainlint_rules._step import in_training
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

    Install one of the releases that the finding names, with the other pins that it names beside that release.

    ## Fix safety

    There is no fix: trainlint never edits a pin.

    ## Source

    `docs/versions.md` lists the sets. Their bounds are read from the releases on both sides of each edge.
    The set of torch 2.13.0, transformers 4.57.6 and LoRA under DeepSpeed was run on a CPU. So were wrappers under
    ZeRO-3: DeepSpeed 0.16.4 and 0.19.3 train, and 0.16.5 and 0.19.2 crash.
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
        present = [bad for bad, _ in surest.values()]
        for bad, conditions in surest.values():
            installs = (install(library, _way_out(library, own, present)) for library, own in bad.ways_out)
            remedies = [whole for one in installs if (whole := completed(one, run.versions))]
            yield from self.report(
                conditions,
                "the run",
                f"crash: {bad.fault}",
                symptom=bad.symptom,
                remedies=remedies,
                help=", or ".join(filter(None, (bad.advice, *(remedy.title for remedy in remedies)))),
            )


def _way_out(library: str, own: str, present: list[BadSet]) -> str:
    """One release that leaves all of the run's bad sets, if their ways out have one."""
    bounds = [bound for bad in present for bound in bad.bounds if bound.library == library in dict(bad.ways_out)]
    named = sorted(number for bad in present for name, number in bad.ways_out if name == library)
    leaving = (one for one in named if all(bound.holds(Version.exactly(library, one)) is Truth.NO for bound in bounds))
    return next(leaving, own)


def _conditions(run: Run, bad: BadSet) -> Conditions:
    truths = {run.versions[bound.library]: bound.holds(run.versions[bound.library]) for bound in bad.bounds}
    # Open-ended ranges alone are no evidence: an installer would pick current releases, which fit together.
    if min(truths.values()) < Truth.MAYBE or Truth.YES not in truths.values():
        return Conditions(Truth.NO)
    found = []
    for config in run.deepspeed.alternatives or (None,):
        conditions = in_training(run)
        for version, truth in truths.items():
            conditions.add(truth, (version.cited("is affected"),), f"which {version.library} release is installed")
        for name in bad.triggers:
            TRIGGERS[name](
                conditions, replace(run, deepspeed=replace(run.deepspeed, configs=(config,) if config else ()))
            )
        found.append(conditions)
    surest = max(found, key=lambda one: one.truth)
    if any(one.truth < surest.truth for one in found):
        surest.add(Truth.MAYBE, unknown="which DeepSpeed config is chosen")
    if bad.unconfirmed:
        surest.add(Truth.MAYBE, unknown=bad.unconfirmed)
    return surest
