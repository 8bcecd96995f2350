"""What the server keeps across an edit must be what a fresh one computes."""

import random
import re

import pytest
from pygls.workspace import PositionCodec

from support.projects import CASES
from trainlint.engine import pipeline
from trainlint.lsp.buffers import Buffer
from trainlint.lsp.linter import Linter, Snapshot
from trainlint.sources.text import Text
from trainlint.stacks.run import flash_guards

GLM = CASES / "motivating/glm4-lora-zero3/broken"
MODELING = GLM / "models/glm-4-9b-chat/modeling_chatglm.py"
EDITS = 14
STATEMENTS = [
    "raise ValueError('no')",
    "return None",
    "query = query.float()",
    "self.missing.cuda()",
    "print(undefined, 'layers.3')",
    "torch.utils.checkpoint.checkpoint(self.forward, 1)",
    "with torch.autocast('cuda'): self.core = FlashAttention2()",
    "pass",
    "broken = (",
]
SWAPS = [
    ("True", "False"),
    ("False", "True"),
    (" = ", "  =  "),
    ("self.", "self.x"),
    (")\n", ").half()\n"),
    ("\n", " #\n"),
]


class Typing:
    def __init__(self, root, file, is_edited_live=True):
        self.root, self.file, self.linter = str(root), file, Linter(PositionCodec(), True)
        self.linter._workspace.is_edited_live = is_edited_live

    def results(self, text):
        buffers = {str(self.file): Buffer(self.file.as_uri(), 1, Text(str(self.file), text))}
        outcome = self.linter.check(Snapshot(buffers, (self.root,)), rescan=False)
        (checked,) = self.linter._results()
        return outcome, checked.analysis.verdicts, [(found.run, found.files) for found in checked.analysis.runs]


def edited(text, chance):
    """Most edits keep the number of lines, since only those let anything be kept."""
    lines = text.splitlines(keepends=True)
    at = chance.choice([at for at, line in enumerate(lines) if line.startswith("    ")] or [0])
    written = re.match(" *", lines[at])[0] + chance.choice(STATEMENTS) + "\n"
    swapped = [lines[at].replace(old, new, 1) for old, new in SWAPS if old in lines[at]]
    lines[at] = chance.choice([written, written, *swapped, chance.choice(["", written + lines[at]])])
    return "".join(lines)


def check_random_edits(root, file, seed, edits):
    chance, text, typing = random.Random(seed), file.read_text(), Typing(root, file)
    typing.results(text)
    for _ in range(edits):
        found = typing.results(changed := edited(text, chance))
        if not typing.linter._buffers.held:
            text = changed
            assert found == Typing(root, file, is_edited_live=False).results(text)


def test_after_random_edits_the_results_are_those_of_a_fresh_server():
    check_random_edits(GLM, MODELING, seed=0, edits=EDITS)


@pytest.mark.parametrize(
    ("old", "new", "redone"),
    [
        ("return 1", "return 2 + undefined", []),
        ("causal=True)", "causal=True)  # Why not?", []),
        ("return 1", "return FlashAttention2()", ["_verdicts"]),
        ("rope), apply_rotary", "rope).half(), apply_rotary", ["evaluate_run", "_verdicts"]),
    ],
    ids=["code that nothing enters", "a comment", "a new caller", "a forward that both enter"],
)
def test_an_edit_redoes_only_what_read_it(monkeypatch, old, new, redone):
    text, typing, calls = f"{MODELING.read_text()}\n\ndef unused():\n    return 1\n", Typing(GLM, MODELING), []
    typing.results(text)
    for module, name in ((pipeline, "evaluate_run"), (flash_guards, "_verdicts")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    assert old in text
    typing.results(text.replace(old, new))
    assert calls == redone
