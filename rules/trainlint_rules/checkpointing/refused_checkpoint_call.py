from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Rule, Run, Signature


class RefusedCheckpointCall(Rule):
    """The call that switches checkpointing on, or that checkpoints a block, raises.

    The script may make the call, or Trainer or peft's k-bit preparation on its behalf. The causes:

    - the model's class derives from `PreTrainedModel` without `supports_gradient_checkpointing = True`, or from
      diffusers' `ModelMixin` without `_supports_gradient_checkpointing = True`;
    - none of its modules has a `gradient_checkpointing` attribute to set;
    - it is a plain `nn.Module`, and has no `gradient_checkpointing_enable` for Trainer to call;
    - it defines `_set_gradient_checkpointing` in the old format, with `value`, and yet calls
      `_gradient_checkpointing_func`, which only the new format sets;
    - the method is newer than the pinned release, or gets too many positional arguments, or no dict;
    - DeepSpeed's checkpoint function gets a keyword, or torch's composable one `use_reentrant=True`;
    - TRL's `selective` key is set with checkpointing off, or where it has to be reentrant.

    Only the project's own classes are judged, and only where all of their bases are known. A keyword that the enable
    method or an override of `_set_gradient_checkpointing` does not take is TL404's finding.

    ## Example

    ```python
    class Heron(PreTrainedModel):  # without supports_gradient_checkpointing
        ...


    Trainer(model=Heron(config), args=TrainingArguments(gradient_checkpointing=True)).train()
    ```

    ## Remedy

    Add what the finding names to the model, or turn checkpointing off.

    ## Fix safety

    There is no fix: only the model's author knows which of its layers can be recomputed.

    ## Source

    Run on a CPU with transformers 4.57.6, torch 2.13.0 and DeepSpeed 0.19.2. The bounds are read from transformers 4.26
    to 5.27, diffusers 0.32.2 and 0.33.0, TRL 1.14 to 1.21, and DeepSpeed 0.19.3 to 0.20.4.
    """

    code = "TL111"
    name = "refused-checkpoint-call"
    evidence = "cpu"
    signatures = (
        Signature(r"(does not support|is not compatible with) gradient checkpointing"),
        Signature(
            r"no attribute '(\w+_checkpointing_enable|_gradient_checkpointing_func|_set_gradient_checkpointing)'"
        ),
        Signature(r"functools\.partial\(\) argument after \*\* must be a mapping"),
        Signature(r"_checkpointing_enable\(\) takes .* positional argument"),
        Signature(r"TypeError: (non_reentrant_)?checkpoint\(\) got an unexpected keyword argument"),
        Signature(r"use_reentrant=True is not supported in composable checkpoint"),
        Signature(r"gradient_checkpointing_kwargs=\{'selective': True\}` (requires|is not supported)"),
    )

    def check_run(self, run: Run) -> Iterator[Finding]:
        # The run ends at the first, and the others often follow from it.
        for call in sorted(run.checkpointing.refused, key=lambda call: not call.applies.known)[:1]:
            conditions = Conditions()
            conditions.add(call.applies.holds, call.applies.reasons, call.applies.why_unknown)
            yield from self.report(conditions, "the run", f"stop: {call.what}", symptom=call.error, help=call.advice)
