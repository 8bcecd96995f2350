"""How a run spreads its model over the GPUs, from the launch and the configs of DeepSpeed and FSDP."""

from __future__ import annotations

import re

from trainlint.memory.facts import Facts, is_on, names_in, whole
from trainlint.memory.setup import Sharding
from trainlint.memory.shape import NoEstimate
from trainlint.model import Fact, Node

_PARALLEL = "tensor_parallel|sequence_parallel|pipeline|mics_shard_size|zero_quantized|autotp|compile|zenflow"


def sharding_of(facts: Facts, hidden: int) -> Sharding:
    run = facts.run
    _check_placement(facts)
    is_unseen = not run.launch or (run.accelerate and run.accelerate.open)
    if is_unseen and not run.sharding.values and not run.deepspeed.configs:
        why = "accelerate's default config is not in the files" if run.launch else "no launch command was found"
        facts.assumed.append(f"nothing shards the model, though {why}")
        facts.doubts.append(why)
        return Sharding()
    kinds = ("fsdp2", "fsdp1", "zero3", "zero2", "zero1", "zero0", "none", "ddp")
    is_plain = set(run.sharding.values) == {"none", "ddp"} and not run.sharding.open
    kind = "none" if is_plain else facts.needed(run.sharding, "the sharding", kinds.index)
    if kind in ("none", "ddp"):
        return Sharding("ddp" if kind == "ddp" and run.processes.value != 1 else "none")
    mesh = (run.accelerate and run.accelerate.get("parallelism_config")) or Node({})
    if any(whole(node.value) > 1 for key, node in mesh.entries.items() if "dp_shard" not in key):
        raise NoEstimate("the run uses `parallelism_config`, which is not modelled")
    sharding = _zero(facts, int(kind[-1]), hidden) if kind.startswith("zero") else _fsdp(facts)
    if sharding.stage and facts.on("count_is_default"):
        facts.doubts.append("a variable may give the job more GPUs")
    if sharding.ranks > 1 and not run.processes.known:
        if sharding.stage == 3 or sharding.engine == "fsdp" or run.model.adapter.value == "none":
            facts.gaps.append("the number of GPUs is not known (a launch command can give it)")
        else:
            facts.assumed.append("the adapter's optimizer state is spread over many GPUs")
    return sharding


def _check_placement(facts: Facts) -> None:
    run, where = facts.run, facts.given["device_map"]
    devices = facts.given["visible_gpus"].value
    visible = len(names_in(devices)) or (run.launch and run.launch.visible_gpus.value)
    local = 1 if not run.launch or run.launch.distributed.value is False else run.launch.local_processes.value
    has_own = visible is not None and visible == local
    # ms-swift spreads the model over all the GPUs that a process sees.
    spreads = "spread" in where.values or (run.framework == "swift" and not run.deepspeed.configs)
    launcher = run.accelerate or Node({})
    is_on_cpu = "cpu" in where.values or is_on(launcher.fact("use_cpu").value) or devices in ("", "-1")
    if is_on_cpu or launcher.fact("distributed_type").value in ("MEGATRON_LM", "XLA", "TPU", "MULTI_CPU"):
        raise NoEstimate("the run does not train on GPUs in a way that is modelled")
    if spreads and (facts.on("max_memory") or not (has_own and (local == 1 or run.framework == "swift"))):
        facts.may_spread = True
        facts.assumed.append("the whole model is on one GPU, though a device map may spread it")
    elif "spread" in where.values or where.open:
        facts.doubts.append("a device map may put a part of the model elsewhere")


def _zero(facts: Facts, stage: int, hidden: int) -> Sharding:
    configs = facts.run.deepspeed.alternatives
    if len(configs) != 1 or not configs[0].root.known:
        raise NoEstimate("the DeepSpeed config is not known")
    root = configs[0].root
    zero = root.get("zero_optimization") or Node({})
    for key, node in (*root.entries.items(), *zero.entries.items()):
        if re.search(_PARALLEL, key) and str(node.plain()) not in ("None", "False", "1", "-1", "{}"):
            raise NoEstimate(f"the run uses DeepSpeed's `{key}`, which is not modelled")
    if re.search("master_weights|optimizer_states", f"{root.fact('fp16').value} {root.fact('bf16').value}"):
        facts.doubts.append("DeepSpeed may keep its state in half precision")
    devices = [zero.fact(f"offload_{what}", "device") for what in ("optimizer", "param")]
    if any(device.open for device in devices) or not configs[0].used.known:
        facts.doubts.append("the DeepSpeed config is not certain")
    optimizer, weights = (device.value in ("cpu", "nvme", "auto") for device in devices)

    def size(key: str, default: float, auto: float = 0) -> float:
        stated = zero.fact(key).value
        return auto or default if stated == "auto" else default if stated is None else whole(stated)

    # Transformers fills in "auto". Under stages 1 and 2, overlapping takes a second bucket.
    bucket = size("reduce_bucket_size", 5e8, hidden**2)
    return Sharding(
        "zero",
        (facts.run.processes.value or facts.unknown_ranks) if stage else 1,
        stage,
        bool(stage) and (optimizer or is_on(zero.fact("cpu_offload").value)),
        stage == 3 and (weights or is_on(zero.fact("cpu_offload_params").value)),
        bucket * (1 + (stage < 3 and is_on(zero.fact("overlap_comm").value))) * bool(stage),
        min(size("stage3_max_live_parameters", 1e9), size("stage3_max_reuse_distance", 1e9)),
        size("sub_group_size", 1e9),
    )


def _fsdp(facts: Facts) -> Sharding:
    run = facts.run
    words, own = facts.arguments["fsdp"], facts.arguments["fsdp_config"]
    launcher = run.accelerate.fact("fsdp_config") if run.accelerate else Fact.of(None)
    blocks = [block for block in (launcher.value, own.value) if isinstance(block, dict)]
    options = {str(key).removeprefix("fsdp_"): value for block in blocks for key, value in block.items()}
    listed = " ".join(names_in(words.value)) if not isinstance(words.value, bool) else ""
    if run.driver.value == "torch" or not (blocks or listed):
        facts.assumed.append("FSDP shards each layer fully, and offloads nothing")
        facts.doubts.append("FSDP's own settings are not followed")
    elif (run.driver.value == "trainer" and (words.open or own.open)) or (run.accelerate and run.accelerate.open):
        facts.doubts.append("FSDP's settings are not certain")
    elif options.get("offload_params", False) is None:
        facts.doubts.append("FSDP may offload the weights")
    facts.loads_on_one_rank = is_on(options.get("cpu_ram_efficient_loading", launcher.value))
    strategy = f"{listed} {options.get('sharding_strategy')} {options.get('reshard_after_forward')}".lower()
    if re.search(r"no_shard|\b3\b", strategy):
        return Sharding("ddp")
    ranks = run.launch.local_processes if run.launch and re.search(r"hybrid|\b[45]\b", strategy) else run.processes
    offloads = "offload" in listed or any(is_on(options.get(key)) for key in ("offload_params", "cpu_offload"))
    keeps = re.search(r"grad_op|zero2|\b[25]\b|false", strategy) or options.get("auto_wrap_policy") == "NO_WRAP"
    syncs = "'sync_each_batch': True" in str(facts.arguments["accelerator_config"].value)
    accumulates = run.driver.value == "trainer" or run.uses("accumulate").value
    skips_sync = bool(accumulates and not syncs and whole(facts.accumulation.value) > 1)
    return Sharding(
        "fsdp", ranks.value or facts.unknown_ranks, 2 if keeps else 3, offloads, offloads, skips_sync=skips_sync
    )
