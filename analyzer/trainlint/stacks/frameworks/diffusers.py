"""diffusers' models, sketched like transformers' own: an input layer, and blocks that may be checkpointed."""

from __future__ import annotations

from trainlint.script.containers import List
from trainlint.script.values import FALSE, SOMETHING, UNKNOWN, Call, Native, Value, options
from trainlint.stacks.core.logic import negation, only_if, or_if_none
from trainlint.stacks.core.state import Loaded, RunState, library
from trainlint.stacks.frameworks import framework, releases
from trainlint.stacks.peft.adapters import add_adapter
from trainlint.stacks.torch.checkpoint import Checkpointer, Mode
from trainlint.stacks.torch.dtypes import FLOAT32, NEW_PARAMETERS, DType
from trainlint.stacks.torch.layers import Embedding
from trainlint.stacks.torch.modules import OUTPUT_NEEDS_GRAD, Module
from trainlint.stacks.torch.tensors import grad_of
from trainlint.stacks.transformers import switching
from trainlint.stacks.transformers.stock import StockPart, build_body, output_of, run_body
from trainlint.stacks.transformers.switching import DIFFUSERS


class ModelMixin(Module):
    """The base of the project's own diffusers models, and of the sketched ones."""

    def class_attribute(self, name: str) -> Value | None:
        return Native(self._load) if name in ("from_pretrained", "from_config") else None

    def _load(self, call: Call) -> Value:
        with self.ev.within(NEW_PARAMETERS, _dtype(call)):
            model = self.construct(Call(site=call.site, more_keywords=True))
        self.state.trace.record(Loaded(model), model)
        return model

    def get_config(self) -> Value:
        return SOMETHING

    def get_dtype(self) -> Value:
        return next((parameter.dtype for parameter in self.parameters()), UNKNOWN)

    def get__supports_gradient_checkpointing(self) -> Value:
        return switching.inherited_permission(self, DIFFUSERS)

    def call_enable_gradient_checkpointing(self, call: Call) -> None:
        state = self.state
        newer = releases.does(state, "diffusers", "non-reentrant")
        mode = only_if(negation(newer), state.default(True, "diffusers"), state.default(False, "diffusers"))
        switch = state.here(True, "checkpointing is enabled here", call.span)
        function = or_if_none(call.get(0, "gradient_checkpointing_func"), Checkpointer(state, Mode(mode), switch))
        switching.switch_on(self, DIFFUSERS, function, switch)

    def call_disable_gradient_checkpointing(self, call: Call) -> None:
        switching.switch_off(self, DIFFUSERS)

    def call__set_gradient_checkpointing(self, call: Call) -> None:
        switching.set_flags(self, call, DIFFUSERS)

    def call_add_adapter(self, call: Call) -> None:
        # The adapters keep the dtype of the layers that they are added to.
        add_adapter(
            self.state, self, call.get(0, "adapter_config"), Call([], {"autocast_adapter_dtype": FALSE}, call.site)
        )


class DiffusionModel(ModelMixin, StockPart):
    def call_forward(self, call: Call) -> Value:
        for module in self.modules():
            if isinstance(module, Embedding):
                self.ev.write(module, OUTPUT_NEEDS_GRAD, grad_of(call.get(0, "sample", UNKNOWN)))
        return output_of(self.state, sample=run_body(self, self.architecture, Call()))


@library.class_("diffusers:ModelMixin")
def _own_model(state: RunState, name: str) -> Module:
    return ModelMixin(state, name)


def _dtype(call: Call) -> Value:
    return or_if_none(call.get(None, "dtype" if "dtype" in call.keywords else "torch_dtype"), FLOAT32)


_MODELS = (
    r"\w*UNet(\w*Model)?|\w*(Transformer|DiT|UVit)(\dD)?Model|\w*ControlNet\w*Model|Autoencoder\w+|VQModel|AutoModel"
)


@library.function(rf"^diffusers\.(.*\.)?({_MODELS})\.from_pretrained$")
def _from_pretrained(state: RunState, call: Call, name: str) -> Value:
    model = DiffusionModel(state, name.rpartition(".")[0])
    model.named = False
    with state.ev.within(NEW_PARAMETERS, _dtype(call)):
        build_body(model, model.architecture, 2)
    state.trace.record(Loaded(model), model)
    return model


@library.function("diffusers:cast_training_params")
def _cast_trainable(state: RunState, call: Call, name: str) -> None:
    given = call.get(0, "model")
    dtype = call.get(1, "dtype", state.here(DType.fp32, "cast here", call.span))
    for model in state.ev.elements(given).items if isinstance(given, List) else (given,):
        for option in options(model):
            framework.cast(option, lambda weight: None if weight.grad.truth() is False else dtype)
