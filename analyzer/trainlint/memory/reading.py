"""From a run's facts to a `Setup`, and to the least that those facts allow."""

from __future__ import annotations

import re
from typing import Literal

from trainlint.knowledge.signatures import signature
from trainlint.knowledge.tables import load
from trainlint.memory.facts import COUNTLESS, Facts, is_on, names_in, whole
from trainlint.memory.setup import Lora, Optimizer, Setup
from trainlint.memory.shape import NoEstimate, Shape
from trainlint.memory.sharding import sharding_of
from trainlint.model import Fact, Reason, Run, Truth

BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
QUANTIZED = {"4bit": 0.5, "8bit": 1.0, "gptq": 0.5, "awq": 0.5}
NF4_SCALES = 4 / 64
DOUBLY_QUANTIZED_SCALES = 1 / 64 + 4 / (64 * 256)
PAIRED = ("dpo", "ipo", "orpo", "cpo", "simpo", "reward", "rm", "true")
"""The methods that train on pairs of samples. "true" is the value of Axolotl's `reward_model`."""
_SINGLE = ("", "seq2seq", "sft", "pt", "causal_lm", "seq_cls")
_LENGTH_FLAGS = "--(max_seq(uence)?_len(gth)?|seq_len(gth)?|model_max_length|max_len(gth)?|block_size|cutoff_len)"


class Reading(Facts):
    """Raises `NoEstimate` where not even the weights can be told."""

    def __init__(self, run: Run, costliest: bool = False) -> None:
        if run.workload is None:
            is_seen = run.model.stock.value or run.model.name.values
            raise NoEstimate(
                "the model's config.json is not on disk; see --model-folder"
                if is_seen
                else "the model's sizes are not in the files"
            )
        if run.trains.holds < Truth.MAYBE:
            raise NoEstimate("no training step was found")
        if run.workload.unmodelled:
            raise NoEstimate(f"the run uses {run.workload.unmodelled[0]}, which is not modelled")
        super().__init__(run, run.workload, costliest)
        if not run.trains.known:
            self.doubts.append("the run may not get as far as training")
        if self._may_get_more():
            self.doubts.append("the command may get further arguments")
        self.shape = Shape(self.needed(run.model.model_type, "the model's architecture"), self.given.config)
        if self.given.config.open or (self.given.config.get("auto_map") and not self.shape.row.get("remote")):
            self.doubts.append("the model may differ from its config")
        self.method = self._method()
        self.takes_liger = (
            self.shape.row["norm"] != "layer" and not self.shape.row.get("remote") and self.method not in PAIRED
        ) and run.versions["transformers"].below("4.45") is not Truth.YES
        self.batch = (
            self.first("batch", "per_device_train_batch_size")
            if self.given["batch"].values != (None,)
            else self._engine_batch()
        )
        self.length = self._length()
        self.setup = self._with_step(self._with_training(self._weights()))
        if self.taken_as_recent:
            self.assumed.append(f"recent releases, where no pin decides: {', '.join(sorted(self.taken_as_recent))}")

    def _may_get_more(self) -> bool:
        """Whether a word that is not known may stand for flags, such as one that shards the model."""
        launch = self.run.launch
        words = launch.arguments if launch else ()
        table = signature("transformers.TrainingArguments", self.run.versions)
        for before, word in zip((None, *words), words, strict=False):
            flag = (before and before.text) or ""
            takes_value = flag.startswith("-") and not (table and table.kind(flag.lstrip("-")) == "bool")
            if word.text is None and not (word.prefix or word.suffix or takes_value):
                return True
        return bool(launch and (launch.may_get_more or launch.before_blanks))

    def _method(self) -> str:
        run, stated = self.run, self.given["method"].value
        if run.framework == "swift" and run.launch and run.launch.subcommand == "rlhf" and stated == "sft":
            stated = "dpo"
        method = str(stated or (run.trainer.value or "").removesuffix("Trainer")).lower()
        if method not in (*_SINGLE, *PAIRED):
            self.gaps.append(f"what {method.upper()} training holds besides the model is not modelled")
        return method

    def _engine_batch(self) -> Fact[object]:
        config = self.run.deepspeed.config
        by_config = config.root.fact("train_micro_batch_size_per_gpu") if config else Fact()
        return by_config if self.run.driver.value == "deepspeed" else self.arguments["per_device_train_batch_size"]

    def _length(self) -> Fact[object]:
        length = self.given["length"]
        by_trl = self.first("", "max_seq_length", "max_length") if self.method not in ("", "seq2seq") else Fact()
        # TRL truncates again whatever it is given.
        for fact in sorted((length, by_trl), key=lambda fact: (fact.span is None, whole(fact.value) or COUNTLESS)):
            if any(map(whole, fact.values)):
                return fact
        words = self.run.launch.arguments if self.run.launch else ()
        for flag, after in zip(words, (*words[1:], None), strict=False):
            name, word = (flag.text or "").partition("=")[0], flag.assigned or after
            if word and re.fullmatch(_LENGTH_FLAGS, "--" + name[2:].replace("-", "_")) and whole(word.text):
                self.assumed.append(f"`{name}` bounds the length of a sample")
                return Fact.of(word.text, Reason("", word.span), literal=word.literal)
        return length

    # The model

    def _weights(self) -> Setup:
        run, model = self.run, self.run.model
        task = str(self.given["model_class"].value)
        has_head = self.method not in ("reward", "rm", "true", "seq_cls") and bool(
            re.search("(Causal|Masked)LM|LMHead|PreTraining", task)
        )
        sharding = sharding_of(self, self.shape.hidden)
        precision = self.choose(run.precision, "the precision", lambda dtype: BYTES[dtype]) or "fp32"
        method = self.needed(model.quantization, "the quantization", lambda name: QUANTIZED.get(name, 2))
        if method not in (*QUANTIZED, "none"):
            raise NoEstimate(f"{method} quantization is not modelled")
        quantized = QUANTIZED.get(method, 0)
        if bits := method in ("gptq", "awq") and whole(self.given.config.fact("quantization_config", "bits").value):
            quantized = bits / 8
        # DeepSpeed casts the whole model, and uses no autocast.
        is_cast = sharding.engine == "zero" and precision != "fp32"
        embeddings, linears, norms = (2, 2, 2) if is_cast else self._dtypes(bool(quantized), precision)
        return Setup(
            self.shape,
            has_head,
            linears,
            embeddings,
            norms,
            quantized,
            (DOUBLY_QUANTIZED_SCALES if self.on("double_quant") or method != "4bit" else NF4_SCALES)
            * (0 < quantized < 1),
            "fp16" if precision == "fp16" or (precision == "fp32" and "fp16" in model.dtype.values) else "bf16",
            precision != "fp32" and not is_cast,
            sharding=sharding,
        )

    def _dtypes(self, is_quantized: bool, precision: str) -> tuple[int, int, int]:
        """Of the embeddings, the linear layers and the norms."""
        if self.shape.row.get("halves_itself") and not (is_quantized or self.shape.setting("fp32")):
            return 2, 2, 2
        stated = self.choose(self.run.model.dtype, "the weights' dtype", lambda dtype: BYTES[dtype])
        if stated:
            linears, norms = (
                BYTES.get(str(self.given[name].value), BYTES[stated]) for name in ("linear_dtype", "norm_dtype")
            )
            return BYTES[stated], linears, norms
        if is_quantized and self.on("prepared") and not str(self.run.sharding.value).startswith(("fsdp", "zero3")):
            # TRL upcasts them all, and under bf16 casts the embeddings back.
            return 2 if precision == "bf16" else 4, 2, 4
        if not (is_quantized or (self.run.framework and precision != "fp32")):
            self.gaps.append("the weights' dtype is not known")
        return 2, 2, 2

    def _with_training(self, setup: Setup) -> Setup:
        run, kind = self.run, self.needed(self.run.model.adapter, "the adapter", lambda name: name == "none")
        is_mixed_fsdp = setup.sharding.engine == "fsdp" and setup.autocast and self.since("accelerate", "0.30")
        if kind in ("lora", "dora"):
            setup = setup._replace(lora=self._lora(setup, kind == "dora", is_mixed_fsdp))
        elif kind == "none" and run.model.frozen.holds < Truth.MAYBE and not setup.quantized:
            setup = setup._replace(trains_all=True)
            if is_mixed_fsdp and run.driver.value != "torch":  # accelerate upcasts the shards that train.
                setup = setup._replace(linears=4, embeddings=4, norms=4)
        else:
            self.gaps.append("which of the weights train is not known")
        is_free = self.given["pair_loss"].value in ("orpo", "simpo") or self.on("", "precompute_ref_log_probs")
        has_reference = self.method in ("dpo", "ipo") and kind == "none" and not is_free
        if whole(self.given["other_models"].value) and not has_reference:
            self.assumed.append("the other models that the script loads are not on the card")
        return setup._replace(optimizer=self._optimizer(), has_reference=has_reference)

    def _lora(self, setup: Setup, is_dora: bool, is_upcast: bool) -> Lora:
        named, linears = self.given["lora_targets"], self.shape.linears
        if not named.known:
            self.assumed.append("the adapter is on every linear layer")
        names = names_in(named.value or self.shape.row["lora"]) if named.known else ["all"]
        is_pattern = isinstance(named.value, str) and self.run.framework not in ("llamafactory", "swift")

        def is_target(path: str) -> bool:
            if is_pattern and names != ["all-linear"]:
                return _matches(str(named.value), f"model.layers.0.{path}")
            return any(name.lower() in ("all", "all-linear") or f".{path}".endswith(f".{name}") for name in names)

        targets = tuple(linear for linear in linears if is_target(linear.name))
        if not targets:
            self.gaps.append("which layers the adapter is on is not known")
        dtype = max((BYTES[name] for name in self.run.model.adapter_dtype.values), default=4)
        saved = " ".join(names_in(self.given["lora_saved"].value))
        return Lora(
            self.count(self.run.model.adapter_rank, "the adapter's rank"),
            targets,
            setup.linears if setup.sharding.engine == "zero" else 4 if is_upcast else dtype,
            any(map(is_on, self.given["lora_dropout"].values)),
            is_dora,
            bool(re.search(r"embed_(tokens|in)|wte|embeddings", saved)),
            bool(re.search(r"lm_head|embed_out", saved)),
        )

    def _optimizer(self) -> Optimizer:
        run, config = self.run, self.run.deepspeed.config
        by_config = config.root.fact("optimizer", "type") if config else Fact.of(None)
        own, optim = self.given["optimizer"], self.arguments["optim"]
        is_built = own.open or own.values != (None,)
        is_trainers = (run.optimizer.value == "none" and not own.open) or (
            run.driver.value == "trainer" and not is_built
        )
        named = optim if is_trainers and run.framework != "axolotl" else own
        if isinstance(by_config.value, str):
            named = Fact.of(f"deepspeed.{by_config.value}")
        elif named is optim and self.on("", "adafactor"):
            named = Fact.of("adafactor")
        elif named is optim and not optim.values and optim.reasons and not optim.span:
            # The default is computed, so no table holds it. From 4.55 it is fused where torch is 2.8 or later.
            is_fused = self.since("torch", "2.8") and self.since("transformers", "4.55")
            named = Fact.of("adamw_torch_fused" if is_fused else "adamw_torch")
        rows = [_optimizer_row(str(name)) for name in named.values if name]
        covers_all = run.optimizer.value == "none" or self.given["optimizes_all"].value
        self.is_optimizer_certain = bool(rows and covers_all and not named.open and by_config.known)
        if not rows:
            self.gaps.append("the optimizer is not known")
            return Optimizer()
        row = min(rows, key=lambda row: 2 * row.copies + row.bytes)
        is_looped = self.given["foreach"].value is False or not self.since("torch", "2.0")
        if row.temporary == "all" and (is_looped or self.on("fused")):
            row = row._replace(temporary="" if self.on("fused") else "one")
        return row

    # The step

    def _with_step(self, setup: Setup) -> Setup:
        run, row = self.run, self.shape.row
        is_paired = self.method in PAIRED
        if is_paired:
            self.assumed.append("a pair of samples costs as much as two in supervised training")
        batch, length = self.count(self.batch, "the batch size"), self.count(self.length, "the length of a sample")
        varies = not (self.on("pads") or self.on("packs", "packing"))
        if varies and length:
            self.assumed.append(f"a batch reaches the cap of {length:,} tokens a sample")
        is_liger = self.on("", "use_liger_kernel", "use_liger")
        # From TRL 1.7.0 (trainer/sft_config.py), the loss works in chunks unless another is named.
        loss = self.arguments["loss_type"]
        is_trls = self.method == "sft" and run.framework in (None, "trl") and not (loss.span and loss.value)
        is_chunked = "chunked" in str(loss.value) or (is_trls and self.since("trl", "1.7"))
        if is_chunked and "trl" in self.taken_as_recent:
            self.assumed.append("the loss is computed in chunks, as from TRL 1.7")
        # Before 4.46 the model gave float32 logits, and accelerate's mixed precision always does.
        upcasts = self.since("transformers", row["fp32_logits"]) or row["fp32_logits"] == "4.34"
        is_late = self.since("transformers", "4.46")
        gives_fp32 = (upcasts and not is_late) or (setup.autocast and run.driver.value == "accelerate")
        return setup._replace(
            batch=batch * (1 + is_paired),
            length=length,
            varies=varies,
            # Before torch 2, `zero_grad` leaves the gradients in place.
            accumulates=max(map(whole, self.accumulation.values), default=0) > 1 or not self.since("torch", "2.0"),
            checkpointing=self._checkpointing(),
            attention=self._attention(),
            fp32_logits=upcasts,
            shifts_a_copy=upcasts and is_late and not self.since("transformers", "4.49") and batch > 1,
            kept_logits=self.on("keeps_outputs") * (4 if gives_fp32 else setup.compute),
            fused_loss=(is_liger or is_chunked or self.on("fused_loss")) and not is_paired,
            fused_norm=is_liger or self.on("fused_norm"),
            fused_mlp=is_liger or self.on("fused_mlp"),
        )

    def _checkpointing(self) -> Literal["", "reentrant", "non-reentrant", "wrapper"]:
        checkpointing = self.run.checkpointing
        enabled = self.choose(checkpointing.enabled, "checkpointing", lambda on: not on)
        if enabled is None:
            self.gaps.append("whether checkpointing is on is not known")
        if enabled is False:
            return ""
        if any(use.kind != "model" for use in checkpointing.uses):
            return "wrapper"
        return "reentrant" if checkpointing.reentrant.value else "non-reentrant"

    def _attention(self) -> Literal["eager", "sdpa", "flash"]:
        named = self.choose(self.run.model.attention, "attention", lambda name: name == "eager")
        if self.run.flash_calls or (self.shape.row.get("remote") and self.shape.setting("use_flash_attn")):
            return "flash"
        if self.on("own_attention"):
            self.assumed.append("the script's own attention needs as little as flash attention")
            return "flash"
        if named == "default":
            has_sdpa = self.since("transformers", self.shape.row["sdpa"]) and self.since("torch", "2.0")
            return "sdpa" if has_sdpa else "eager"
        return "eager" if named == "eager" else "sdpa" if named == "sdpa" else "flash"

    # The floor

    def least(self) -> Setup | None:
        """What the files make certain, without adapters or buffers. None where nothing is."""
        run, setup = self.run, self.setup
        if self.doubts:
            return None
        is_sure = run.model.dtype.known and run.precision.known
        trains_all = setup.trains_all and run.model.frozen.known and bool(self.given["trains_all"].value)
        trains_all = trains_all and self.is_optimizer_certain and self.method in (*_SINGLE, *PAIRED)
        # FSDP's upcast depends on accelerate's release, which the dtype's fact accounts for.
        dtype = BYTES[run.model.dtype.values[0]] if is_sure else 2
        return setup._replace(
            linears=min(setup.linears, dtype),
            embeddings=min(setup.embeddings, dtype),
            scales=0,
            trains_all=trains_all,
            lora=None,
            has_reference=False,
            batch=setup.batch * self._is_batch_certain(),
        )

    def _is_batch_certain(self) -> bool:
        """Only a stock Trainer, given data that is padded to a known length, is sure to hold whole batches of it."""
        is_stock = self.method in ("", "seq2seq") and not self.run.framework and self.run.complete
        is_plain = all(
            self.arguments[name].holds is Truth.NO or name not in self.arguments.values
            for name in ("torch_compile", "label_smoothing_factor", "use_liger_kernel")
        )
        is_padded = self.given["padded_data"].value and self.given["pads"].value and self.given["length"].known
        return bool(
            is_stock and is_plain and is_padded and self.batch.known and "import:liger_kernel" not in self.run.features
        )


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error:
        return False


def _optimizer_row(name: str) -> Optimizer:
    plain = name.lower().replace("_", "")
    row = next((row for row in load("memory")["optimizers"] if re.search(row["name"], plain)), None)
    if row is None or "unknown" in row:
        raise NoEstimate(f"the optimizer {name} is not modelled")
    return Optimizer(**{key: value for key, value in row.items() if key != "name"})
