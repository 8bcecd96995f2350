"""diffusers' models, sketched like transformers' own: an input layer, and blocks that may be checkpointed."""

from __future__ import annotations

from trainlint.script.containers import List
from trainlint.script.values import FALSE, SOMETHING, UNKNOWN, Call, Value, each, is_none, options
from trainlint.stacks.core.logic import negation, only_if
from trainlint.stacks.core.state import Loaded, RunState, library
from trainlint.stacks.frameworks import framework, releases
from trainlint.stacks.peft.adapters import add_adapter
from trainlint.stacks.torch.checkpoint import Checkpointer, Mode
from trainlint.stacks.torch.dtypes import FLOAT32, NEW_PARAMETERS, DType
from trainlint.stacks.torch.layers import Embedding
from trainlint.stacks.torch.modules import OUTPUT_NEEDS_GRAD
from trainlint.stacks.torch.tensors import grad_of
from trainlint.stacks.transformers.stock import StockPart, build_body, output_of, run_body


class DiffusionModel(StockPart):
    def call_forward(self, call: Call) -> Value:
        for module in self.modules():
            if isinstance(module, Embedding):
                self.ev.write(module, OUTPUT_NEEDS_GRAD, grad_of(call.get(0, "sample", UNKNOWN)))
        return output_of(self.state, sample=run_body(self, self.architecture, Call()))

    def call_enable_gradient_checkpointing(self, call: Call) -> None:
        state = self.state
        newer = releases.does(state, "diffusers", "non-reentrant")
        mode = only_if(negation(newer), state.default(True, "diffusers"), state.default(False, "diffusers"))
        mode = mode if is_none(call.get(0, "gradient_checkpointing_func")) else UNKNOWN
        switch = state.here(True, "checkpointing is enabled here", call.span)
        self.ev.write(self, "gradient_checkpointing", switch)
        self.ev.write(self, "_gradient_checkpointing_func", Checkpointer(state, Mode(mode), switch))

    def call_add_adapter(self, call: Call) -> None:
        # The adapters keep the dtype of the layers that they are added to.
        add_adapter(
            self.state, self, call.get(0, "adapter_config"), Call([], {"autocast_adapter_dtype": FALSE}, call.site)
        )


_MODELS = (
    r"\w*UNet(\w*Model)?|\w*(Transformer|DiT|UVit)(\dD)?Model|\w*ControlNet\w*Model|Autoencoder\w+|VQModel|AutoModel"
)


@library.function(rf"^diffusers\.(.*\.)?({_MODELS})\.from_pretrained$")
def _from_pretrained(state: RunState, call: Call, name: str) -> Value:
    model = DiffusionModel(state, name.rpartition(".")[0])
    model.named = False
    asked = call.get(None, "dtype" if "dtype" in call.keywords else "torch_dtype")
    dtype = each(asked, lambda given: FLOAT32 if is_none(given) else given)
    with state.ev.within(NEW_PARAMETERS, dtype):
        build_body(model, model.architecture, 2)
    model.slots["config"] = SOMETHING
    state.trace.record(Loaded(model), model)
    return model


@library.function("diffusers:cast_training_params")
def _cast_trainable(state: RunState, call: Call, name: str) -> None:
    given = call.get(0, "model")
    dtype = call.get(1, "dtype", state.here(DType.fp32, "cast here", call.span))
    for model in state.ev.elements(given).items if isinstance(given, List) else (given,):
        for option in options(model):
            framework.cast(option, lambda weight: None if weight.grad.truth() is False else dtype)
