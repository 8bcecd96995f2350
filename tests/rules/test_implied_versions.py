"""What an exact pin says of the libraries that are left open."""

import pytest

from trainlint import api
from trainlint.model import Versions
from trainlint.sources.pins import with_framework_ranges
from trainlint.sources.pins.requirement import pip_pin


@pytest.mark.parametrize(("pin", "deepspeed"), [("axolotl[DeepSpeed]==0.6.0", "0.16.1"), ("axolotl==0.6.0", "")])
def test_an_extra_fixes_its_library(pin, deepspeed):
    versions = with_framework_ranges(Versions({"axolotl": pip_pin(pin).version}), "axolotl")
    assert versions["deepspeed"].text == deepspeed


def test_trl_rules_out_the_transformers_that_took_an_argument(tmp_path):
    (tmp_path / "requirements.txt").write_text("trl==0.24.0\n")
    script = "from trl import SFTConfig, SFTTrainer\nSFTTrainer('m', SFTConfig(evaluation_strategy='no')).train()\n"
    (tmp_path / "train.py").write_text(script)
    assert [one.code for one in api.check([tmp_path]).findings] == ["TL404"]
