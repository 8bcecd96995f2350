from collections.abc import Iterator

from trainlint.model import Conditions, Finding, Reason, Rule, Run
from trainlint_rules.crashes._crash import report_crash


class OutdatedModelClass(Rule):
    """A model class of the project's own was written for transformers 4, and the run loads it with transformers 5.

    Loading fails if its `__init__` never calls `post_init()`, if its `tie_weights` takes no keywords, if
    `_tied_weights_keys` is a list and the config ties the embeddings, or, from 5.4, if it is asked for flash attention
    and sets only `_supports_flash_attn_2`. Stock configs such as Llama's no longer have `rope_theta`.

    One fault is silent. `from_pretrained` builds the model on the meta device, so a buffer with `persistent=False`
    holds uninitialised memory unless `_init_weights` fills it. Under ZeRO-3 it keeps its values.

    ## Example

    ```python
    class Rotary(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("inv_freq", 1e4 ** -(torch.arange(0, size, 2) / size), persistent=False)
    ```

    ## Remedy

    Change the class as the finding says.

    ## Source

    Read from `modeling_utils.py` in transformers 5.0.0 to 5.27.1. Each was reproduced on 5.27.1.
    """

    code = "TL513"
    name = "outdated-model-class"

    def check_run(self, run: Run) -> Iterator[Finding]:
        for crash in run.crashes:
            if crash.kind == "model":
                yield from report_crash(self, crash)
            elif crash.kind == "buffer":
                conditions, reasons = Conditions(), (Reason("it is in no checkpoint", crash.span), *crash.reasons)
                conditions.add(crash.reached.holds, reasons, crash.reached.why_unknown)
                outcome = f"train with uninitialised memory in the buffer `{crash.name}`, and give no error"
                yield from self.report(conditions, "the run", outcome, help=crash.advice)
