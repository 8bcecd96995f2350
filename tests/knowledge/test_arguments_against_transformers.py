"""What TL404, TL410 and TL411 say, compared with what the installed transformers does."""

import json
import subprocess

import pytest

from support import cpu_stack
from trainlint.knowledge.signatures import signature
from trainlint.knowledge.tables import load
from trainlint.model import Version, Versions
from trainlint.script.stdlib.command_line import complaint
from trainlint.script.values import MISSING, Const

KEY = "transformers.TrainingArguments"
WORDS = [None, "3", "1e4", "0.5", "True", "no", "None", "", "epoch", "epochs", "cosine", "adamw_hf", "adamw_torch"]
REAL = """
import json, sys, torch, transformers
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
names, words = json.load(sys.stdin)

class Quiet(HfArgumentParser):
    def error(self, message):
        raise ValueError(message)

parser, built = Quiet(TrainingArguments), TrainingArguments("out")
def refuses(name, word):
    try:
        return not parser.parse_known_args([f"--{name}", *([] if word is None else [word])])
    except ValueError:
        return True

class Mean(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss

class Counted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss * inputs["labels"].numel() / num_items_in_batch

def loss(cls, **attributes):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(32, 8, 8, 1, 1))
    args = TrainingArguments("out", max_steps=1, gradient_accumulation_steps=4, report_to=[], save_strategy="no")
    trainer = cls(model, args, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32)
    vars(trainer).update(attributes)
    return trainer.train().training_loss

print(json.dumps({
    "release": transformers.__version__,
    "refused": {name: [refuses(name, word) for word in words] for name in names if hasattr(built, name)},
    "losses": [loss(Mean), loss(Mean, model_accepts_loss_kwargs=False), loss(Counted)],
}))
"""

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    names = list(load("transformers")[KEY]["parameters"])
    done = subprocess.run(
        [cpu_stack.python(), "-c", REAL],
        input=json.dumps([names, WORDS]),
        env=cpu_stack.environment(),
        cwd=tmp_path_factory.mktemp("run"),
        capture_output=True,
        text=True,
        check=True,
    )
    answers = json.loads(done.stdout.splitlines()[-1])
    versions = Versions({"transformers": Version.exactly("transformers", answers["release"])})
    return answers | {"table": signature(KEY, versions), "names": names}


def test_the_parser_refuses_what_the_tables_say(real):
    ours = {
        name: [
            bool(complaint(real["table"].demands(name)[0], MISSING if word is None else Const(word))) for word in WORDS
        ]
        for name in real["refused"]
    }
    pairs = [(name, *pair) for name in ours for pair in zip(WORDS, ours[name], real["refused"][name], strict=True)]
    assert [(name, word) for name, word, said, is_refused in pairs if said and not is_refused] == []
    assert sum(said for _, _, said, _ in pairs) > 0.9 * sum(is_refused for *_, is_refused in pairs)


def test_the_attributes_that_it_lacks(real):
    assert {name for name in real["names"] if real["table"].lacks_attribute(name)} == set(real["names"]) - set(
        real["refused"]
    )


def test_an_ignored_count_multiplies_the_loss_and_each_remedy_undoes_that(real):
    ignored, divided_by_trainer, counted = real["losses"]
    assert ignored == pytest.approx(4 * counted, rel=1e-4) and divided_by_trainer == pytest.approx(counted, rel=1e-4)
