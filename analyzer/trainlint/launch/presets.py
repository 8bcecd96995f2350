"""The accelerate configs that `trl --accelerate_config NAME` stands for.

Read from trl/accelerate_configs/, where these settings are the same from TRL 0.18.0 to 1.20.0.
"""

_COMMON = {"mixed_precision": "bf16", "num_machines": 1, "num_processes": 8}
_NO_OFFLOAD = {"offload_optimizer_device": "none", "offload_param_device": "none"}
_FSDP = {
    "fsdp_activation_checkpointing": False,
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_offload_params": False,
    "fsdp_state_dict_type": "FULL_STATE_DICT",
}


def _deepspeed(stage: int, **settings: object) -> dict[str, object]:
    config = {"zero_stage": stage, "zero3_init_flag": stage == 3, **settings}
    return {**_COMMON, "distributed_type": "DEEPSPEED", "deepspeed_config": config}


def _fsdp(version: int, **settings: object) -> dict[str, object]:
    return {**_COMMON, "distributed_type": "FSDP", "fsdp_config": {**_FSDP, "fsdp_version": version, **settings}}


TRL_PRESETS: dict[str, dict[str, object]] = {
    "single_gpu": {**_COMMON, "distributed_type": "NO"},
    "multi_gpu": {**_COMMON, "distributed_type": "MULTI_GPU"},
    "zero1": _deepspeed(1, gradient_accumulation_steps=1),
    "zero2": _deepspeed(2, **_NO_OFFLOAD),
    "zero3": _deepspeed(3, **_NO_OFFLOAD, zero3_save_16bit_model=True),
    "fsdp1": _fsdp(1, fsdp_reshard_after_forward="FULL_SHARD", fsdp_sync_module_states=True, fsdp_use_orig_params=True),
    "fsdp2": _fsdp(2, fsdp_reshard_after_forward=True),
}
