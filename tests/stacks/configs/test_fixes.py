"""A fix edits the config or the override that the value came from."""

import pytest

from support.command_line import check
from support.projects import edited, read, write

PINS = "torch==2.13.0\ntransformers==4.57.6\nlightning==2.5.5\n"
HYDRA = {
    "requirements.txt": PINS,
    "conf/config.yaml": "defaults: [{trainer: base}, _self_]\nhalf: false\n",
    "conf/trainer/base.yaml": "output_dir: out\nbf16: ${oc.select:brain,false}\nfp16: ${half}\n",
    "train.py": """\
import hydra
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
@hydra.main("conf", "config", version_base=None)
def main(cfg):
    Trainer(AutoModelForCausalLM.from_pretrained("gpt2"), TrainingArguments(**cfg.trainer)).train()
main()
""",
    "run.sh": "python train.py\n",
}
FIRE = {
    "requirements.txt": PINS,
    "train.py": """\
import fire
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
def main(**given):
    Trainer(AutoModelForCausalLM.from_pretrained("gpt2"), TrainingArguments("out", **given)).train()
fire.Fire(main)
""",
    "run.sh": "python train.py\n",
}
CLI = {
    "requirements.txt": PINS,
    "train.py": "from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n",
    "fit.yaml": "trainer:\n  max_epochs: 2\n",
    "run.sh": "python train.py fit -c fit.yaml\n",
}
TARGET = edited(HYDRA, "train.py", "(cfg):\n", "(cfg):\n    hydra.utils.instantiate(cfg.own)\n")
TARGET["conf/config.yaml"] += "own: {_target_: lightning.Trainer}\n"
BOTH = edited(HYDRA, "conf/config.yaml", "half: false\n", "brain: true\nhalf: false\n")


@pytest.mark.parametrize(
    ("project", "file", "after", "broken", "mended"),
    [
        (HYDRA, "conf/trainer/base.yaml", "out\n", "evaluation_strategy: 'no'\n", "eval_strategy: 'no'\n"),
        (HYDRA, "run.sh", ".py", " +trainer.evaluation_strategy=no", " +trainer.eval_strategy=no"),
        (HYDRA, "run.sh", ".py", " '+trainer.evaluation_strategy=no'", " '+trainer.eval_strategy=no'"),
        (BOTH, "run.sh", ".py", " half=true", " half=false"),
        (BOTH, "run.sh", ".py", " 'trainer.fp16=True'", " 'trainer.fp16=False'"),
        (BOTH, "conf/config.yaml", "_self_]\n", "trainer: {fp16: true}\n", "trainer: {fp16: false}\n"),
        (TARGET, "run.sh", ".py", " +own.auto_lr_find=1 half=false", " half=false"),
        (TARGET, "run.sh", ".py", ' "++own.auto_lr_find=a b"', ""),
        (FIRE, "run.sh", ".py", " --evaluation_strategy no", " --eval_strategy no"),
        (FIRE, "run.sh", ".py", " --fp16 True --bf16", " --fp16 False --bf16"),
        (FIRE, "run.sh", ".py", " --fp16 --bf16", " --bf16"),
        (CLI, "fit.yaml", "2\n", "  max_stpes: 4\n", "  max_steps: 4\n"),
        (CLI, "run.sh", ".yaml", " --trainer.max_stpes 4", " --trainer.max_steps 4"),
        (CLI, "run.sh", ".yaml", " --trainer.auto_lr_find=true", ""),
    ],
)
def test_the_fix_lands_where_the_value_is_written(tmp_path, project, file, after, broken, mended):
    write(tmp_path, edited(project, file, after, after + broken))
    assert check(tmp_path, "--fix", "--unsafe-fixes").codes == []
    assert read(tmp_path) == edited(project, file, after, after + mended)
