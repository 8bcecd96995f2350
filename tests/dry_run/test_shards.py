"""A rehearsal shows what it sees of sharded weights to the rules that `check` uses."""

import pytest

from support import projects, recipes
from support.rehearsals import rehearse

# `check` does not follow `eval`, so every finding here was observed.
UNSEEN_SHARDING = "eval('fully_shard')(model)"
SAVES = """\
rank = torch.distributed.get_rank()
torch.save(model.state_dict(), f"part-{rank}.pt")
torch.save({name: weight.full_tensor() for name, weight in model.state_dict().items()}, f"whole-{rank}.pt")
if rank == 0:
    torch.save({"model": model.state_dict()}, "final.pt")"""


@pytest.mark.stack
def test_a_stale_optimizer_and_a_lone_shard_get_the_codes_of_check(tmp_path):
    project = recipes.loop(before=recipes.FSDP_START, wrap=UNSEEN_SHARDING, launcher=recipes.TORCHRUN)
    project = recipes.ending_in(project, SAVES)
    status, report = rehearse(projects.write(tmp_path, project), "run.sh")
    lines = project["train.py"].splitlines()
    found = {one["code"]: lines[one["line"] - 1] for one in report["findings"]}
    assert (status, report["rehearsals"][0]["outcome"], len(report["findings"])) == (1, "failed", 2)
    assert "AdamW" in found["TL314"] and "final.pt" in found["TL316"]
