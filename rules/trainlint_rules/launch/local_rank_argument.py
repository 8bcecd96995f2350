from collections.abc import Iterator
from dataclasses import replace

from trainlint.model import (
    Conditions,
    Finding,
    Launch,
    Reason,
    RejectedArgument,
    Remedy,
    Replace,
    Rule,
    Run,
    Signature,
)

SWITCHES = {"deepspeed": "--no_local_rank", "torch.distributed.launch": "--use_env"}


class LocalRankArgument(Rule):
    """The launcher passes a spelling of the local rank that the script's parser refuses.

    `deepspeed` puts `--local_rank=N` before the script's own arguments. `python -m torch.distributed.launch` does the
    same before torch 2.0, and passes `--local-rank=N` from 2.0. argparse treats the two as different flags, so every
    process stops as it parses its arguments. `torchrun` passes neither.

    ## Example

    ```python
    # python -m torch.distributed.launch train.py, on torch 2
    parser.add_argument("--local_rank", type=int, default=-1)
    ```

    ## Remedy

    Declare both spellings. Or read the `LOCAL_RANK` variable, and turn the flag off with `--no_local_rank` or
    `--use_env`.

    ## Fix safety

    Turning the flag off is offered only for a script that declares neither spelling, and is unsafe, since other code
    may look for the flag.

    ## Source

    `torch/distributed/run.py` in torch 2.13, and `launcher/launch.py` in DeepSpeed 0.19.3.
    argparse's refusal of the flag was run on a CPU.
    """

    code = "TL402"
    name = "local-rank-argument"
    evidence = "cpu"
    signatures = (
        Signature(r"unrecognized arguments:", r"--local[-_]rank"),
        Signature(r"arguments are not used by the HfArgumentParser", r"--local[-_]rank"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        for argument in run.rejected:
            if not argument.from_launcher:
                continue
            flag = argument.name.partition("=")[0]
            conditions = Conditions()
            conditions.require(argument.rejected, f"the parser does not accept {flag}")
            is_by_torch = run.launch and run.launch.launcher == "torch.distributed.launch"
            if is_by_torch and flag == "--local_rank" and "--local-rank" in argument.accepted:
                torch = run.versions["torch"]
                conditions.version(torch, torch.below("2.0"), "spells it with an underscore")
            passed = Reason(f"the launcher passes {flag}", argument.span or run.entry)
            yield from self.report(
                conditions,
                "every process",
                f"stop on {flag}, which the launcher adds",
                also=[passed],
                symptom=_symptom(argument.receiver, flag),
                remedies=_remedies(argument, run.launch),
                help='declare both spellings: `add_argument("--local_rank", "--local-rank", type=int)`',
            )


def _symptom(receiver: str, flag: str) -> str:
    if receiver == "argparse":
        return f"error: unrecognized arguments: {flag}=0"
    if receiver == "click":
        return f"Error: No such option: {flag}"
    return f"ValueError: Some specified arguments are not used by the HfArgumentParser: ['{flag}=0']"


def _remedies(argument: RejectedArgument, launch: Launch | None) -> Iterator[Remedy]:
    # A script that declares the other spelling relies on it, and would take every process for the same rank.
    if any(name.lstrip("-").replace("-", "_") == "local_rank" for name in argument.accepted):
        return
    if launch and launch.launcher in SWITCHES and launch.target and (target := launch.target.span):
        before, switch = replace(target, end_line=target.line, end_column=target.column), SWITCHES[launch.launcher]
        yield Remedy(f"launch with `{switch}`, and read `LOCAL_RANK` instead", (Replace(before, f"{switch} "),))
