"""From a project's files to its estimate, its finding and its remedies."""

import json

import pytest

import trainlint
from support.memory_runs import LLAMA, LORA, OFFLOADS, PROJECT, WEIGHTS, ZERO, flags, job, script, zero
from support.projects import edited, write
from trainlint.editing import edited_contents
from trainlint.engine import Checker
from trainlint.memory import NoEstimate, estimate, gib
from trainlint.memory.peak import Weights
from trainlint.memory.savings import ways_to_fit
from trainlint.memory.setup import Setup
from trainlint.memory.shape import Shape
from trainlint.model import Node
from trainlint.settings import load_settings
from trainlint.sources.workspace import Workspace


def framework(command, settings):
    config = "".join(f"{key}: {json.dumps(value)}\n" for key, value in settings.items())
    return {name: PROJECT[name] for name in ("model/config.json", "trainlint.toml")} | {
        "run.sh": command,
        "c.yaml": config,
    }


OWN_ENGINE = script(
    'Trainer(model=model, args=args, train_dataset=data["train"]).train()',
    """import deepspeed
engine, _, _, _ = deepspeed.initialize(model=model, config="ds.json")
for batch in torch.utils.data.DataLoader(data, batch_size=2):
    engine.backward(engine(**batch).loss)
    engine.step()""",
    script("=512", "=3072", LORA),
) | {
    "ds.json": json.dumps(
        ZERO | {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "optimizer": {"type": "Adam"}}
    )
}
FACTORY = "CUDA_VISIBLE_DEVICES=0 llamafactory-cli train c.yaml\n"
FACTORY_LORA = {
    "model_name_or_path": "model",
    "do_train": True,
    "bf16": True,
    "output_dir": "out",
    "template": "llama2",
}
AXOLOTL = "CUDA_VISIBLE_DEVICES=0 axolotl train c.yaml\n"
AXOLOTL_LORA = {
    "base_model": "model", "adapter": "lora", "lora_r": 8, "lora_target_linear": True, "sequence_len": 4096,
    "sample_packing": True, "micro_batch_size": 2, "gradient_accumulation_steps": 1, "bf16": True,
}  # fmt: skip


def estimate_of(root, files):
    (run,) = Checker(load_settings([str(write(root, files))], None)).runs([str(root)])
    return estimate(run)


def findings(root, files, rule="out-of-memory"):
    return [finding for finding in trainlint.check([str(write(root, files))]).findings if finding.rule == rule]


@pytest.mark.parametrize(
    ("config", "billions"),
    [
        (LLAMA | {"model_type": "mixtral", "intermediate_size": 14336}, 46.7),
        (LLAMA | {"model_type": "qwen", "intermediate_size": 22016, "vocab_size": 151936}, 7.72),
        (
            {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "intermediate_size": 6144}
            | {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
            | {"num_experts": 128, "num_experts_per_tok": 8},
            30.5,
        ),
    ],
)
def test_the_published_size_of_models_that_fake_tensors_cannot_run(config, billions):
    shape = Shape(config["model_type"], Node({key: Node(value) for key, value in config.items()}))
    assert Weights(Setup(shape)).count == pytest.approx(billions * 1e9, rel=0.002)


@pytest.mark.parametrize(
    ("files", "bytes_for_each_weight"),
    [
        (PROJECT, 8),
        (script(", torch_dtype=torch.bfloat16", ""), 16),
        (flags("--optim adamw_bnb_8bit"), 6),
        (flags("--optim paged_adamw_32bit"), 4),
        (flags("--optim adafactor"), 4),
        (zero(1), 4 + 12 / 4),
        (zero(2), 2 + 14 / 4),
        (zero(3), 16 / 4),
        (zero(3, offload_optimizer={"device": "cpu"}), 2 / 4),
        (flags("--fsdp 'full_shard auto_wrap'"), 16 / 4),
        (flags("--fsdp 'no_shard auto_wrap'"), 16),
        (
            script(
                "# more",
                "model.model.embed_tokens.requires_grad_(False)",
                PROJECT | {"trainlint.toml": 'gpu = "rtx3080-10gb"'},
            ),
            2,
        ),
    ],
)
def test_the_floor(tmp_path, files, bytes_for_each_weight):
    found = estimate_of(tmp_path, script(', padding="max_length"', "", files))
    assert found.floor == pytest.approx(WEIGHTS * bytes_for_each_weight, rel=0.05)
    assert found.floor <= found.allocated <= found.process == sum(found.parts.values())


def test_weights_and_optimizer_beyond_the_card_are_an_error(tmp_path):
    (finding,) = findings(tmp_path, PROJECT)
    assert finding.severity == "error"
    assert "the card offers 39.6 GiB" in finding.message


LOAD = "torch_dtype=torch.bfloat16"
TRAINER = 'Trainer(model=model, args=args, train_dataset=data["train"]).train()'
LOOP = script(
    TRAINER,
    """model.to(torch.device("cuda"))
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(data, batch_size=2):
    model(**batch).loss.backward()
    optimizer.step()""",
)
RESIZED = (
    "import transformers\nconfig = transformers.AutoConfig.from_pretrained('model')\nconfig.update_from_string({})\n"
)
IN_DOUBT = {
    "hidden GPUs": script("import torch", "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = ''"),
    "a loop on the CPU": script('"cuda"', '"cpu"', LOOP),
    "one on a Mac": script('torch.device("cuda")', '"mps"', LOOP),
    "a loaded adapter": script("# more", "model.load_adapter('saved')"),
    "a model that quantizes itself": script("# more", "model.quantize(4)"),
    "an optimizer's class": script("args=args", "args=args, optimizer_cls_and_kwargs=(torch.optim.SGD, {})"),
    "the old flag for Adafactor": flags("--adafactor"),
    "an edited config": edited(PROJECT, "run.sh", "torchrun", "sed -i 's/32,/2,/' model/config.json\ntorchrun"),
    **{
        f"overrides from {text}": script("model = ", f"{RESIZED.format(text)}model = ", script(LOAD, "config=config"))
        for text in ("'num_hidden_layers=2'", "input()")
    },
    "layers cut off": script("# more", "model.model.layers = model.model.layers[:4]"),
    "layers deleted": script("# more", "del model.model.layers[4:]"),
    "fewer layers run": script("# more", "model.config.num_hidden_layers = 4"),
    "a layer replaced": script("# more", "model.lm_head = torch.nn.Identity()"),
    "a smaller vocabulary": script("# more", "model.resize_token_embeddings(256)"),
    "an unknown package": script("# more", "import shrinker"),
    "one that is tried": script(
        "# more", "try:\n    import shrinker\n    shrinker.patch()\nexcept ImportError:\n    pass"
    ),
    "an outside call": script("# more", "torch.ao.shrink(model.model)"),
    "a patch": script("# more", "import transformers\ntransformers.Trainer.create_optimizer = mine"),
    "parts placed by hand": script("# more", 'model.lm_head.to("cuda:1")'),
    "an unknown device map": script(LOAD, f"{LOAD}, device_map=load_dataset('map')"),
    "unknown keywords": script(LOAD, f"{LOAD}, **load_dataset('options')"),
    "an unknown optimizer": script("args=args", "args=args, optimizers=load_dataset('optimizers')"),
    "an optimizer of a part": script(
        "args=args", "args=args, optimizers=(torch.optim.AdamW(model.lm_head.parameters()), None)"
    ),
    "a trainer's own optimizer": script(
        "Trainer(model", "class Mine(Trainer):\n    def create_optimizer(self): ...\nMine(model"
    ),
    "a trainer's own step": script(
        "Trainer(model", "class Mine(Trainer):\n    def training_step(self, *args): ...\nMine(model"
    ),
    "more flags may come": flags('"$@"'),
    "an unknown flag": flags("$MORE"),
    "an unseen accelerate config": edited(PROJECT, "run.sh", "torchrun --nproc_per_node 4", "accelerate launch"),
    "a default for the nodes": edited(
        zero(2), "run.sh", "--nproc_per_node 4", "--nproc_per_node 2 --nnodes ${NNODES:-1}"
    ),
    "no launch": {name: text for name, text in PROJECT.items() if name != "run.sh"},
    "a card of two sizes": PROJECT | {"trainlint.toml": 'gpu = "a100"'},
    "a cap on the length": script('512, padding="max_length"', "65536", LORA),
    "a collator that may unpad": script(
        "=512", "=65536", script("args=args", "args=args, data_collator=lambda rows: rows", LORA)
    ),
    "data that is cut again": script(
        "=512", "=65536", script("\nmodel = get", "\ndata = data.map(print)\nmodel = get", LORA)
    ),
    "gradients that are dropped": script(
        "# more", "for p in model.parameters():\n    p.register_post_accumulate_grad_hook(print)"
    ),
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_no_error_where_the_run_may_be_smaller_than_it_looks(tmp_path, name):
    assert "error" not in [finding.severity for finding in findings(tmp_path, IN_DOUBT[name])]


ONE_GPU = script("import torch", "import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'")
MAPPED = edited(script(LOAD, f'{LOAD}, device_map="auto"', ONE_GPU), "run.sh", "torchrun --nproc_per_node 4", "python")


@pytest.mark.parametrize(
    ("files", "severity"), [(script("=512", "=65536", LORA), "error"), (LOOP, "error"), (MAPPED, "warning")]
)
def test_padded_batches_plain_loops_and_a_map_onto_one_gpu_count(tmp_path, files, severity):
    assert [finding.severity for finding in findings(tmp_path, files)] == [severity]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (script('from_pretrained("model", t', 'from_pretrained("org/model", t'), "config.json is not on disk"),
        (PROJECT | {"model/config.json": json.dumps(LLAMA | {"model_type": "mamba"})}, "mamba is not in"),
        (PROJECT | {"model/config.json": json.dumps(LLAMA | {"hidden_size": "wide"})}, "no usable `hidden_size`"),
        (script(LOAD, f'{LOAD}, device_map="auto"'), "device map .* on one it needs 79"),
        (script("r=8", "r=8, layers_to_transform=[31]", LORA), "`layers_to_transform`"),
        (script(LOAD, f'{LOAD}, tp_plan="auto"'), "`tp_plan`"),
        (script("import torch", "import torch, unsloth"), "unsloth"),
        (flags("--auto_find_batch_size"), "`auto_find_batch_size`"),
        (flags("--optim galore_adamw_layerwise"), "optimizer galore_adamw_layerwise"),
        (zero(3, zero_quantized_weights=True), "`zero_quantized_weights`"),
        (edited(zero(3), "run.sh", "node 4", "node $GPUS"), "number of GPUs"),
        (script("max_length=512", "max_length=len(rows)", LORA), "length of a sample"),
        (framework(AXOLOTL, AXOLOTL_LORA | {"context_parallel_size": 2}), "`context_parallel_size`"),
        (framework("swift sft --model model --max_length 512 --train_type full\n", {}), "device map"),
    ],
)
def test_no_estimate_where_too_little_is_known(tmp_path, files, reason):
    with pytest.raises(NoEstimate, match=reason):
        estimate_of(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            script('model")\ndata', 'model", model_max_length=300)\ndata', script("max_length=512, ", "", LORA)),
            (2, 300, False, 2, ""),
        ),
        (
            framework(FACTORY, FACTORY_LORA | {"cutoff_len": 700, "per_device_train_batch_size": 3}),
            (3, 700, True, 7, "reentrant"),
        ),
        (
            framework(FACTORY, FACTORY_LORA | {"stage": "dpo", "cutoff_len": 9, "lora_target": "q_proj,up_proj"}),
            (16, 9, True, 2, "reentrant"),
        ),
        (framework(AXOLOTL, AXOLOTL_LORA), (2, 4096, False, 7, "")),
        (
            framework("CUDA_VISIBLE_DEVICES=0 swift sft --model model --max_length 99 --packing true\n", {}),
            (1, 99, False, 7, "reentrant"),
        ),
        (
            framework(
                "CUDA_VISIBLE_DEVICES=0 trl sft --config c.yaml\n",
                {"model_name_or_path": "model", "use_peft": True, "max_length": 64},
            )
            | {"requirements.txt": "trl==0.24.0\ntransformers==4.57.6\n"},
            (8, 64, True, 2, "reentrant"),
        ),
    ],
)
def test_where_each_framework_says_it(tmp_path, files, expected):
    setup = estimate_of(tmp_path, files).setup
    assert (setup.batch, setup.length, setup.varies, len(setup.lora.targets), setup.checkpointing) == expected


@pytest.mark.parametrize(
    ("files", "first"),
    [
        (script("=512", "=3072", LORA), "use a micro-batch of 1 with 2x the accumulation"),
        (
            flags(
                "--per_device_train_batch_size 1",
                edited(script("=512", "=8192", LORA), "run.sh", " --per_device_train_batch_size 2", ""),
            ),
            "turn non-reentrant checkpointing on",
        ),
        (script("=512", "=16384", zero(3, LORA)), "turn reentrant checkpointing on"),
        (
            edited(script("=512", "=3072", zero(2, LORA)), "ds.json", 'gpu": "auto"', 'gpu": 2'),
            "use a micro-batch of 1",
        ),
        (OWN_ENGINE, "use a micro-batch of 1 with 2x"),
        (zero(1), "use ZeRO stage 3"),
        (
            framework(AXOLOTL, AXOLOTL_LORA | {"micro_batch_size": 1, "sequence_len": 8192}),
            "turn gradient checkpointing on",
        ),
        (
            framework(FACTORY, FACTORY_LORA | {"cutoff_len": 2048}) | {"trainlint.toml": 'gpu = "rtx4070-12gb"'},
            "use a micro-batch of 4 with 2x the accumulation and load",
        ),
        (edited(zero(3), "run.sh", "node 4", "node 2"), "offload the optimizer to the CPU"),
    ],
)
def test_a_remedy_gives_the_estimate_that_it_promises(tmp_path, files, first):
    (finding,) = findings(tmp_path, files)
    assert finding.help.startswith(first)
    remedy = finding.remedies[0]
    changed = estimate_of(tmp_path, edited_contents(remedy.edits, Workspace()))
    assert changed.fits
    assert f"(needs {gib(changed.needed)}" in remedy.title


CONVERTS = script(", torch_dtype=torch.bfloat16", "")


def pod(memory, files):
    text = f"""
        apiVersion: v1
        kind: Pod
        spec:
          nodeSelector:
            nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
          containers:
            - command: [bash, run.sh]
              resources:
                limits:
                  memory: {memory}
        """
    return files | {"pod.yaml": text, "Dockerfile": "FROM base\nWORKDIR /app\nCOPY . /app\n", "trainlint.toml": ""}


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (job("--mem=64G", OFFLOADS), "what is offloaded lives there, which takes 100.4 GiB"),
        (job("--mem-per-gpu=16000", OFFLOADS), "what is offloaded"),
        (job("--mem=64G", CONVERTS), "each rank loads the whole model, which takes 100.4 GiB"),
        (pod("100G", OFFLOADS), "what is offloaded"),
        (pod("101Gi", OFFLOADS), None),
        (job("--mem=128G", OFFLOADS), None),
        (job("--mem=0", OFFLOADS), None),
        (job("--mem=32G", PROJECT), None),
        (job("--mem=32G", zero(3, CONVERTS)), None),
    ],
)
def test_host_memory(tmp_path, files, says):
    found = findings(tmp_path, files, "host-out-of-memory")
    assert [says in finding.message for finding in found] == [True] * bool(says)


def test_a_run_on_one_gpu_is_told_what_more_would_do(tmp_path):
    found = estimate_of(tmp_path, edited(PROJECT, "run.sh", "torchrun --nproc_per_node 4", "python"))
    titles = [way.title.partition(" (")[0] for way in ways_to_fit(found)]
    assert "shard with ZeRO stage 2 and use 8 GPUs" in titles
    assert "shard with ZeRO stage 2 and offload the optimizer to the CPU" in titles


def test_patched_attention_is_not_taken_for_eager(tmp_path):
    eager = script(LOAD, f"{LOAD}, attn_implementation='eager'", LORA)
    patch = "import transformers\ntransformers.models.llama.modeling_llama.LlamaAttention.forward = print"
    setups = [
        estimate_of(tmp_path, files).setup for files in (eager, script("\nTrainer", f"\n{patch}\nTrainer", eager))
    ]
    assert [setup.attention for setup in setups] == ["eager", "flash"]


def test_a_pod_names_its_card(tmp_path):
    (finding,) = findings(tmp_path, pod("1Ti", CONVERTS))
    assert "the card offers 79.3 GiB" in finding.message


@pytest.mark.parametrize(("limit", "offloads"), [("256G", True), ("64G", False)])
def test_offload_is_advised_only_where_the_host_has_room(tmp_path, limit, offloads):
    (finding,) = findings(tmp_path, job(f"--mem={limit}", edited(zero(3), "run.sh", "node 4", "node 2")))
    assert ("100.4 GiB on each host" in finding.help, "offload" in finding.help) == (offloads, offloads)


def test_a_model_that_fits_on_one_gpu_is_estimated_in_spite_of_a_device_map(tmp_path):
    found = estimate_of(tmp_path, script(LOAD, f'{LOAD}, device_map="auto"', LORA))
    assert found.parts["weights"] == pytest.approx(2 * WEIGHTS, rel=0.01)
    assert "a device map may spread it" in found.assumed[0]


@pytest.mark.parametrize(("loss", "has_logits"), [({}, False), ({"loss_type": "nll"}, True)])
def test_trl_computes_its_loss_in_chunks_unless_told_otherwise(tmp_path, loss, has_logits):
    files = framework("CUDA_VISIBLE_DEVICES=0 trl sft --config c.yaml\n", {"model_name_or_path": "model"} | loss)
    assert estimate_of(tmp_path, files | {"requirements.txt": "trl==1.7.0\n"}).setup.fused_loss is not has_logits
