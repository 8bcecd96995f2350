"""The `trl` command and its recipes: cli.py (later cli/) and scripts/."""

from __future__ import annotations

from trainlint.script.values import FALSE, UNKNOWN, Call, External, Value
from trainlint.stacks import framework, trl_trainers
from trainlint.stacks.job import Job
from trainlint.stacks.settings import Settings
from trainlint.stacks.transformers.arguments import Arguments, TrainingArguments

_SCRIPT_NAMES = frozenset(
    {"env", "accelerate_config", "datasets", "streaming", "test_split_size", "reward_funcs"}
    | {"reward_model_name_or_path", "help", "h"}
)
"""What the command and its scripts take besides the tabled classes."""


def train(job: Job) -> None:
    """`trl sft` and its kin, or a lone recipe, which some project's own script may read."""
    launch = job.plan.launch
    command = (launch.subcommand or "") if launch else ""
    method = "Reward" if command == "reward" else command.upper()
    tables = [f"trl.{method}Config", "trl.ModelConfig", "trl.ScriptArguments"] if method else []
    settings = Settings(job, "trl", tables)
    # The scripts themselves, when they are started directly, pass over what they do not know.
    if launch and not launch.target and settings.does("command rejects flags").truth() is not False:
        keys_too = settings.does("command rejects config keys").truth() is not False
        settings.reject_unknown(_SCRIPT_NAMES | _for_launcher(settings), keys_too)
    method = method or _guess_method(settings)
    args, model_args = TrainingArguments(job, f"trl.{method}Config"), Arguments(job, "trl.ModelConfig")
    settings.fill(args)
    settings.fill(model_args)
    adapter = trl_trainers.peft_config(job, Call([model_args]))
    keywords = {"model": _load(settings, model_args), "args": args, "peft_config": adapter}
    job.ev.call_method(job.ev.call(External(f"trl.{method}Trainer"), Call([], keywords)), "train", Call())


def _for_launcher(settings: Settings) -> set[str]:
    """The names that the command hands on to `accelerate launch` or torchrun."""
    from trainlint.launch.accelerate_launcher import section_of
    from trainlint.launch.grammars import ACCELERATE, TORCHRUN

    own = {*ACCELERATE.names, *TORCHRUN.names, "config_file", "num_cpu_threads_per_process"}
    names = (str(key) for key, _ in settings.values.entries())
    return {
        name for name in names if name in own or name.startswith(("dynamo_", "fp8_")) or section_of(name) is not None
    }


def _guess_method(settings: Settings) -> str:
    return "GRPO" if "num_generations" in settings else "DPO" if "beta" in settings else "SFT"


def _load(settings: Settings, model_args: Arguments) -> Value:
    keywords = {
        "torch_dtype": settings.first("dtype", "torch_dtype", default=UNKNOWN),
        "attn_implementation": settings.get("attn_implementation"),
        "trust_remote_code": settings.on("trust_remote_code"),
        "quantization_config": trl_trainers.quantization_config(settings.job, Call([model_args])),
        "use_cache": FALSE,
    }
    return framework.load_model(settings.job, Call([settings.get("model_name_or_path", UNKNOWN)], keywords))
