"""Builds the small projects that the frameworks' tests lint."""

import json

from support.projects import lint, write
from trainlint.engine import Checker
from trainlint.settings import Settings

LLAMA = "meta-llama/Llama-2-7b-hf"
BROKEN_ZERO3 = "torch==2.5.1 deepspeed==0.16.4"
"""Releases on which non-reentrant checkpointing of frozen weights fails under ZeRO-3."""


def deepspeed_config(stage, **more):
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    halves = {half: {"enabled": "auto"} for half in ("fp16", "bf16")}
    return json.dumps({**automatic, **halves, "zero_optimization": {"stage": stage}, **more}, indent=1)


def project(command, pins, config=None, **files):
    """A launch script, its pins, a config and DeepSpeed configs. Each part is left out if it is empty."""
    yaml = "".join(f"{key}: {json.dumps(value)}\n" for key, value in (config or {}).items())
    parts = {"run.sh": command, "requirements.txt": pins.replace(" ", "\n"), "train.yaml": yaml, **files}
    named = {f"zero{stage}.json": deepspeed_config(stage) for stage in (2, 3) if f"zero{stage}.json" in str(parts)}
    return named | {name: text + "\n" for name, text in parts.items() if text}


def reported(root, files):
    """The errors and warnings, as in "TL102 error"."""
    return sorted({f"{found.code} {found.severity}" for found in lint(root, files) if found.severity != "note"})


def only_error(root, files):
    (found,) = (finding for finding in lint(root, files) if finding.severity == "error")
    return found


def only_run(root, files):
    (run,) = Checker(Settings()).runs([str(write(root, files))])
    return run
