from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run


class AdapterNeverApplied(Rule):
    """A `LoraConfig` is built and a pretrained model is frozen, but no model is given the config.

    Nothing fails while some other weight trains, and the run ends without an adapter. It is reported only where the
    whole step was followed, and the config was handed to no code that was not.

    ## Example

    ```python
    self.lm = AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)
    self.lora_config = LoraConfig(r=32)
    ```

    ## Remedy

    Wrap the model: `self.lm = get_peft_model(self.lm, self.lora_config)`.

    ## Fix safety

    There is no fix: the config may be left over, and the model meant to stay frozen.

    ## Source

    Read in peft 0.17.1: a config only holds values.
    """

    code = "TL522"
    name = "adapter-never-applied"
    evidence = "source"

    def check_run(self, run: Run) -> Iterator[Finding]:
        if (unapplied := run.uses("unapplied-adapter")).value:
            message = "this LoRA config reaches no model, so the frozen model will not be tuned"
            yield self.finding("warning", message, unapplied.reasons, help="wrap the model with `get_peft_model`")
