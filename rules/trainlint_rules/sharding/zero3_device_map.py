from collections.abc import Iterator

from trainlint.model import Conditions, Fact, Finding, ModelLoad, Reason, Remedy, Rule, Run, Signature, Truth
from trainlint_rules._step import removal, rewrite, stage_2_remedy

INCOMPATIBLE = "DeepSpeed Zero-3 is not compatible with"


class Zero3DeviceMap(Rule):
    """A model is loaded with `device_map` or `low_cpu_mem_usage` under ZeRO-3.

    ZeRO-3 places the weights itself, so `from_pretrained` refuses any `device_map`. Up to transformers 4.50 it refuses
    `low_cpu_mem_usage=True` as well. This applies once transformers knows of the ZeRO-3 config: after
    `TrainingArguments` or `HfDeepSpeedConfig` is built, or accelerate's `zero3_init_flag` takes effect.

    ## Example

    ```python
    args = TrainingArguments(deepspeed="zero3.json")
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    ```

    ## Remedy

    Drop the argument, or pass it only where `is_deepspeed_zero3_enabled()` is false.

    ## Fix safety

    Unsafe: other runs of the same script may rely on the argument.

    ## Source

    Run on a CPU with transformers 4.46.1, 4.57.6 and 5.27.1. The bound is read from `modeling_utils.py`.
    """

    code = "TL307"
    name = "zero3-device-map"
    evidence = "cpu"
    signatures = (Signature(INCOMPATIBLE),)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for load in run.loads:
            yield from self._check(run, load, load.device_map, "device_map")
            yield from self._check(run, load, load.low_cpu_mem_usage, "low_cpu_mem_usage")

    def _check(self, run: Run, load: ModelLoad, passed: Fact[bool], name: str) -> Iterator[Finding]:
        conditions, transformers = Conditions(), run.versions["transformers"]
        conditions.require(passed, f"`{name}` is passed")
        conditions.reasons.append(Reason("the model is loaded here", load.span))
        conditions.require(load.zero3, "ZeRO stage 3 is on by then")
        conditions.add(load.reached.holds, unknown="whether the run makes this call")
        # Two doubts often exclude each other: a script passes a map for QLoRA, and uses ZeRO-3 for full tuning.
        conditions.add(Truth.of(passed.known or load.zero3.known))
        if name == "low_cpu_mem_usage":
            conditions.version(transformers, transformers.below("4.51"), "refuses it under ZeRO-3")
        return self.report(
            conditions,
            "loading the model",
            f"raise ValueError: ZeRO-3 does not allow `{name}`",
            symptom=f"ValueError: {INCOMPATIBLE} passing a `{name}`.",
            remedies=[
                Remedy(f"remove `{name}`", removal(passed.literal)),
                Remedy(f"set `{name}` to None", rewrite(passed, None) if _can_say_none(passed) else ()),
                stage_2_remedy(run),
            ],
            help=f"pass `{name}` only where `is_deepspeed_zero3_enabled()` is false",
        )


def _can_say_none(setting: Fact[object]) -> bool:
    """On a command line, `None` is a word like any other."""
    return setting.literal is not None and setting.literal.path.endswith((".py", ".ipynb", ".yaml", ".yml", ".json"))
