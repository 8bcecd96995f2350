"""Checkpointing is shown as off only where the whole step was followed, and TRL's own key is honoured."""

import pytest

from support.framework_runs import deepspeed_config, only_run
from support.projects import case, edited, lint
from support.recipes import fsdp, loop, trainer

WRAPPERS = "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper"
OWN_FUNCTION = """\
class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        with torch.no_grad():
            return function(x)"""
SELECTIVE = case("trl-selective-with-reentrant", "fixed")


@pytest.mark.parametrize(
    ("files", "enabled", "reentrant"),
    [
        (loop(), False, None),
        (trainer(), False, None),
        (loop(block="checkpoint(self.block, x, use_reentrant=settings.mode)", before="import settings"), True, None),
        (loop(block="torch.utils.checkpoint.CheckpointFunction.apply(self.block, True, x)"), True, True),
        (
            loop(
                block="tensor_parallel.checkpoint(self.block, False, x)",
                before="from megatron.core import tensor_parallel",
            ),
            None,
            None,
        ),
        (loop(block="Recompute.apply(self.block, x)", before=OWN_FUNCTION), None, None),
        (loop("from fairscale.nn import checkpoint_wrapper", "checkpoint_wrapper(model.block)"), None, None),
        (loop(WRAPPERS, "model.block = checkpoint_wrapper(model.block)"), True, False),
        (trainer("import zoo", "model = zoo.load()"), None, None),
        (trainer("model.model.gradient_checkpointing = True", pins={"transformers": "4.34.1"}), True, True),
        (trainer("model.get_decoder().gradient_checkpointing_enable()"), True, True),
        (trainer("model.get_encoder().gradient_checkpointing_enable()"), None, None),
        (trainer("model.visual.gradient_checkpointing_enable()"), None, None),
        (fsdp(config={"activation_checkpointing": True}), True, False),
    ],
)
def test_what_is_shown(tmp_path, files, enabled, reentrant):
    checkpointing = only_run(tmp_path, files).checkpointing
    assert (checkpointing.enabled.value, checkpointing.reentrant.value) == (enabled, reentrant)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("gradient_checkpointing=True", "gradient_checkpointing=False", "without checkpointing"),
        ('"use_reentrant": False', '"use_reentrant": True', "in the reentrant mode"),
    ],
)
def test_trl_refuses_selective_checkpointing(tmp_path, old, new, words):
    (error,) = lint(tmp_path, edited(SELECTIVE, "train.py", old, new))
    assert (error.code, error.severity, words in error.message) == ("TL111", "error", True)


@pytest.mark.parametrize(
    ("trl", "deepspeed", "refused"),
    [("1.15.0", "0.19.3", True), ("1.20.0", "0.19.2", True), ("1.20.0", "0.19.3", False)],
)
def test_selective_checkpointing_for_peft_under_zero3(tmp_path, trl, deepspeed, refused):
    files = case("trl-selective-is-non-reentrant", "healthy") | {"ds.json": deepspeed_config(3)}
    files = edited(files, "requirements.txt", "trl==1.20.0", f"trl=={trl}\ndeepspeed=={deepspeed}")
    files = edited(files, "train.py", "ddp_find_unused_parameters=True", 'deepspeed="ds.json"')
    assert any(finding.code == "TL111" for finding in lint(tmp_path, files)) is refused
