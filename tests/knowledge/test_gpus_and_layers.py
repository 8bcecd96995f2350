import pytest

from trainlint.knowledge.architectures import layer_classes, model_type_of_class
from trainlint.knowledge.gpus import find_gpu, gpu_of
from trainlint.model import Slurm, Word


@pytest.mark.parametrize(
    ("text", "capability"),
    [
        ("v100", (7, 0)),
        ("Tesla V100-SXM2-32GB", (7, 0)),
        ("rtx2080ti", (7, 5)),
        ("rtx_2080_ti", (7, 5)),
        ("Tesla T4", (7, 5)),
        ("sm_75", (7, 5)),
        ("a100-80gb", (8, 0)),
        ("NVIDIA A10G", (8, 6)),
        ("NVIDIA RTX A6000", (8, 6)),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9)),
        ("Quadro RTX 6000", (7, 5)),
        ("h100_nvl", (9, 0)),
        ("12.0", (12, 0)),
        ("mi250x", None),
    ],
)
def test_finds_a_card(text, capability):
    assert find_gpu(text).capability == capability


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("a100", [40, 79]),
        ("NVIDIA A100-SXM4-80GB", [79]),
        ("a100_40g", [40]),
        ("a10080gb", [79]),
        ("gpu:a100_3g.20gb:1", [20]),
        ("nvidia_h100_80gb_hbm3_1g.10gb", [10]),
        ("a100_3g", [40, 79]),
        ("a100&mem256g", [40, 79]),
        ("gpu:a100:8", [40, 79]),
        ("Tesla V100-PCIE-16GB", [16]),
        ("a10g", [22]),
        ("t4g", [15]),
        ("h100_nvl", [93]),
        ("rtx_2080_ti", [11]),
        ("ampere", []),
        ("sm_80", []),
    ],
)
def test_the_sizes_that_a_name_can_mean(text, sizes):
    assert [round(size / 2**30) for size in find_gpu(text).memory] == sizes


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"gres": "gpu:a100:4", "constraint": "gpu40"}, [40]),
        ({"gres": "gpu:a100:4,gpumem:80g"}, [79]),
        ({"gres": "gpu:a100:4", "constraint": "64gb"}, [40, 79]),
        ({"gres": "gpu:a100:4,scratch:10G"}, [40, 79]),
    ],
)
def test_an_allocation_may_give_the_size_apart(options, sizes):
    card = gpu_of(Slurm({name: Word(text) for name, text in options.items()}))
    assert [round(size / 2**30) for size in card.value.memory] == sizes


@pytest.mark.parametrize("text", ["", "gpu", "gpu:4", "bigmem", "fast4", "rtx6000", "v1000"])
def test_other_words_are_no_card(text):
    assert find_gpu(text) is None


@pytest.mark.parametrize(
    ("options", "names", "is_open"),
    [
        ({"gres": "gpu:v100:4"}, ["V100"], False),
        ({"gpus-per-node": "a100:8"}, ["A100"], False),
        ({"gres": "gpu:4", "constraint": "v100&ib"}, ["V100"], False),
        ({"constraint": "v100|a100"}, ["V100", "A100"], False),
        ({"constraint": "v100|newest"}, ["V100"], True),
        ({"gres": "gpu:4", "partition": "v100"}, [], True),
        ({"gres": None}, [], True),
    ],
)
def test_the_card_of_an_allocation(options, names, is_open):
    card = gpu_of(Slurm({name: Word(text) for name, text in options.items()}))
    assert ([gpu.name for gpu in card.values], card.open) == (names, is_open)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("LlamaForCausalLM", "llama"), ("XLMRobertaModel", "xlm-roberta"), ("T5Block", "t5"), ("MyModel", None)],
)
def test_model_type_of_class(name, model_type):
    assert model_type_of_class(name) == model_type


def test_layer_classes_span_the_releases():
    assert {"LlamaDecoderLayer", "LlamaFlashAttention2"} <= layer_classes("llama")
    assert "LlamaDecoderLayer" not in layer_classes("qwen2")


@pytest.mark.parametrize("model_type", ["llava", "encoder-decoder", "chatglm"])
def test_composite_and_unknown_models_are_open(model_type):
    assert layer_classes(model_type) is None
