"""Each launcher's own flags. All of them stop reading flags at the script's name."""

from trainlint.shell.flags import Grammar

# CPython 3.10 to 3.13, `python --help`.
PYTHON = Grammar(switches="b B bb d E i I O OO P q s S u v x", valued="W X c m")

# torch 2.13.0, distributed/run.py and distributed/launch.py.
TORCHRUN = Grammar(
    switches="module no_python run_path standalone use_env virtual_local_rank",
    valued="duplicate_stderr_filters duplicate_stdout_filters event_log_handler local_addr local_ranks_filter log_dir "
    "logs_specs master_addr master_port max_restarts monitor_interval nnodes node_rank nproc_per_node numa_binding "
    "rdzv_backend rdzv_conf rdzv_endpoint rdzv_id redirects role shutdown_timeout signals_to_handle start_method tee",
    aliases={"m": "module", "r": "redirects", "t": "tee"},
    abbreviates=True,
)

# DeepSpeed 0.19.3, launcher/runner.py.
DEEPSPEED = Grammar(
    switches="bind_cores_to_rank elastic_training force_multi module no_local_rank no_python no_ssh no_ssh_check quiet "
    "save_pid",
    valued="autotuning bind_core_list enable_each_rank_log exclude hostfile include launcher launcher_args log_level "
    "master_addr master_port max_elastic_nodes min_elastic_nodes node_rank num_accelerators num_gpus num_nodes "
    "ssh_port venv_script",
    aliases={"H": "hostfile", "e": "exclude", "i": "include", "num_accelerators": "num_gpus", "q": "quiet"},
    abbreviates=True,
)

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
ACCELERATE = Grammar(
    switches=" ".join(ACCELERATE_TYPES) + " debug downcast_bf16 dynamo_use_dynamic dynamo_use_fullgraph "
    "dynamo_use_regional_compilation enable_cpu_affinity fp8_use_autocast_during_eval ipex module no_python "
    "no_tpu_cluster quiet same_network tpu_cluster tpu_use_sudo use_parallelism_config use_xpu",
    aliases={"m": "module", "q": "quiet", "t": "tee"},
)
