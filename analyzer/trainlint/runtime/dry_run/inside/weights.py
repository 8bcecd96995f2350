"""Random weights in place of real ones. They are loaded by the real `from_pretrained`, with all of its checks."""

from __future__ import annotations

import copy
import gc
import inspect
import os
import re
import sys
import tempfile
from typing import Any

import torch

from .narrowing import narrow
from .patching import around, confinement, for_the_job
from .progress import Inconclusive, job, note, now, reached, shrunk, tell_once

LARGEST_FILE_READ = 256 << 20
_WEIGHT_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|index\.json)")
_WHERE = ("cache_dir", "revision", "subfolder", "token")
_NAME = "pretrained_model_name_or_path"


def local_copy(name: Any) -> Any:
    """The folder that the user gives for this name, for a folder above it, or for every model."""
    if name is None or confinement.written(os.path.join(name, "config.json")):
        return name
    above = max((key for key in job.models if f"{name}/".startswith(f"{key.rstrip('/')}/")), key=len, default=None)
    if above:
        return os.path.normpath(f"{job.models[above]}/{str(name).removeprefix(above)}")
    return name if os.path.exists(name) else job.models.get("*", name)


def _from_local_copy(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    if args or _NAME in kwargs:
        args = (local_copy(args[0] if args else kwargs.pop(_NAME)), *args[1:])
    return original(cls, *args, **kwargs)


@around("transformers.dynamic_module_utils", "get_cached_module_file")
def _model_code(original: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    tell_once("model", folder=os.path.abspath(name))
    return original(name, *args, **kwargs)


for _module, _owner in {
    "configuration_utils": "PretrainedConfig",
    "generation.configuration_utils": "GenerationConfig",
    "tokenization_utils_base": "PreTrainedTokenizerBase",
    "processing_utils": "ProcessorMixin",
    "image_processing_base": "ImageProcessingMixin",
    "feature_extraction_utils": "FeatureExtractionMixin",
    "models.auto.auto_factory": "_BaseAutoModelClass",
    "models.auto.configuration_auto": "AutoConfig",
    "models.auto.tokenization_auto": "AutoTokenizer",
    "models.auto.processing_auto": "AutoProcessor",
    "models.auto.image_processing_auto": "AutoImageProcessor",
    "models.auto.feature_extraction_auto": "AutoFeatureExtractor",
}.items():
    if job.models:
        around(f"transformers.{_module}", f"{_owner}.from_pretrained")(_from_local_copy)


@around("transformers.modeling_utils", "PreTrainedModel.from_pretrained")
def _from_pretrained(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    name, args = local_copy(args[0] if args else kwargs.pop(_NAME, None)), args[1:]
    if now.on_cpu and kwargs.get("device_map") is not None:
        kwargs["device_map"] = {"": "cpu"}
    where = {key: kwargs[key] for key in _WHERE if kwargs.get(key)}
    if name is None or confinement.written(os.path.join(name, where.get("subfolder", ""), "config.json")):
        return original(cls, name, *args, **kwargs)
    source = for_the_job(sys.modules["transformers.utils"].cached_file, name, "config.json", **where)
    gc.freeze()  # The libraries ask for many collections, each of which would go through all that was imported.
    folder = tempfile.mkdtemp()
    for file in os.listdir(os.path.dirname(source)) if source else ():
        if not _WEIGHT_FILE.fullmatch(file):
            os.symlink(os.path.abspath(os.path.join(os.path.dirname(source), file)), os.path.join(folder, file))
    config: Any = kwargs.get("config")
    if not hasattr(config, "to_dict"):
        config = for_the_job(cls.config_class.from_pretrained, config or folder)
        for key in (key for key in kwargs if hasattr(config, key) and not key.endswith("_config")):
            setattr(config, key, kwargs[key])
    narrow(config, even_if_affordable=False)
    if getattr(config, "quantization_config", None):
        note("the model's own quantization was left out")
        del config.quantization_config
        kwargs["config"] = config
    own = {key: kwargs[key] for key in kwargs.keys() & inspect.signature(cls.__init__).parameters.keys() - {"config"}}
    _write_random_weights(cls, copy.deepcopy(config), args, own, folder)
    shrunk("weights")
    kwargs = {key: kwargs[key] for key in kwargs if key not in ("subfolder", "variant", "use_safetensors", "from_tf")}
    result = original(cls, folder, *args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = str(name)
    return result


def _write_random_weights(cls: Any, config: Any, args: Any, kwargs: Any, folder: str) -> None:
    from safetensors.torch import save_file

    config._attn_implementation = "eager"
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # The same on every rank, as a checkpoint is.
        # This fills `torch.empty` with NaN, which shows the weights that custom code leaves to its checkpoint.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            model = for_the_job(cls, config, *args, **kwargs)
        finally:
            torch._C._set_deterministic_algorithms(was_deterministic, warn_only=True)
        made: dict[int, Any] = {}
        weights = model.state_dict(keep_vars=True)
        state = {key: made.setdefault(id(weight), _usable(key, weight)).clone() for key, weight in weights.items()}
    inspect.unwrap(save_file)(state, os.path.join(folder, "model.safetensors"), metadata={"format": "pt"})


def _usable(name: str, weight: Any) -> Any:
    if not (weight.is_meta or hasattr(weight, "ds_shape") or weight.isnan().any()):
        return weight.detach().cpu().contiguous()
    fresh = torch.zeros(getattr(weight, "ds_shape", weight.shape), device="cpu", dtype=weight.dtype)
    if not fresh.is_floating_point() or name.endswith("bias"):
        return fresh
    return fresh.normal_(std=0.02) if fresh.dim() > 1 else fresh + 1


@around("peft.peft_model", "load_peft_weights")
def _adapter_weights(original: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = confinement.written(os.path.join(model_id, "adapter_config.json"))
    return original(model_id, *args, **kwargs) if is_ours else {}


@around("peft.peft_model", "set_peft_model_state_dict")
def _set_adapter_weights(original: Any, model: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    return original(model, state, *args, **kwargs) if state else torch.nn.modules.module._IncompatibleKeys([], [])


@around("torch safetensors.torch", "load load_file")
def _load(original: Any, *args: Any, **kwargs: Any) -> Any:
    path = next(iter((*args, *kwargs.values())), None)
    if not isinstance(path, (str, os.PathLike)) or not os.path.isfile(path) or confinement.written(path):
        return original(*args, **kwargs)
    if os.path.getsize(path) > LARGEST_FILE_READ:
        raise Inconclusive(f"the job loads {path} itself, and a rehearsal reads no real weights")
    return original(*args, **kwargs)


@around("transformers.modeling_utils peft.peft_model", "PreTrainedModel.save_pretrained PeftModel.save_pretrained")
@around("torch safetensors.torch torch.distributed.checkpoint", "save save_file")
def _save(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if now.steps:
        reached("a save")
    return result
