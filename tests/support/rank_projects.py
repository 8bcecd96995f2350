"""Projects whose two ranks part, each with its twin. A short timeout stands in for the half hour of a real job."""

from support.recipes import TORCHRUN, ddp, engine, flattened, sharded, trainer, zero

START = "import datetime, time\nimport torch.distributed as dist\nrank = dist.get_rank()\n"
IMPATIENT = "dist.barrier()\ndist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))\n"
SUMS = """\
total, count = torch.tensor([10.0]), torch.tensor([1.0])
if rank == 0:
    dist.all_reduce(total)
    dist.all_reduce(count)
else:
    dist.all_reduce({})
    dist.all_reduce({})
assert total.item() == 20, f"the total is {{total.item()}}"
"""
NORMED = "model.stem = nn.BatchNorm1d(8)"


def then(project, lines):
    return {**project, "train.py": f"{project['train.py']}{START}{lines}\n"}


def guarded(project, call):
    """Rank 0 alone makes the call, or every rank does."""
    # Rank 1 stays, as it would in a real job. An exit of its own would end the wait early.
    return then(project, f"{IMPATIENT}if rank == 0:\n    {call}\ntime.sleep(3 * rank)"), then(project, call)


SKIPPED = {
    "all-reduce": guarded(ddp(), "dist.all_reduce(loss.detach())"),
    "buffers": tuple(
        then(ddp(NORMED), f"{timeout}if rank == 0:\n    {model}(x)\ndist.barrier()")
        for timeout, model in ((IMPATIENT, "model"), ("", "model.module"))
    ),
    "fsdp1-state": guarded(flattened(), "model.state_dict()"),
    "fsdp2-forward": guarded(sharded(), "model(x)"),
    "zero2-checkpoint": guarded(engine(), "engine.save_checkpoint('out')"),
    "zero3-save": guarded(zero(sharding={"stage3_gather_16bit_weights_on_model_save": True}), "trainer.save_model()"),
    "evaluate": guarded(trainer(launcher=TORCHRUN), "trainer.evaluate(data)"),
}
CROSSED = then(ddp(), SUMS.format("count", "total")), then(ddp(), SUMS.format("total", "count"))
SPARE = "model.spare = nn.Linear(8, 8)"
UNUSED = ddp(SPARE), ddp(SPARE, "model.spare.requires_grad_(False)")
MORE_STEPS = """\
for x in {}:
    loss = model(x)
    {}
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
time.sleep(3 * rank)"""
SPOILT = "torch.tensor([1.0, float('inf') if rank else 1.0]).reshape(2, 1, 1).expand(2, 2, 8)"
PARTING = {
    "TL603": then(ddp(), IMPATIENT + MORE_STEPS.format(SPOILT, "if not loss.isfinite():\n        continue")),
    "TL604": then(ddp(), IMPATIENT + MORE_STEPS.format("torch.randn(3, 2, 8)[rank :: dist.get_world_size()]", "")),
}
"""These depend on the data, and so are warnings."""
