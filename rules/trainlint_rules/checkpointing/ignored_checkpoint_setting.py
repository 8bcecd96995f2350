from collections.abc import Iterator

from trainlint.model import Finding, Remedy, Rule, Run, Signature, Truth


class IgnoredCheckpointSetting(Rule):
    """A checkpointing setting has no effect, because something else overrides it.

    The run checkpoints in another mode than the one written, or not at all. The usual causes:

    - Trainer enables checkpointing again with its own arguments, which replaces an earlier call's;
    - the model's code calls torch's `checkpoint` itself, or is in transformers' old format, and never sees the kwargs;
    - the framework forces a mode;
    - the model overrides `gradient_checkpointing_enable` with a method that does nothing.

    This is a warning. If the mode in effect crashes the run, another rule says so.

    ## Example

    ```python
    model.gradient_checkpointing_enable({"use_reentrant": False})
    Trainer(model=model, args=TrainingArguments(gradient_checkpointing=True)).train()
    ```

    ## Remedy

    Make the setting where it is decided, here in `gradient_checkpointing_kwargs` of the arguments, or delete it.

    ## Fix safety

    Unsafe: the run changes to the mode that was written.

    ## Source

    Run on a CPU: Trainer replaces the mode on transformers 4.46.1, and GLM-4's model file keeps its own. The rest is
    read from transformers 4.35 to 5.27 and the frameworks' sources.
    """

    code = "TL110"
    name = "ignored-checkpoint-setting"
    evidence = "cpu"
    signatures = (Signature(r"You are using an old version of the checkpointing format that is deprecated"),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        if run.trains.holds is Truth.NO:
            return
        for ignored in run.checkpointing.ignored:
            # The mode of checkpointing that is off matters to nobody.
            if ignored.is_switch or run.checkpointing.enabled.holds >= Truth.MAYBE:
                yield self.finding(
                    "warning",
                    "this checkpointing setting has no effect",
                    [ignored.setting, *ignored.overridden_by],
                    remedies=[Remedy("make the setting where it is decided", ignored.changes)],
                    help="make the setting where it is decided, or delete it",
                )
