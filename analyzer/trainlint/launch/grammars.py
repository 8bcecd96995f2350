"""Each launcher's own flags. All of them stop reading flags at the script's name."""

from functools import cache

from trainlint.knowledge.launchers import every_flag
from trainlint.shell.flags import Grammar

# CPython 3.10 to 3.13, `python --help`.
PYTHON = Grammar(switches="b B bb d E i I O OO P q s S u v x", valued="W X c m")


@cache
def grammar_of(launcher: str) -> Grammar:
    """The flags of every release together. Which of them the installed one refuses is for the rules to say."""
    flags = every_flag(launcher)
    switches = " ".join(flag.name for flag in flags.values() if flag.takes is None)
    names = {spelling.lstrip("-").replace("-", "_"): flag.name for spelling, flag in flags.items()}
    aliases = {spelling: name for spelling, name in names.items() if spelling != name}
    return Grammar(switches, " ".join(names.values()), aliases, abbreviates=launcher != "accelerate")


TORCHRUN, ACCELERATE = grammar_of("torchrun"), grammar_of("accelerate")

# accelerate 1.10.1, commands/launch.py. The keys are the sections of its YAML that the flags belong to.
ACCELERATE_KEYS = {
    "": "dynamo_backend gpu_ids machine_rank main_process_ip main_process_port mixed_precision num_machines "
    "num_processes rdzv_backend",
    "deepspeed_config": "deepspeed_config_file deepspeed_exclusion_filter deepspeed_hostfile "
    "deepspeed_inclusion_filter deepspeed_moe_layer_cls_names deepspeed_multinode_launcher gradient_accumulation_steps "
    "gradient_clipping offload_optimizer_device offload_optimizer_nvme_path offload_param_device "
    "offload_param_nvme_path zero3_init_flag zero3_save_16bit_model zero_stage",
}
ACCELERATE_PREFIXES = {
    "fsdp_": "fsdp_config",
    "megatron_lm_": "megatron_lm_config",
    "parallelism_config_": "parallelism_config",
}
# In the order in which `launch_command` tests them.
ACCELERATE_TYPES = {
    "cpu": "NO",
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
    "multi_gpu": "MULTI_GPU",
    "tpu": "XLA",
}
