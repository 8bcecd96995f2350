"""The ways in which a script can disagree with how it is launched."""

from collections.abc import Iterator

from trainlint.model import Fact, Run, Truth
from trainlint_rules.launch._topology import Fault, set_count


def hidden_devices(run: Run) -> Iterator[Fault]:
    hidden = run.uses("too-few-devices")
    if hidden.holds is Truth.YES and run.trains.holds is Truth.YES:
        yield Fault(
            "warning",
            "some processes may have no GPU: the script sets CUDA_VISIBLE_DEVICES to fewer than the launch needs",
            (*hidden.reasons, *run.processes.labelled("this many processes start")),
            "choose the GPUs in the launch command alone",
            "RuntimeError: CUDA error: invalid device ordinal",
            unknown="whether CUDA has started before the variable is set",
        )


def lightning_devices(run: Run) -> Iterator[Fault]:
    """`_sanitize_gpu_ids` in Lightning's device_parser.py."""
    devices, gpus = run.arguments["devices"], run.launch.visible_gpus if run.launch else Fact()
    on_gpus = run.driver.value == "lightning" and run.arguments["accelerator"].is_("gpu", "cuda") is Truth.YES
    if on_gpus and type(devices.value) is int and gpus.value and devices.value > gpus.value:
        yield Fault(
            "error",
            f"Lightning will ask for {devices.value} GPUs, and find {gpus.value}",
            (*devices.labelled(f"{devices.value} are asked for"), *gpus.labelled(f"{gpus.value} are visible")),
            "ask for as many as are visible",
            "MisconfigurationException: You requested gpu: [...] But your machine only has: [...]",
            set_count(devices, "`devices`", gpus.value),
        )


def spread_model(run: Run) -> Iterator[Fault]:
    """accelerate 1.10.1 refuses it in `prepare`, if the map has put the model on more than one device."""
    spread = run.uses("spread-model")
    several = run.sharding.value == "ddp" and (run.processes.value or 0) > 1
    if several and spread.holds is Truth.YES and run.driver.value in ("trainer", "accelerate"):
        yield Fault(
            "warning",
            "the run may stop at start-up: every process spreads the model over all GPUs",
            (*spread.labelled("this spreads the model"), *run.processes.labelled("several processes start")),
            'pass `device_map={"": local_rank}`, or start one process',
            "ValueError: You can't train a model that has been loaded with `device_map='auto'` in any distributed mode",
            unknown="whether the model ends up on more than one GPU",
        )


def no_distributed_launch(run: Run) -> Iterator[Fault]:
    if run.distributed.holds is not Truth.NO:
        return
    plain, advice = (
        run.distributed.labelled("this starts one plain process"),
        "launch it with `torchrun`, even on one GPU",
    )
    one_gpu = run.launch is not None and run.launch.visible_gpus.value == 1
    fsdp, group = run.arguments["fsdp"], run.uses("process-group")
    if run.driver.value == "trainer" and fsdp.holds is Truth.YES:
        on_tpu = run.arguments["fsdp_config"].test(lambda config: isinstance(config, dict) and config.get("xla"))
        if on_tpu < Truth.MAYBE:
            yield Fault(
                "error",
                "Trainer will refuse FSDP without a distributed launch",
                (*plain, *fsdp.labelled("FSDP is asked for")),
                advice,
                "ValueError: Using fsdp only works in distributed training.",
            )
    elif (variable := run.uses("rank-variable")).holds is Truth.YES and run.trains.holds is Truth.YES:
        yield Fault(
            "error",
            "the script will not find its rank, since no launcher sets it",
            (*plain, *variable.reasons),
            advice,
            "KeyError: 'LOCAL_RANK'",
        )
    elif group.holds is Truth.YES:
        yield Fault(
            "error",
            "`init_process_group` will not find its rank, since no launcher sets it",
            (*plain, *group.labelled("the rank is read from the environment")),
            advice,
            "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK "
            "expected, but not set",
        )
    elif run.uses("deepspeed-without-ranks").holds is Truth.YES and run.framework in (None, "trl") and not one_gpu:
        yield Fault(
            "warning",
            "DeepSpeed may fail to start, or use one GPU only: no launcher gives it a rank",
            (*plain, *run.sharding.labelled("DeepSpeed is asked for")),
            advice,
            "ModuleNotFoundError: No module named 'mpi4py'",
            unknown="whether mpi4py is installed and one GPU is intended",
        )
