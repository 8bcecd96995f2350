"""Runs each project's train.py on fake tensors, and prints its weights' count and its peak of live bytes.

It runs in the CPU stack's interpreter. Only what needs files or a device is replaced: the weights, the tokenizer,
and the few operations that save or cast otherwise on CUDA than on a CPU.
"""

import json
import os
import runpy
import sys
import weakref

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import sdpa_attention
from transformers.models import gpt_bigcode

aten = torch.ops.aten
assert gpt_bigcode.GPTBigCodeModel  # Its import compiles TorchScript, which has to see the real functions.


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is aten._local_scalar_dense.default:  # Such as the optimizer's count of steps.
            return False if args[0].dtype is torch.bool else 1
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        # CUDA's kernel first multiplies the gradient by the result (aten/src/ATen/native/cuda/SoftMax.cu).
        inside = args[0].nbytes if function is aten._softmax_backward_data.default else 0
        self.peak = max(self.peak, self.live + inside)
        return result

    def _free(self, key):
        self.live -= self.sizes.pop(key)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    inputs = [tensor.to(dtype) for tensor in (query, key, value)]
    return aten._scaled_dot_product_efficient_attention(*inputs, None, True, dropout_p, is_causal)[0]


def dropout(tensor, p=0.5, training=True, inplace=False):
    return torch.native_dropout(tensor, p, True)[0] if p and training else tensor


def widened(function):
    """One that CUDA's autocast runs in float32."""
    return lambda tensor, *args, **kwargs: function(
        tensor.float() if torch.is_autocast_enabled("cpu") else tensor, *args, **kwargs
    )


class Autocast(torch.autocast):
    def __init__(self, device_type, **options):
        super().__init__("cpu", **options)


def without_weights(cls, folder, **options):
    with transformers.modeling_utils.no_init_weights():
        model = cls.from_config(transformers.AutoConfig.from_pretrained(folder), **options)
    model.tie_weights()
    return model


def tokenizer(texts, max_length, **options):
    return {"input_ids": torch.zeros(len(texts), max_length, dtype=torch.long)}


functional = torch.nn.functional
functional.scaled_dot_product_attention, functional.dropout, torch.autocast = attention, dropout, Autocast
functional.softmax, functional.layer_norm, torch.pow = map(
    widened, (functional.softmax, functional.layer_norm, torch.pow)
)
torch.nn.Module.to = torch.nn.Module.cuda = lambda module, *args, **kwargs: module
for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification):
    auto.from_pretrained = classmethod(without_weights)
transformers.AutoTokenizer.from_pretrained = lambda folder: tokenizer
sdpa_attention.use_gqa_in_sdpa = lambda *args: False

for folder in sys.argv[1:]:
    os.chdir(folder)
    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as counted:
        model = runpy.run_path("train.py")["model"]
    print(
        json.dumps({"weights": sum(weight.numel() for weight in model.parameters()), "peak": counted.peak}), flush=True
    )
