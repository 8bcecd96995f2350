"""diffusers' models in an accelerate loop."""

import pytest

from support.framework_runs import only_run, project, reported
from support.projects import edited

LORA = "unet.requires_grad_(False); unet.to(dtype=torch.float16); unet.add_adapter(LoraConfig(r=4))"
CHECKPOINTS = "unet.enable_gradient_checkpointing()"


def diffusion(setup, load="", pins="diffusers==0.31.0 peft==0.13.2"):
    code = f"""import torch
from accelerate import Accelerator
from diffusers import UNet2DConditionModel
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
accelerator = Accelerator(mixed_precision="fp16")
unet = UNet2DConditionModel.from_pretrained("base", subfolder="unet", {load})
{setup}
unet.train()
optimizer = torch.optim.AdamW([weight for weight in unet.parameters() if weight.requires_grad])
unet, optimizer = accelerator.prepare(unet, optimizer)
accelerator.backward(unet(torch.randn(1, 4, 8, 8), 1).sample.mean())
optimizer.step()"""
    return project("python go.py", pins, **{"go.py": code})


@pytest.mark.parametrize(
    ("setup", "load", "expected"),
    [
        ("", "", []),
        ("", "torch_dtype=torch.float16", ["TL204 error"]),
        ("", "dtype=torch.float16", ["TL204 error"]),
        (LORA, "", ["TL204 error"]),
        (f"{LORA}; cast_training_params(unet)", "", []),
        (f"{LORA}; cast_training_params([unet], dtype=torch.float32); {CHECKPOINTS}", "", []),
    ],
)
def test_findings(tmp_path, setup, load, expected):
    assert reported(tmp_path, diffusion(setup, load)) == expected


@pytest.mark.parametrize("name", ["AutoModel", "FluxTransformer2DModel", "HunyuanDiT2DModel", "SD3ControlNetModel"])
def test_other_models(tmp_path, name):
    files = edited(
        diffusion("", "torch_dtype=torch.float16", "diffusers==0.33.1"), "go.py", "UNet2DConditionModel", name
    )
    assert reported(tmp_path, files) == ["TL204 error"]


@pytest.mark.parametrize(("pins", "reentrant"), [("diffusers==0.16.1", True), ("diffusers==0.17.0", False), ("", None)])
def test_mode(tmp_path, pins, reentrant):
    assert only_run(tmp_path, diffusion(CHECKPOINTS, pins=pins)).checkpointing.reentrant.value is reentrant
