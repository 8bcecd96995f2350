import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import cpu_stack
from support.confined import script, snapshot


@pytest.mark.stack
def test_a_rehearsal_spares_the_checkpoint_that_its_script_removes_and_saves_over(project, tmp_path):
    script(project, "torchrun --nproc_per_node 2 train.py\n", "run.sh")
    script(
        project,
        """
        import os, shutil, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            shutil.rmtree("out")
            os.mkdir("out")
            torch.save(model.state_dict(), "out/model.pt")
            os.system("rm store/best.pt")
        dist.barrier()
        model.load_state_dict(torch.load("out/model.pt"))
        """,
    )
    (tmp_path / "tmp").mkdir()
    before = snapshot(project.parent)
    trainlint = Path(sys.executable).with_name("trainlint")
    result = subprocess.run(
        [trainlint, "dry-run", "run.sh", "--python", cpu_stack.python(), "--output-format", "json"],
        cwd=project,
        env={**cpu_stack.environment(), "TMPDIR": str(tmp_path / "tmp")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert [rehearsal["outcome"] for rehearsal in json.loads(result.stdout)["rehearsals"]] == ["finished"]
    assert "rm store/best.pt" in result.stdout
    assert snapshot(project.parent) == before
    assert not any((tmp_path / "tmp").iterdir())
