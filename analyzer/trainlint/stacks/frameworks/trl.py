"""The `trl` command and its recipes: cli.py (later cli/) and scripts/."""

from __future__ import annotations

from dataclasses import replace

from trainlint.model import Launch, Node, Reason
from trainlint.script.values import FALSE, NONE, UNKNOWN, Call, Const, External, Value, reasons_of
from trainlint.stacks.core.logic import all_of, pick
from trainlint.stacks.core.state import RunState
from trainlint.stacks.frameworks import framework, trl_trainers
from trainlint.stacks.frameworks.settings import FrameworkSettings
from trainlint.stacks.transformers.arguments import ArgumentsObject, TrainingArguments

_SCRIPT_NAMES = frozenset(
    {"env", "accelerate_config", "datasets", "streaming", "test_split_size", "reward_funcs"}
    | {"reward_model_name_or_path", "help", "h"}
)
"""What the command and its scripts take besides the tabled classes."""
_OWN_NAMES = frozenset(
    {"use_peft", "packing", "dataset_text_field", "dataset_num_proc", "dataset_mixture", "dataset_mixer", "datasets"}
    | {"beta", "loss_type", "max_prompt_length", "max_completion_length", "num_generations", "reward_funcs"}
    | {"dataset_config", "dataset_train_split", "dataset_test_split", "assistant_only_loss", "completion_only_loss"}
)
"""Keys that tell a recipe for TRL from one for a script with a plain Trainer."""
_MAPPED = Reason("before 1.8, TRL's script passes a `device_map` for quantized weights")


def train(state: RunState) -> None:
    """`trl sft` and its kin, or a lone recipe, which some project's own script may read."""
    launch = state.plan.launch
    command = (launch.subcommand or "") if launch else ""
    method = "Reward" if command == "reward" else command.upper()
    tables = [f"trl.{method}Config", "trl.ModelConfig", "trl.ScriptArguments"] if method else []
    settings = FrameworkSettings(state, "trl", tables)
    # The scripts themselves, when they are started directly, pass over what they do not know.
    if launch and not launch.target and settings.does("command rejects flags").truth() is not False:
        keys_too = settings.does("command rejects config keys").truth() is not False
        settings.reject_unknown(_SCRIPT_NAMES | _for_launcher(settings), keys_too)
    if launch and not launch.target and settings.does("command drops the launcher's flags", method).truth():
        _drop_launcher_flags(settings, launch)
    if not launch and not state.ev.process.versions["trl"].source and not any(name in settings for name in _OWN_NAMES):
        return _train_plainly(settings)
    method = method or _guess_method(settings)
    args, model_args = TrainingArguments(state, f"trl.{method}Config"), ArgumentsObject(state, "trl.ModelConfig")
    settings.fill(args)
    settings.fill(model_args)
    adapter = trl_trainers.peft_config(state, Call([model_args]))
    keywords = {"model": _load(settings, model_args, method), "args": args, "peft_config": adapter}
    state.ev.call_method(state.ev.call(External(f"trl.{method}Trainer"), Call([], keywords)), "train", Call())
    return None


def _drop_launcher_flags(settings: FrameworkSettings, launch: Launch) -> None:
    """accelerate then runs with its default config, whatever the command says."""
    state, file = settings.state, launch.accelerate_file
    spans = [*(word.span for word in launch.options.values()), *([file.span] if file else [])]
    settings.check_refusals(
        {"launcher_flags": Const(bool(spans), tuple(Reason("it is ignored", at) for at in spans[:1]))}
    )
    unread = Node({}, open=True)
    launch = replace(launch, options={}, accelerate=unread, accelerate_file=None)
    state.revise(accelerate=unread, plan=replace(state.plan, launch=launch))
    framework.forget_processes(state, "accelerate's default config decides")


def _train_plainly(settings: FrameworkSettings) -> None:
    """Nothing says that TRL reads this recipe, so none of its defaults apply."""
    state, args = settings.state, TrainingArguments(settings.state)
    state.revise(framework=None)
    settings.fill(args)
    # What the script that reads it does to the model is not known.
    framework.run_trainer(state, UNKNOWN, args)


def _for_launcher(settings: FrameworkSettings) -> set[str]:
    """The names that the command hands on to `accelerate launch` or torchrun."""
    from trainlint.launch.accelerate_launcher import section_of
    from trainlint.launch.grammars import ACCELERATE, TORCHRUN

    own = {*ACCELERATE.names, *TORCHRUN.names, "config_file", "num_cpu_threads_per_process"}
    names = (str(key) for key, _ in settings.values.entries())
    return {
        name for name in names if name in own or name.startswith(("dynamo_", "fp8_")) or section_of(name) is not None
    }


def _guess_method(settings: FrameworkSettings) -> str:
    return "GRPO" if "num_generations" in settings else "DPO" if "beta" in settings else "SFT"


def _load(settings: FrameworkSettings, model_args: ArgumentsObject, method: str) -> Value:
    state, name = settings.state, settings.get("model_name_or_path", UNKNOWN)
    if state.plan.launch and settings.does("command loads the model as it is told", method).truth() is False:
        return name
    by_command = state.plan.launch and "model_init_kwargs" not in settings
    usual = pick(state.since("trl", "0.23"), model_args.value("dtype"), model_args.value("torch_dtype"))
    quantization = trl_trainers.quantization_config(state, Call([model_args]))
    bits = settings.first("load_in_4bit", "load_in_8bit")
    maps = all_of(bits, quantization, settings.does("command maps quantized weights to a device", method))
    keywords = {
        "torch_dtype": settings.first("dtype", "torch_dtype", default=usual if by_command else UNKNOWN),
        "device_map": pick(maps, Const("one GPU", (*reasons_of(bits), _MAPPED)), NONE) if state.plan.launch else NONE,
        "attn_implementation": settings.get("attn_implementation"),
        "trust_remote_code": settings.on("trust_remote_code"),
        "quantization_config": quantization,
        "use_cache": FALSE,
    }
    return framework.load_model(state, Call([name], keywords))
