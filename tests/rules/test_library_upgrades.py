"""What `--target`, `--python` and `--fix` do about a library's names."""

import pytest

from support.command_line import check
from support.projects import lint, read, write

TRAINS = """from transformers import AutoModel, Trainer
trainer = Trainer(AutoModel.from_pretrained("base"))
trainer.train()
"""


def project(code, pins="transformers==5.27.1"):
    return {"train.py": TRAINS + code, "requirements.txt": pins + "\n"}


def test_a_target_lists_every_break(tmp_path):
    code = "from transformers import AutoModelForVision2Seq, HybridCache\ntrainer.tokenizer\n"
    write(tmp_path, project(code, "transformers==4.57.6"))
    assert check(tmp_path).codes == []
    assert check(tmp_path, "--target", "transformers==5.27.1").codes == ["TL510"] * 3


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "from transformers.deepspeed import HfDeepSpeedConfig",
            "from transformers.integrations.deepspeed import HfDeepSpeedConfig",
        ),
        (
            "from transformers import AutoModelForVision2Seq",
            "from transformers import AutoModelForImageTextToText as AutoModelForVision2Seq",
        ),
        (
            "from transformers import AutoModelForVision2Seq as Auto",
            "from transformers import AutoModelForImageTextToText as Auto",
        ),
        (
            "import transformers\ntransformers.AutoModelForVision2Seq",
            "import transformers\ntransformers.AutoModelForImageTextToText",
        ),
        ("trainer.tokenizer.save_pretrained('out')", "trainer.processing_class.save_pretrained('out')"),
    ],
)
def test_a_pure_rename_is_fixed(tmp_path, old, new):
    write(tmp_path, project(old + "\n"))
    assert check(tmp_path, "--fix").codes == []
    assert read(tmp_path)["train.py"] == f"{TRAINS}{new}\n"


@pytest.mark.parametrize("names", ["ALL_LAYERNORM_LAYERS, has_length", "has_length, ALL_LAYERNORM_LAYERS"])
def test_a_name_that_is_found_elsewhere_is_an_unsafe_fix(tmp_path, names):
    files = project(f"from transformers.trainer import {names}\n")
    write(tmp_path, files)
    assert check(tmp_path, "--fix").codes == ["TL510"]
    assert check(tmp_path, "--fix", "--unsafe-fixes").codes == []
    moved = "from transformers.trainer import has_length\nfrom transformers.pytorch_utils import ALL_LAYERNORM_LAYERS\n"
    assert read(tmp_path)["train.py"] == TRAINS + moved


@pytest.mark.parametrize(
    ("code", "pins", "advice"),
    [
        ("from transformers import AdamW", "transformers==4.57.6", "torch.optim.AdamW"),
        ("from transformers import AutoTokeniser", "transformers==4.57.6", "`AutoTokenizer`"),
        ("from transformers import deepspeed", "transformers==4.57.6", "`transformers.integrations.deepspeed`"),
        ("from transformers.utils import is_ipex_available", "transformers==5.27.1", "5.0.0 is the last release"),
        ("from peft import DeloraConfig", "peft==0.17.1", "install peft 0.18.0"),
        ("from trl import ORPOTrainer", "trl==1.21.0", "trl.experimental.orpo.ORPOTrainer"),
    ],
)
def test_the_replacement_is_named(tmp_path, code, pins, advice):
    (finding,) = lint(tmp_path, project(code + "\n", pins))
    assert advice in finding.help


def test_installed_sources_decide_and_are_not_imported(tmp_path):
    packages = {
        "peft-9.0.0.dist-info/METADATA": "",
        "peft/__init__.py": "raise SystemExit\nfrom .novel import *\n",
        "peft/novel.py": "def tune(model, *, rank=8): ...\n",
        "peft/kernels.cpython-311-x86_64-linux-gnu.so": "",
    }
    write(tmp_path / "site-packages", packages)
    code = "from peft import tune, PeftModel\nfrom peft.kernels import fused\ntune(None, rank=4)\ntune(None, r=4)\n"
    found = check(write(tmp_path / "project", project(code)), "--python", tmp_path / "site-packages").json["findings"]
    assert [(finding["code"], finding["severity"]) for finding in found] == [("TL510", "error"), ("TL511", "error")]
