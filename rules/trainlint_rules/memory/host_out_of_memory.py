from collections.abc import Iterator

from trainlint.model import Finding, Rule, Run

HEADROOM = 1.25
"""For the interpreters, the data and the page cache."""


class HostOutOfMemory(Rule):
    """The run needs more host memory than its job asks for.

    Each rank loads its own copy of the model before it goes to the GPU, unless a device map, ZeRO-3 or FSDP's
    `cpu_ram_efficient_loading` prevents that, or the weights are mapped from the checkpoint in their saved dtype.
    Offload moves 16 bytes for each trainable weight to the host. The limit is SLURM's `--mem`, `--mem-per-gpu` or
    `--mem-per-cpu`, or a Kubernetes container's `limits.memory`. It is a warning, since a cluster may not enforce its
    limits, and ranks may not load at one time.

    ## Example

    ```sh
    #SBATCH --mem=64G
    torchrun --nproc_per_node 8 train.py --model_name_or_path models/Llama-2-7b
    ```

    ## Remedy

    Ask for more memory, or load the model in its saved dtype, or offload less.

    ## Source

    Read from `modeling_utils.py` in transformers 4.57.6, and from `runtime/zero/` in DeepSpeed 0.19.2.
    """

    code = "TL802"
    name = "host-out-of-memory"

    def check_run(self, run: Run) -> Iterator[Finding]:
        if run.workload is None or not (run.launch and run.launch.limits_host):
            return
        from trainlint.memory import Estimate, NoEstimate, gib
        from trainlint.memory.host import host_of
        from trainlint.memory.reading import Reading

        try:
            reading = Reading(run)
        except NoEstimate:
            return
        host = host_of(Estimate(reading, reading.setup))
        if host and host.limit.value and not host.fits:
            is_loading = host.loading > host.offloaded
            cause = "each rank loads the whole model" if is_loading else "what is offloaded lives there"
            other = (
                "load the model in the dtype that it was saved in" if is_loading else "offload less, or use more nodes"
            )
            size = f"{host.needed * HEADROOM / 2**30:.0f}G"
            more = f"`memory: {size}i`" if run.launch.host_limit else f"`--mem={size}`"
            yield self.finding(
                "warning",
                f"the job may be killed for host memory: {cause}, which takes {gib(host.needed)} on each node",
                [
                    *host.limit.labelled(f"the job's limit is {gib(host.limit.value)}"),
                    *run.model.name.labelled("the model")[:1],
                ],
                symptom="slurmstepd: error: Detected 1 oom_kill event",
                help=f"ask for {more}, or {other}",
            )
