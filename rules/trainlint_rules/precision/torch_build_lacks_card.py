import re
from collections.abc import Iterator

from trainlint.model import Finding, Gpu, Rule, Run, Signature, Truth
from trainlint_rules._step import in_training

NO_KERNEL = "no kernel image is available for execution on the device"
TURING, BLACKWELL = (7, 5), (10, 0)
TABLE_READ_IN = "2.13"
CUDA_13_BY_DEFAULT = "2.11"


class TorchBuildLacksCard(Rule):
    """The pinned build of torch has no kernels for the card.

    Builds for CUDA 13 start at compute capability 7.5, so they cannot run on a V100 or a P100. Nor can torch 2.13's
    build for CUDA 12.9. Builds for CUDA 12.6 and before end at 9.0, short of a B200 or an RTX 50 card.

    The build is known from a version such as `2.13.0+cu130`. From torch 2.11, PyPI's own build is for CUDA 13; a pin
    without a suffix gives a warning, since it may be installed from another index.

    ## Example

    ```bash
    #SBATCH --gres=gpu:v100:2
    pip install torch==2.13.0+cu130
    ```

    ## Remedy

    Install the build for CUDA 12.6 on an old card, and one for CUDA 12.8 or later on a Blackwell card.

    ## Source

    Read from `PYTORCH_RELEASES_CODE_CC` in `torch/cuda/__init__.py` of torch 2.13.0.
    """

    code = "TL210"
    name = "torch-build-lacks-card"
    signatures = (Signature(NO_KERNEL), Signature(r"is not compatible with the current PyTorch installation"))

    def check_run(self, run: Run) -> Iterator[Finding]:
        torch, conditions = run.versions["torch"], in_training(run)
        tag = re.search(r"\+cu(\d+)", torch.text)
        if not tag and ("+" in torch.text or torch.at_least(CUDA_13_BY_DEFAULT) is not Truth.YES):
            return
        cuda = int(tag[1]) if tag else 130
        was_read = torch.at_least(TABLE_READ_IN) is Truth.YES
        needs_turing = cuda >= 130 or (cuda == 129 and was_read)

        def lacks(gpu: Gpu) -> bool:
            capability = gpu.capability or TURING
            return capability < TURING if needs_turing else cuda <= 126 and capability >= BLACKWELL

        cards = " or ".join(gpu.name for gpu in run.gpu.values)
        conditions.require(run.gpu, f"the card ({cards}) is too {'old' if needs_turing else 'new'} for it", lacks)
        conditions.version(
            torch, Truth.YES, f"is built for CUDA {cuda // 10}.{cuda % 10}" + ("" if tag else " on PyPI")
        )
        if not tag:
            conditions.doubt("which index torch is installed from")
        elif not (needs_turing or was_read):
            conditions.doubt("whether this build holds code that the driver can compile for the card")
        yield from self.report(
            conditions,
            "the first operation on the GPU",
            "fail: this build of torch has no kernels for the card",
            symptom=f"CUDA error: {NO_KERNEL}",
            help=f"install torch's build for CUDA {'12.6 (`+cu126`)' if needs_turing else '12.8 or later'}",
        )
