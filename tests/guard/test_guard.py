"""The guard inside real jobs."""

import re
import subprocess
import sys

import pytest

import trainlint
from support import projects, real_runs
from support.proof_table import (
    AUTO_THRESHOLD,
    DORA,
    FROZEN_EMBEDDING,
    PROOFS,
    SCALED_STEP,
    SCALER,
    SMALL_LORA,
    in_checkpoint,
)
from support.recipes import LORA, NON_REENTRANT, PLAIN_STEP, REENTRANT, ddp, engine, fsdp, loop, trainer, zero
from trainlint.runtime.guard.messages import CHECKED

GUARD = "import trainlint\nwatch = trainlint.guard(model)"
CALLBACK = "callbacks=[trainlint.GuardCallback()]"
STOPPED = "GuardError: trainlint stopped the job before its first backward pass"
REPORT = """
import hashlib
state = [torch.get_rng_state(), *(getattr(p, "ds_tensor", p).detach() for p in model.parameters())]
print("state", hashlib.sha256(b"".join(part.numpy().tobytes() for part in state)).hexdigest())
print("hooks", sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()),
      sum(len(p._backward_hooks or ()) for p in model.parameters()),
      len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks))
print("libcst" in sys.modules)
"""
STEP_RULES = ("TL102", "TL104", "TL105", "TL106", "TL109", "TL203")
STEP_PROOFS = [proof for proof in PROOFS if proof.code in STEP_RULES]


def guarded(project):
    script = project["train.py"]
    if "train_dataset=data" in script:
        script = "import trainlint\n" + script.replace("train_dataset=data", f"train_dataset=data, {CALLBACK}")
    else:
        script = script.replace("for x in", f"{GUARD}\nfor x in")
    return {**project, "train.py": script}


def reporting(project):
    return {**project, "train.py": "import sys\n" + project["train.py"] + REPORT}


@pytest.fixture
def run(tmp_path_factory):
    return lambda project: real_runs.run(projects.write(tmp_path_factory.mktemp("project"), project))


def test_naming_the_guard_imports_no_library():
    probe = "import sys, trainlint; trainlint.guard, trainlint.GuardCallback(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.split()
    assert "trainlint.runtime.guard" in loaded
    assert not {"torch", "transformers", "libcst", "yaml"} & set(loaded)


def test_it_needs_a_module():
    with pytest.raises(TypeError, match="needs a torch module, and got str"):
        trainlint.guard("meta-llama/Llama-3.1-8B")


@pytest.mark.stack
class TestFaults:
    @pytest.mark.parametrize("proof", STEP_PROOFS, ids=lambda proof: proof.name)
    def test_every_rank_stops_before_its_first_backward_pass(self, run, proof):
        outcome = run(guarded(proof.broken))
        for rank in outcome.ranks:
            assert STOPPED in rank["error"] and f"error[{proof.code}]" in rank["error"], outcome.log
            assert rank["backward_passes"] == 0

    def test_it_cites_a_hard_coded_checkpoint_call(self, run):
        block, stage = in_checkpoint("x, use_reentrant=False"), {"zero_optimization": {"stage": 3}}
        outcome = run(guarded(engine("model.block.norm.requires_grad_(False)", block=block, config=stage)))
        assert "train.py:25: checkpointing is non-reentrant" in outcome.errors[0]
        assert "frozen (block.norm.bias, block.norm.weight)" in outcome.errors[0]

    def test_a_fault_on_one_rank_stops_both(self, run):
        block = in_checkpoint("x.detach() if torch.distributed.get_rank() else x, use_reentrant=True")
        first, second = run(guarded(ddp(block=block))).ranks
        assert "on rank 1:\nerror[TL105]" in first["error"]
        assert STOPPED in second["error"]

    def test_fp16_weights_under_a_scaler(self, run):
        watch = "import trainlint\ntrainlint.guard(model, optimizer=optimizer, scaler=scaler)"
        (rank,) = run(loop("model.half()", SCALER, wrap=watch, step=SCALED_STEP)).ranks
        assert "error[TL204]" in rank["error"] and "stem.weight" in rank["error"]

    def test_a_silent_run_is_reported_and_goes_on_when_told_not_to_stop(self, run):
        options = CALLBACK.replace("()", "(stop=False)")
        outcome = run(trainer("import trainlint", FROZEN_EMBEDDING, flags=REENTRANT, options=options))
        assert not outcome.errors and len(outcome.untrained) == 18
        assert "error[TL105]" in outcome.log and CHECKED not in outcome.log
        assert "18 trainable weights got no gradient in the first step: model.layers.0.self_attn.q_proj" in outcome.log

    @pytest.mark.parametrize("build", [loop, engine])
    def test_it_names_weights_that_get_no_gradient(self, run, build):
        outcome = run(guarded(build(block="x")))
        assert not outcome.errors
        assert "4 trainable weights got no gradient in the first step: block.norm.weight," in outcome.log

    def test_an_ignored_rule_stops_nothing(self, run):
        options = CALLBACK.replace("()", '(ignore=["reentrant-without-input-grad"])')
        outcome = run(trainer("import trainlint", FROZEN_EMBEDDING, flags=REENTRANT, options=options))
        assert not outcome.errors and "TL105" not in outcome.log


FLASH_ATTENTION = """\
from flash_attn import flash_attn_func as kernel


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 8, device="{device}")

    def forward(self, x):
        q = self.projection(x.to("{device}")).view(1, 2, 1, 8)
        return kernel(q, q.half(), q.half())
"""
# flash-attn imports only on a GPU. This has its entry point and its refusal, which is all that the guard reads.
CPU_KERNEL = """\
def flash_attn_func(q, k, v):
    if q.dtype.itemsize != 2:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
"""


def flash_project(device, files):
    before = FLASH_ATTENTION.format(device=device)
    return guarded(loop("model.block = Attention()", before=before, files=files))


def assert_blames_the_attention(log):
    assert "error[TL202]" in log
    assert "block (Attention) hands float32 q to flash_attn_func" in log
    assert "float32 came out of block.projection" in log
    assert "RuntimeError: FlashAttention only support fp16 and bf16" in log


@pytest.mark.stack
def test_it_names_the_module_that_hands_fp32_to_a_stand_in_kernel(run):
    assert_blames_the_attention(run(flash_project("cpu", {"flash_attn.py": CPU_KERNEL})).log)


@pytest.mark.gpu
def test_it_names_the_module_that_hands_fp32_to_flash_attn(tmp_path):
    pytest.importorskip("flash_attn")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    projects.write(tmp_path, flash_project("cuda", {}))
    job = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert_blames_the_attention(job.stderr)


COMPILE = 'model = torch.compile(model, backend="eager")'
ZERO3 = {"zero_optimization": {"stage": 3}}
NON_REENTRANT_BLOCK = in_checkpoint("x, use_reentrant=False")
FSDP2 = """\
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
mesh = torch.distributed.init_device_mesh("cpu", (2,))
fully_shard(model.block, mesh=mesh)
fully_shard(model, mesh=mesh)"""
LAST_LAYER_ONLY = "model.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8).requires_grad_(False))"
HEALTHY = {
    **{proof.name: proof.fixed for proof in STEP_PROOFS},
    "zero3-nothing-frozen": zero(flags=NON_REENTRANT),
    "zero3-no-gradient-through-the-frozen-layer": zero(
        FROZEN_EMBEDDING, "model.model.layers[0].requires_grad_(False)", flags=NON_REENTRANT
    ),
    "zero3-frozen-linear-outside-zero-init": engine(
        "model.block.linear.requires_grad_(False)", block=NON_REENTRANT_BLOCK, config=ZERO3
    ),
    "zero3-only-the-last-module-frozen": engine(LAST_LAYER_ONLY, block=NON_REENTRANT_BLOCK, config=ZERO3),
    "zero3-check-turned-off": engine(
        "model.block.norm.requires_grad_(False)",
        block=in_checkpoint('x, use_reentrant=False, determinism_check="none"'),
        config=ZERO3,
    ),
    "zero3-fp32-adapters-in-one-process": zero(
        SMALL_LORA, flags="--bf16", sharding=AUTO_THRESHOLD, launcher="torchrun --nproc_per_node 1"
    ),
    "fsdp1-original-parameters": fsdp(config={"use_orig_params": True}, flags=NON_REENTRANT),
    "fsdp1-dora-in-fp32": fsdp(DORA, flags=NON_REENTRANT),
    "fsdp2": loop(FSDP2, block=NON_REENTRANT_BLOCK, launcher="torchrun --nproc_per_node 2"),
    "accumulation": trainer(flags=f"{REENTRANT} --gradient_accumulation_steps 2"),
    "scripted-block": loop("model.block = torch.jit.script(nn.Linear(8, 8))"),
}


@pytest.mark.stack
class TestHealthyJobs:
    @pytest.mark.parametrize("name", HEALTHY)
    def test_it_prints_one_line_on_one_rank(self, run, name):
        outcome = run(guarded(HEALTHY[name]))
        assert outcome.trains, outcome.log
        assert re.findall("trainlint: (.*)", outcome.log) == [CHECKED]

    @pytest.mark.parametrize(
        "project",
        [
            loop(
                "model.block.norm = nn.Dropout(0.5)",
                block=NON_REENTRANT_BLOCK,
                step=PLAIN_STEP + "\nprint(loss.item())",
            ),
            ddp("model.block.norm = nn.Dropout(0.5)", block=in_checkpoint("x, use_reentrant=True")),
            zero(LORA.replace("r=16", "r=16, lora_dropout=0.5"), flags=NON_REENTRANT, pins={"deepspeed": "0.19.3"}),
        ],
        ids=["loop", "ddp", "zero3"],
    )
    def test_it_leaves_losses_weights_and_rng_identical_and_no_hook_behind(self, run, project):
        results = r"^(?:state \w+|hooks .*|False|\d\.\d+)$|'train_loss': [\d.]+"
        plain, watched = run(reporting(project)), run(reporting(guarded(project)))
        expected = re.findall(results, plain.log, re.MULTILINE)
        assert len(expected) >= 3 * len(plain.ranks)
        assert re.findall(results, watched.log, re.MULTILINE) == expected

    @pytest.mark.internal_error
    @pytest.mark.parametrize(
        "victim",
        [
            "live_run._versions",
            "checkpoints._origin",
            "checkpoints.CheckpointLog._note_save",
            "gradients.GradientWatch._note",
        ],
    )
    def test_a_fault_of_its_own_on_one_rank_ends_only_the_guard(self, run, victim):
        imports = "import trainlint.runtime.guard as inside"
        sabotage = f"{imports}\nif torch.distributed.get_rank():\n    inside.{victim} = lambda *_: 1 / 0"
        outcome = run(guarded(ddp(sabotage, block=NON_REENTRANT_BLOCK)))
        assert outcome.trains, outcome.log
        assert "the guard did not check this job: it failed with ZeroDivisionError" in outcome.ranks[1]["log"]

    def test_a_guard_on_one_rank_alone_does_not_hang(self, run):
        watch = "import trainlint\nif torch.distributed.get_rank() == 0:\n    trainlint.guard(model, patience=0.2)"
        assert run(ddp(watch)).trains

    def test_the_model_can_be_copied_and_evaluated_first(self, run):
        copies = "import copy, pickle\ncopy.deepcopy(model)(torch.ones(8))\npickle.dumps(model)"
        evaluation = "with torch.no_grad():\n    model(torch.ones(8))"
        outcome = run(loop(GUARD, evaluation, copies, block=in_checkpoint("x, use_reentrant=True")))
        assert outcome.trains and re.findall("trainlint: (.*)", outcome.log) == [CHECKED], outcome.log

    def test_it_says_so_when_it_saw_no_forward_pass(self, run):
        outcome = run(guarded(loop(step=PLAIN_STEP.replace("model(x)", "model.forward(x)"))))
        assert outcome.trains
        assert "the guard did not check this job: the model was not called in training mode" in outcome.log

    @pytest.mark.parametrize(
        "project",
        [
            guarded(loop(wrap=COMPILE)),
            loop(GUARD, wrap=COMPILE),
            guarded(trainer(flags="--torch_compile --torch_compile_backend eager")),
        ],
        ids=["compiled-first", "guarded-first", "trainer"],
    )
    def test_it_leaves_a_compiled_model_alone(self, run, project):
        outcome = run(project)
        assert outcome.trains, outcome.log
        assert "the guard did not check this job: the model is compiled" in outcome.log
