"""How far a run was followed, and what stood in the way."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from trainlint.model import Cause, Problem, Reach, Run, Span, Step, Truth
from trainlint.script.values import MISSING, Call, Const, Value, doubt_of, options
from trainlint.stacks.core import keys
from trainlint.stacks.core.state import RunState, library
from trainlint.stacks.torch.modules import Module

_VERSIONED = ("torch", "transformers", "accelerate", "deepspeed", "peft", "trl")

# These log, measure, serve or prepare data. They neither train a model nor change one.
BYSTANDERS = frozenset(
    {"wandb", "mlflow", "comet_ml", "swanlab", "neptune", "aim", "clearml", "tensorboardX", "loguru", "rich", "tqdm"}
    | {"numpy", "pandas", "scipy", "sklearn", "matplotlib", "seaborn", "PIL", "cv2", "evaluate", "nltk", "einops"}
    | {"torchinfo", "torchsummary", "torchmetrics", "thop", "ptflops", "torchvision", "torchaudio", "safetensors"}
    | {"huggingface_hub", "modelscope", "tokenizers", "tiktoken", "sentencepiece", "omegaconf", "dotenv", "packaging"}
    | {"psutil", "requests", "termcolor", "jsonlines", "typing_extensions", "pydantic", "pytest"}
    | {"fsspec", "rootutils", "pyrootutils"}
    | {"gradio", "streamlit", "fastapi", "flask", "uvicorn", "openai", "vllm", "triton"}
)
_UNSEEN_TRAINING = keys.Key[Span]("the first call of `train` or `fit` on an object that is not known")


@library.function("unknown.train", "unknown.fit")
def _unseen_training(state: RunState, call: Call, name: str) -> Value:
    state.note(_UNSEEN_TRAINING, state.get(_UNSEEN_TRAINING, Const(call.span)))
    return state.ev.outside(call, why=doubt_of(call.args[0]))


def reach_of(state: RunState, run: Run) -> Reach:
    backward = next((event for event in run.trace if event.what is Step.BACKWARD), None)
    first_step = any(event.what is Step.OPTIMIZE for event in run.trace)
    entry = state.plan.entry
    stops = [*run.unreadable, *state.fact(keys.STOP).values, *_libraries(state, run), *run.unchecked]
    if backward and not first_step:
        stops.append(Problem(backward.span or entry, "no optimizer step was seen after this backward pass"))
    if not backward and not stops:
        spans = state.fact(_UNSEEN_TRAINING).values
        stops += (Problem(span or entry, "what this call trains is not known") for span in spans)
    if backward and not stops and (gap := _gap_in_step(state, run)):
        stops.append(Problem(backward.span or entry, gap))
    return Reach(
        entry,
        trains=backward is not None or any(stop.cause not in (Cause.MODEL, Cause.RELEASE) for stop in stops),
        first_step=first_step,
        end=state[keys.STOP] is MISSING and (bool(run.code) or backward is not None),
        stops=tuple(dict.fromkeys(stops)),
        unpinned=tuple(name for name in _used(state, run) if not run.versions[name].exact),
    )


def _gap_in_step(state: RunState, run: Run) -> str:
    if not state[keys.MODEL].truth():
        return "the model that is trained here was not followed"
    if run.launch and not run.sharding.values:
        return f"how this step is spread over the GPUs is not known: {run.sharding.why_unknown}"
    return ""


def _libraries(state: RunState, run: Run) -> Iterator[Problem]:
    """The first call of each library without a model that gets the model, or may be behind what was not seen."""
    process, trains = state.ev.process, run.trains.holds >= Truth.MAYBE
    calls = [(name, call) for name, call in state.ev.outside_calls.items() if call.span]
    named: set[str] = set()
    for name, call in sorted(calls, key=lambda item: not _gets_model(item[1])):
        package = name.partition(".")[0]
        if package in (*named, *BYSTANDERS) or package in sys.stdlib_module_names or package == "unknown":
            continue
        is_trainer = not trains and name.endswith("Trainer")
        is_behind = not (trains and state[keys.MODEL].truth())
        if is_trainer or (package not in process.libraries and (is_behind or _gets_model(call))):
            named.add(package)
            what = name if package in process.libraries else f"the library {package}"
            yield Problem(call.span or state.plan.entry, f"trainlint has no model of {what}", Cause.LIBRARY)


def _gets_model(call: Call) -> bool:
    given = (*call.args, *call.keywords.values())
    return any(isinstance(option, Module) for argument in given for option in options(argument))


def _used(state: RunState, run: Run) -> list[str]:
    used = {*state.ev.process.imported, *(["deepspeed"] if run.deepspeed.configs else [])}
    used |= {"torch", "transformers", "accelerate"} if run.driver.value == "trainer" else set()
    used |= {"peft"} if run.model.adapter.test(lambda kind: kind != "none") >= Truth.MAYBE else set()
    framework = {"swift": "ms-swift"}.get(run.framework or "", run.framework)
    return list(dict.fromkeys([*(name for name in _VERSIONED if name in used), *filter(None, [framework])]))
