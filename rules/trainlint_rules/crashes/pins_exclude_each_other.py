from collections.abc import Iterator

from trainlint.knowledge.requirements import clashes, ways_out
from trainlint.model import Conditions, Finding, Rule, Run, Truth, Version
from trainlint.model.versions import TARGET


class PinsExcludeEachOther(Rule):
    """One pinned release requires a version of another library that its pin rules out.

    The requirements are those in the metadata of TRL, peft, Axolotl, LLaMA-Factory and ms-swift, with the extras that
    the pin names. It is an error where both pins are in one requirements file, which pip then refuses. It is a warning
    where they are in different places, or where the file pins `triton`, as the output of `pip freeze` does: such an
    environment may have been built in steps, and may work. Installed versions are not judged.

    ## Example

    ```text
    trl==0.24.0
    transformers==4.51.3
    ```

    ## Remedy

    Move one of the two. The finding names the nearest release of each that fits, with the pins that must move along.

    ## Fix safety

    There is no fix: which library may move is your choice.

    ## Source

    The `Requires-Dist` lines of each release.
    """

    code = "TL521"
    name = "pins-exclude-each-other"
    evidence = "source"
    blames_pins = True

    def check_run(self, run: Run) -> Iterator[Finding]:
        for pin, line, other in clashes(run.versions):
            files = {_file(pin), _file(other)}
            # A checkout states its version, but no pin, and may have changed what it requires.
            if not (pin.literal or pin.source == TARGET) or not (_file(other) or other.source == TARGET):
                continue
            conditions = Conditions()
            conditions.add(Truth.YES, (other.cited(), pin.cited()))
            if len(files) > 1 or not _file(pin).endswith((".txt", ".in")) or _file(run.versions["triton"]) in files:
                conditions.add(Truth.MAYBE, unknown="whether the two are installed in one step")
            remedies = list(ways_out(pin, other, run.versions))
            yield from self.report(
                conditions,
                "the install",
                f"fail: {pin} requires {line}, which rules out {other}",
                symptom="ResolutionImpossible",
                remedies=remedies,
                help=", or ".join(remedy.title for remedy in remedies) or f"require {line}",
            )


def _file(version: Version) -> str:
    return version.source.span.path if version.source and version.source.span else ""
