"""`PreTrainedModel`: the methods that the project's own models inherit, and the stock models."""

from __future__ import annotations

import re
from functools import partial

from trainlint.knowledge.architectures import model_type_of_class
from trainlint.knowledge.tables import coverage, load
from trainlint.script.containers import List
from trainlint.script.objects import Instance, Slot
from trainlint.script.values import (
    FALSE,
    MISSING,
    NONE,
    OPEN,
    SOMETHING,
    TRUE,
    UNKNOWN,
    Call,
    Const,
    External,
    Hidden,
    Items,
    Native,
    Unknown,
    Value,
    constant,
    is_none,
    join,
    present,
)
from trainlint.stacks.core import keys
from trainlint.stacks.core.keys import Key
from trainlint.stacks.core.logic import all_of, any_of, citing, doubted, test
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.checkpoint import refuse
from trainlint.stacks.torch.dtypes import INTEGER, NO_GRAD
from trainlint.stacks.torch.functions import default_dtype
from trainlint.stacks.torch.layers import Embedding, Layer, Linear, is_head
from trainlint.stacks.torch.losses import causal_loss
from trainlint.stacks.torch.modules import BODY_NAMES, OUTPUT_NEEDS_GRAD, Module, Part, RawWeights
from trainlint.stacks.torch.optim import save_pretrained, save_raw
from trainlint.stacks.torch.tensors import NUMBER, Parameter, Tensor, data_tensor, result_of
from trainlint.stacks.transformers import catalogue, checkpointing, switching
from trainlint.stacks.transformers.sketch import Architecture, depth_of
from trainlint.stacks.transformers.stock import (
    ENCODED,
    DecoderLayer,
    StockPart,
    build_body,
    output_of,
    run_body,
)

STAND_IN = Hidden("the architecture to sketch for a model that no class names")
_BODY_RAN = Key("this decoder's forward pass has run", bool)
OWN_ADAPTER = Hidden("an adapter was added through transformers' own peft integration")

_TASK = re.compile(r"(For[A-Z]\w+|LMHeadModel|Model)$")
MODEL_CLASS = r"(transformers|modelscope)\.(.*\.)?(?!TF[A-Z]|Flax)[A-Z]\w*(For[A-Z]\w+|Model)"
_SEQ2SEQ = ("ForConditionalGeneration", "ForSpeechSeq2Seq")
_NOT_MODELS = ("DataCollator", "PeftModel")


def split_class_name(dotted: str) -> tuple[str, str]:
    """`LlamaForCausalLM` gives "Llama" and "ForCausalLM"."""
    name = dotted.rpartition(".")[2]
    found = _TASK.search(name)
    return (name[: found.start()].removesuffix("Model"), found[0]) if found else (name, "")


class Pretrained(StockPart):
    has_body = False
    """Whether the decoder's modules are its own, and not those of a child."""
    stock_type: Value = UNKNOWN
    """Its model type, where it is certain that transformers' own code runs it."""

    def class_attribute(self, name: str) -> Value | None:
        from trainlint.stacks.transformers.loading import from_config, from_pretrained

        loader = {"from_pretrained": from_pretrained, "_from_config": from_config}.get(name)
        return Native(partial(loader, self.state, self.cls or UNKNOWN)) if loader else None

    def inherited(self, name: str, base: str) -> Value | None:
        if name == "__init__":
            return Native(partial(self._initialise, base))
        if "activation_checkpointing" in name and self.state.since("transformers", "5.23").truth() is not False:
            return super().inherited(name, base) or super().inherited(name.replace("activation", "gradient"), base)
        return None if "activation_checkpointing" in name else super().inherited(name, base)

    def _initialise(self, base: str, call: Call) -> None:
        self.store({"config": (config := call.get(0, "config", UNKNOWN))})
        prefix, task = split_class_name(base)
        if not task or prefix.lower().endswith("pretrained"):
            self.named = True
            return
        stand_in = self.ev.contexts[STAND_IN]
        if prefix == "Auto" and isinstance(stand_in, Const):
            self.architecture = stand_in.value
        else:
            self.architecture = Architecture(catalogue.layout(model_type_of_class(prefix + task)), prefix, config)
        self.named = self.architecture.layout is not None
        if task == "Model":
            self.has_body = True
            build_body(self, self.architecture, depth_of(self.state, self.architecture))
            return
        body = Pretrained(self.state, f"transformers.{self.architecture.class_prefix}Model", self.architecture)
        body.has_body, body.slots["config"] = True, config
        build_body(body, self.architecture, depth_of(self.state, self.architecture))
        self.slots[self.architecture.names["body"]] = body
        head = Linear(self.state, "torch.nn.Linear")
        head.role = "classifier" if "Classification" in task else "lm_head"
        self.slots[self.architecture.names[head.role]] = head.add_weight(default_dtype(self.state))

    def _body(self) -> Pretrained | None:
        return next((part for part in self.each_module() if isinstance(part, Pretrained) and part.has_body), None)

    def call_forward(self, call: Call) -> Value:
        if self.has_body:
            self.state.note(_BODY_RAN.of(self), TRUE)
            hidden = run_body(self, self.architecture, call)
            return output_of(
                self.state, last_hidden_state=hidden, pooler_output=hidden, hidden_states=Items((hidden,), True)
            )
        body = self._body()
        if not body:
            return UNKNOWN
        hidden = self.ev.item(self.ev.call(body, self._with_encoder_output(call, body)), Const(0))
        head = next((child for name, child in self.children() if is_head(name, child)), UNKNOWN)
        logits = self.ev.call(head, Call([hidden]))
        loss = result_of(self.state, UNKNOWN, [logits])
        if self.base.endswith(("ForCausalLM", "LMHeadModel")):
            # The decoders of some encoder-decoder architectures, such as BART's, expect shifted labels.
            causal_loss(
                loss, call, TRUE if self.architecture.layout else doubted(TRUE, "the architecture is not known")
            )
        return output_of(self.state, loss=NONE if is_none(call.get(None, "labels")) else loss, logits=logits)

    def _with_encoder_output(self, call: Call, body: Module) -> Call:
        """Some decoders hand it to their checkpointed layers by keyword. The sketch has no encoder to freeze."""
        if body[switching.FLAG].truth() and self.base.endswith(_SEQ2SEQ):
            timeline = load("model_traits")["passes the encoder's output by keyword"].get(constant(self.stock_type))
            covered = coverage("model_traits", self.ev.process.versions["transformers"])
            weights = self.parameters()
            if timeline and all(covered.values(timeline)) and all(one.grad.truth() for one in weights):
                encoded = Tensor(self.state, UNKNOWN, TRUE, frozenset(weights))
                return Call(
                    call.args, {**call.keywords, ENCODED: encoded}, call.site, call.more_args, call.more_keywords
                )
        return call.with_args(call.args)

    def call_generate(self, call: Call) -> Value:
        with self.ev.within(NO_GRAD, TRUE):
            self.ev.call(self, Call([], {"input_ids": data_tensor(self.state, INTEGER)}, call.site))
        return SOMETHING

    def lacks(self, name: str) -> None:
        if name == switching.FUNCTION:
            switching.absent_function(self)
        elif name == checkpointing.NEW_ENABLE and self.ev.site and "AttributeError" not in self.ev.expected:
            here = self.state.here(True, "it is called here", self.ev.site.span)
            error = f"AttributeError: '{self.class_name}' object has no attribute '{name}'"
            older = citing(here, self.ev.process.versions["transformers"].cited("lacks it"))
            refuse(self.state, f"`{name}` is new in transformers 5.23", error, f"call `{checkpointing.ENABLE}`", older)

    def fallback(self, name: str) -> Value:
        is_unset = name == checkpointing.NEW_ENABLE or (
            name == switching.FUNCTION and self[switching.NO_FUNCTION].truth()
        )
        if is_unset and OPEN not in self.slots and not switching.is_modified(self.state, switching.TRANSFORMERS):
            return MISSING
        if name in BODY_NAMES and (body := self._body()) and not self.architecture.layout:
            blocks = (module for module in body.modules() if isinstance(module, DecoderLayer))
            held = [parameter for block in blocks for parameter in block.parameters()]
            return join((Part(self, name, held), MISSING), "the model's structure is not in the files")
        own = self.cls is not None and self._body() is None and not name.startswith(("_", "is_", "hf_", "get_"))
        return Module.fallback(self, name) if own else super().fallback(name)

    def is_instance(self, class_name: str) -> bool | None:
        return True if class_name.endswith(".PreTrainedModel") else super().is_instance(class_name)

    def get_dtype(self) -> Value:
        parameters = self.parameters()
        return parameters[0].dtype if parameters else UNKNOWN

    def get_device(self) -> Value:
        return NUMBER

    def get_base_model(self) -> Value:
        return self._body() or UNKNOWN

    def get_is_gradient_checkpointing(self) -> Value:
        return checkpointing.is_on(self)

    def get_supports_gradient_checkpointing(self) -> Value:
        return switching.inherited_permission(self, switching.TRANSFORMERS)

    def get__no_split_modules(self) -> Value | None:
        layer = f"{self.architecture.class_prefix}DecoderLayer"
        return List(Items((Const(layer),))) if self._body() and model_type_of_class(layer) else None

    def get_is_loaded_in_4bit(self) -> Value:
        return test(self.quantization, lambda method: method == "4bit")

    def get_is_loaded_in_8bit(self) -> Value:
        return test(self.quantization, lambda method: method == "8bit")

    quantization = Slot[Value](Const("none"))

    def call_post_init(self, call: Call) -> None:
        pass

    call_init_weights = call_tie_weights = call_post_init

    def call_resize_token_embeddings(self, call: Call) -> None:
        # In 4.35.2 the new embedding trains whatever the old one did; 4.36.0 keeps it frozen.
        if self.state.since("transformers", "4.36").truth() is False:
            for weight in (module["weight"] for module in self.modules() if isinstance(module, Embedding)):
                if isinstance(weight, Parameter) and not weight.grad.truth():
                    weight.set_trainable(doubted(weight.grad, "resizing makes a new, trainable embedding"))

    def call_set_attn_implementation(self, call: Call) -> None:
        self.ev.assign(self["config"], "_attn_implementation", call.get(0, "attn_implementation"))

    def call_get_input_embeddings(self, call: Call) -> Value:
        return next((module for module in self.modules() if isinstance(module, Embedding)), UNKNOWN)

    def call_set_input_embeddings(self, call: Call) -> None:
        old = self.call_get_input_embeddings(call)
        for holder, name in [(m, name) for m in self.modules() for name, child in m.children() if child is old]:
            self.ev.write(holder, name, call.get(0, "value"))

    def call_get_decoder(self, call: Call) -> Value:
        return (self._body() if self.architecture.layout else None) or Part(self)

    def call_get_output_embeddings(self, call: Call) -> Value:
        return self.ev.attribute(self, "lm_head")

    def call_enable_input_require_grads(self, call: Call) -> None:
        self.hook_input(self.state.here(True, "the embedding's output is made to need a gradient", call.span))

    def call_disable_input_require_grads(self, call: Call) -> None:
        self.hook_input(FALSE)

    def hook_input(self, cause: Value) -> None:
        self.state.note(keys.INPUT_HOOKED, cause)
        found = present(self.ev.call_method(self, "get_input_embeddings", Call()))
        if isinstance(found, Module):
            return self.ev.write(found, OUTPUT_NEEDS_GRAD, cause)
        for module in self.modules():
            if isinstance(module, Layer):
                self.ev.write(module, OUTPUT_NEEDS_GRAD, Unknown("which module is the embedding is not known"))
        return None

    def call_activation_checkpointing_enable(self, call: Call) -> None:
        if not self.overrides(checkpointing.ENABLE):
            return self.call_gradient_checkpointing_enable(call, checkpointing.NEW_ENABLE)
        given = {checkpointing.KWARGS: call.get(0, checkpointing.NEW_KWARGS)}
        self.ev.call_method(self, checkpointing.ENABLE, Call([], given, call.site))
        return None

    def call_gradient_checkpointing_enable(self, call: Call, method: str = checkpointing.ENABLE) -> None:
        checkpointing.enable(self, call, method)
        main_input = self.cls.member("main_input_name") if self.cls else MISSING
        by_text = TRUE if main_input is MISSING else test(main_input, lambda name: name == "input_ids")
        hooks = any_of((self[OWN_ADAPTER], all_of(by_text, self.state.since("transformers", "5.0"))))
        cause = self.state.default(True, "transformers", "hook the embedding's output")
        self.ev.when(hooks, lambda: self.hook_input(cause))

    def call__set_gradient_checkpointing(self, call: Call) -> None:
        switching.set_flags(self, call, switching.TRANSFORMERS)

    def call_gradient_checkpointing_disable(self, call: Call) -> None:
        switching.switch_off(self, switching.TRANSFORMERS)

    def call_add_adapter(self, call: Call) -> None:
        self.ev.call(
            External("peft.inject_adapter_in_model"), Call([call.get(0, "adapter_config"), self], site=call.site)
        )
        self.ev.write(self, OWN_ADAPTER, TRUE)

    def call_load_adapter(self, call: Call) -> None:
        self.ev.write(self, OWN_ADAPTER, TRUE)

    def call_save_pretrained(self, call: Call) -> None:
        save_pretrained(self, call, only_adapter=self[OWN_ADAPTER] is not MISSING)

    def call_push_to_hub(self, call: Call) -> None:
        save_raw(self.state, RawWeights(self), "push_to_hub", call)


def run_missed_decoder(model: Module) -> None:
    """A patched forward pass may reach the decoder by a way that is not followed. Training still runs it."""
    bodies = [module for module in model.modules() if isinstance(module, Pretrained) and module.has_body]
    if (
        len(bodies) == 1
        and model.state[_BODY_RAN.of(bodies[0])] is MISSING
        and bodies[0]["gradient_checkpointing"].truth()
    ):
        bodies[0].call_forward(Call([], {"inputs_embeds": Tensor(model.state, UNKNOWN, UNKNOWN)}))


@library.function("unknown.enable_input_require_grads")
def _hook_unseen_model(state: RunState, call: Call, name: str) -> Value:
    state.note(keys.UNSEEN_INPUT_HOOKED, TRUE)
    return NONE


@library.class_(rf"^{MODEL_CLASS}$")
def _model_class(state: RunState, name: str) -> Instance | None:
    return None if any(word in name for word in _NOT_MODELS) else Pretrained(state, name)


@library.class_(r"^transformers\..*(Attention\d?|Layer|Block|MLP|Norm)$")
def _layer_class(state: RunState, name: str) -> Instance:
    return (DecoderLayer if name.endswith("DecoderLayer") else StockPart)(state, name)


@library.value(r"^transformers\.(.*\.)?[A-Z]\w*\.__name__$", r"^torch\.nn\.[A-Z]\w*\.__name__$")
def _class_name(state: RunState, name: str) -> Value:
    """A sketch's classes may have other names in truth."""
    short = name.split(".")[-2]
    return Const(short) if name.startswith("torch") or model_type_of_class(short) else SOMETHING
