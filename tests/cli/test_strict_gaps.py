"""Beside a run that was followed, a launch that was not still fails `--strict`."""

import pytest

from support.command_line import check
from support.projects import write

HEALTHY = {
    "requirements.txt": "torch==2.9.1\ntransformers==4.57.6\naccelerate==1.10.1\n",
    "run.sh": "python train.py\n",
    "train.py": """
        import transformers as t
        t.Trainer(t.AutoModelForCausalLM.from_pretrained("gpt2"), t.TrainingArguments("out")).train()
    """,
}
LAUNCH = "torchrun --nproc_per_node 8 train.py --deepspeed ds.json"


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({}, 0),
        ({"job.yaml": f"run: |\n  {LAUNCH}\n"}, 2),
        ({"Dockerfile": f"FROM scratch\nCMD {LAUNCH}\n"}, 2),
        ({"submit.py": "import os\nos.system('torchrun ' + input())\n"}, 2),
        ({"submit.py": "import os\nos.system('torchrun train.py')\n"}, 0),
    ],
)
def test_status(tmp_path, files, status):
    write(tmp_path, HEALTHY | files)
    assert (check(tmp_path).status, check(tmp_path, "--strict").status) == (0, status)
