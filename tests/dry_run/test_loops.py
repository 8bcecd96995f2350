"""Hand-written jobs that need only torch: what is watched, and that no loop is too long to reach the last line."""

import textwrap

import pytest

from support.rehearsals import rehearse

pytestmark = pytest.mark.stack

START = """\
import os, shutil, torch
import torch.distributed as dist
from torch.utils.data import DataLoader
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(400, 4), batch_size=2, num_workers=4)
def learn(rows):
    model(rows.to("cuda:0")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
FIRST_OWN_LINE = START.count("\n") + 1


def run(project, body, launcher="python", *options):
    (project / "train.py").write_text(START + textwrap.dedent(body))
    status, report = rehearse(project, *options, "--", *launcher.split(), "train.py")
    found = [each for each in report["findings"] if each["code"].startswith(("TL7", "TL9"))]
    return status, report["rehearsals"][0], found


def test_an_endless_job_reaches_its_periodic_save_and_spares_the_real_checkpoint(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.pt").write_text("real weights")
    body = """\
        assert torch.cuda.is_available()
        shutil.rmtree("out")
        os.mkdir("out")
        step = 0
        while step < 10**7:
            for rows in loader:
                learn(rows)
                step += 1
                if step % 5000 == 0:
                    torch.save(model.state_dict(), "out/model.pt")
        model.load_state_dict(torch.load("out/model.pt", map_location="cuda"))
        os.system("aws s3 sync out s3://bucket --token hf_" + "a1B2" * 9)
    """
    status, rehearsal, found = run(tmp_path, body)
    assert (status, found, rehearsal["reached"]) == (0, [], ["a save", "the last line"])
    assert (rehearsal["rows_seen"], rehearsal["rows"]) == (400, 400)
    (note,) = rehearsal["notes"]
    assert note["label"].startswith("not run: aws s3 sync") and "a1B2a1B2" not in note["label"]


def test_ranks_that_diverge_are_both_named(tmp_path):
    body = """\
        dist.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[dist.get_rank()])
        for rows in loader:
            learn(rows)
            if dist.get_rank() == 0:
                dist.barrier()
    """
    status, rehearsal, (finding,) = run(tmp_path, body, "torchrun --nproc_per_node 8")
    assert (status, rehearsal["outcome"], finding["code"]) == (1, "failed", "TL902")
    assert {finding["line"], finding["related"][0]["line"]} == {8, FIRST_OWN_LINE + 5}


@pytest.mark.parametrize(
    ("step", "code"),
    [
        ("model(rows).sum().backward(); optimizer.zero_grad(); optimizer.step()", "TL701"),
        ("model(rows).sum().backward(); eval('optimizer').state_dict()", "TL702"),
        ("eval('torch.nn.Linear(4, 1)')(rows).sum().backward(); optimizer.step()", "TL905"),
        ("learn(rows / 0)", "TL903"),
    ],
)
def test_a_job_that_ends_and_learns_nothing_fails(tmp_path, step, code):
    status, rehearsal, (finding,) = run(tmp_path, f"for rows in loader:\n    {step}\n")
    assert (status, rehearsal["outcome"], finding["code"], finding["severity"]) == (1, "failed", code, "error")


def test_the_rules_of_the_loop_judge_what_only_a_rehearsal_sees(tmp_path):
    body = """\
        scaler, critic = torch.amp.GradScaler("cpu"), torch.nn.Linear(1, 1)
        for_critic = torch.optim.SGD(critic.parameters(), lr=0.1)
        for rows in loader:
            exec("critic.zero_grad(set_to_none=False); critic(rows[:, :1]).sum().backward(); for_critic.step()")
            exec("loss = torch.binary_cross_entropy_with_logits(critic(model(rows)).sigmoid(), torch.ones(2, 1))")
            exec("scaler.scale(loss.sum()).backward(); torch.nn.utils.clip_grad_norm_(model.parameters(), 1)")
            exec("scaler.step(optimizer); scaler.update()")
    """
    status, _, found = run(tmp_path, body)
    lines = {(each["code"], each["line"] - FIRST_OWN_LINE) for each in found}
    assert (status, lines) == (0, {("TL704", 6), ("TL706", 5), ("TL709", 5)})


@pytest.mark.parametrize(
    ("line", "status", "codes"), [("learn(rows / 0)", 0, []), ("learn(rows.flaot())", 1, ["TL901"])]
)
def test_ignore_hides_a_silent_fault_but_never_a_crash(tmp_path, line, status, codes):
    ended, _, found = run(tmp_path, f"for rows in loader:\n    {line}\n", "python", "--ignore", "TL9")
    assert (ended, [finding["code"] for finding in found]) == (status, codes)


def test_a_failure_that_only_the_cut_caused_goes_away_at_a_fuller_size(tmp_path):
    body = """\
        history = []
        for epoch in range(6):
            for rows in loader:
                learn(rows)
            with torch.no_grad():
                guesses = torch.cat([model(rows) for rows in DataLoader(loader.dataset, batch_size=10)])
            history.append(guesses.view(400))
        print(history[5])
    """
    status, rehearsal, found = run(tmp_path, body)
    assert (status, rehearsal["outcome"], found) == (0, "finished", [])


def test_dropout_saves_what_it_does_on_a_gpu(tmp_path):
    body = """\
        from torch.utils.checkpoint import checkpoint
        dtypes = [torch.bfloat16, torch.float32]
        def block(rows):
            return torch.nn.Dropout(0.1)(rows.to(dtypes.pop())).float().square()
        checkpoint(block, model(torch.ones(2, 4)), use_reentrant=False).sum().backward()
        optimizer.step()
    """
    status, rehearsal, found = run(tmp_path, body)
    assert (status, rehearsal["outcome"], found) == (0, "finished", [])


def test_a_rank_that_never_answers_is_inconclusive(tmp_path):
    status, rehearsal, found = run(tmp_path, "import time; time.sleep(600)\n", "python", "--timeout", "1")
    assert (status, rehearsal["outcome"], found) == (2, "inconclusive", [])
