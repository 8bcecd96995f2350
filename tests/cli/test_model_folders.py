"""A model's own code, where the run names a place that this machine lacks."""

import json

import pytest

from support.command_line import check
from support.projects import write

MODEL = """
import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

class Own(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(8, 2).requires_grad_(False)
        self.block = torch.nn.Linear(2, 2)

    def forward(self, input_ids, labels):
        return {"loss": checkpoint(self.block, self.embed(input_ids), use_reentrant=True).sum()}
"""


def project(root, name, **files):
    train = f"""
        import os, transformers as t
        model = t.AutoModel.from_pretrained({name}, trust_remote_code=True)
        t.Trainer(model, t.TrainingArguments("out")).train()
    """
    copy = {"config.json": json.dumps({"auto_map": {"AutoModel": "modeling.Own"}}), "modeling.py": MODEL}
    base = {"train.py": train, "run.sh": "python train.py", "requirements.txt": "transformers==4.57.6"}
    return write(root, base | {f"vendor/own/{path}": text for path, text in copy.items()} | files)


@pytest.mark.parametrize(
    ("name", "pair"),
    [
        ("'lab/own'", "lab/own=vendor/own"),
        ("'/mnt/models/own/'", "/mnt/models=vendor"),
        ("os.getenv('M')", "*=vendor/own"),
    ],
)
def test_the_flag_and_the_setting_bring_in_the_code(tmp_path, name, pair):
    unmapped = check(project(tmp_path, name))
    assert unmapped.codes == []
    assert "--model-folder" in unmapped.json["unchecked"][0]["reason"]
    assert check(tmp_path, "--model-folder", pair).codes == ["TL105"]
    write(tmp_path, {"trainlint.toml": '[model-folders]\n"{}" = "{}"'.format(*pair.split("="))})
    assert check(tmp_path).codes == ["TL105"]


def test_a_name_that_only_starts_alike_is_not_mapped(tmp_path):
    assert check(project(tmp_path, "'lab/own-v2'"), "--model-folder", "lab/own=vendor/own").codes == []


@pytest.mark.parametrize("pair", ["vendor/own", "lab/own=absent"])
def test_a_bad_mapping_is_refused(tmp_path, pair):
    result = check(project(tmp_path, "'lab/own'"), "--model-folder", pair)
    assert (result.status, pair.rpartition("=")[2] in result.err) == (2, True)
