"""TL311's advice. The verdicts of TL307 to TL311 are in tests/suites/rules."""

import pytest

from support.sharded_projects import LLAMA, accelerate_yaml, accelerated, only


def wrapping(name, model):
    keys = {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "fsdp_transformer_layer_cls_to_wrap": name}
    return accelerated(yaml=accelerate_yaml("FSDP", block="fsdp_config", **keys), model=model)


@pytest.mark.parametrize(("model", "block"), [("LlamaForCausalLM", "LlamaDecoderLayer"), ("GPT2Model", "GPT2Block")])
def test_the_models_own_block_is_suggested(tmp_path, model, block):
    finding = only(tmp_path, wrapping("BertLayer", LLAMA.replace("LlamaForCausalLM", model)), "TL311")
    assert finding.remedies[0].title == f"wrap `{block}`"
