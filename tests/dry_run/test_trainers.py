"""A rehearsal brings forward what the real job does later, and nothing that it never does."""

import pytest

from support.rehearsals import rehearse

JOB = """\
import torch, transformers as t
class Breaks(t.TrainerCallback):
    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            logs.flaot()
model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8))
rows = [dict(input_ids=[1, 2], labels=[1, 2])] * 8
args = t.TrainingArguments("out", max_steps={}, logging_steps=50, report_to="none")
t.Trainer(model, args, train_dataset=rows, callbacks=[Breaks()]).train()
"""


@pytest.mark.stack
@pytest.mark.parametrize(("steps", "outcome"), [(49, "finished"), (50, "failed")])
def test_it_logs_only_if_the_job_is_long_enough_to(tmp_path, steps, outcome):
    (tmp_path / "train.py").write_text(JOB.format(steps))
    _, report = rehearse(tmp_path, "--", "python", "train.py")
    assert report["rehearsals"][0]["outcome"] == outcome
