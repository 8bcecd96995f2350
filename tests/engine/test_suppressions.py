import json

import pytest

from support.command_line import EXAMPLE, MODEL, check, run
from support.projects import edited, write

IMPORT = "from torch.utils.checkpoint import checkpoint\n"
COMMENT = "# trainlint: ignore[TL102] known"


@pytest.mark.parametrize(
    ("code", "reported"),
    [
        ("checkpoint(f, x)  # trainlint: ignore[TL101] on purpose", False),
        ("checkpoint(f, x)  # trainlint: ignore[TL201, checkpoint-missing-reentrant]", False),
        ("checkpoint(f, x)  # noqa: E501, TL101", False),
        ("# trainlint: ignore[TL101] on purpose\n# more\ny = [\n    1,\n    checkpoint(f, x),\n]", False),
        ("y = [\n    # trainlint: ignore[TL101]\n    checkpoint(f, x),\n]", False),
        ("checkpoint(f, x)  # noqa", True),
        ("checkpoint(f, x)  # trainlint: ignore[TL102]", True),
        ("checkpoint(f, '# trainlint: ignore[TL101]')", True),
        ("y = 1  # trainlint: ignore[TL101]\ncheckpoint(f, x)", True),
        ("# trainlint: ignore[TL101]\ny = 1\ncheckpoint(f, x)", True),
    ],
)
@pytest.mark.parametrize("notebook", [False, True])
def test_python(tmp_path, code, reported, notebook):
    cells = [{"cell_type": "code", "source": source} for source in (IMPORT, code)]
    files = {"m.ipynb": json.dumps({"cells": cells})} if notebook else {"m.py": f"{IMPORT}{code}\n"}
    result = check(write(tmp_path, files))
    assert (result.codes, result.json["suppressed"]) == ((["TL101"], 0) if reported else ([], 1))


@pytest.mark.parametrize(
    ("name", "old", "new", "codes"),
    [
        ("train.sh", "torchrun", f"{COMMENT}\ntorchrun", []),
        ("train.sh", "--bf16 True", f"--bf16 True {COMMENT}", []),
        ("train.sh", "torchrun", f"{COMMENT}\necho hello\ntorchrun", ["TL102"]),
        ("train.sh", "--bf16 True", f"--bf16 True --run_name ' {COMMENT}'", ["TL102"]),
        ("requirements.txt", "0.18.2", f"0.18.2  {COMMENT}", []),
    ],
)
def test_at_any_cited_line(tmp_path, name, old, new, codes):
    result = check(write(tmp_path, edited(EXAMPLE, name, old, new)))
    assert (result.codes, result.json["suppressed"]) == (codes, 1 - len(codes))


def test_comment_in_one_launch_script_does_not_hide_another_run(tmp_path):
    files = {**edited(EXAMPLE, "train.sh", "torchrun", f"{COMMENT}\ntorchrun"), "z.sh": EXAMPLE["train.sh"]}
    assert check(write(tmp_path, files)).codes == ["TL102"]


def test_unused(tmp_path):
    comments = "  # noqa: TL101, TL201, E501\n# trainlint: ignore[TL102, checkpoint-mising-reentrant]\n"
    write(tmp_path, {"m.py": MODEL.rstrip() + comments})
    assert check(tmp_path).codes == []
    findings = check(tmp_path, "--report-unused-suppressions", "--ignore", "TL102").json["findings"]
    assert [(finding["line"], finding["message"]) for finding in findings] == [
        (5, "`TL201` reports nothing here"),
        (6, "unknown rule `checkpoint-mising-reentrant`; did you mean `checkpoint-missing-reentrant`?"),
    ]


def test_baseline_survives_moved_lines_and_shows_what_is_new(tmp_path):
    write(tmp_path, {"m.py": MODEL, "sub/notes.txt": ""})
    assert run(tmp_path, "check", "--write-baseline").out == "Wrote 1 finding to trainlint-baseline.json.\n"
    write(tmp_path, {"m.py": f"import os\n\n{MODEL}\n\ndef other(layer, x):\n    return checkpoint(layer, x)\n"})
    result = check(tmp_path, "--baseline", "trainlint-baseline.json")
    assert ([finding["line"] for finding in result.json["findings"]], result.json["baselined"]) == ([11], 1)


def test_baselined_warning_returns_as_an_error(tmp_path):
    write(tmp_path, edited(EXAMPLE, "requirements.txt", "deepspeed==0.18.2\n", ""))
    run(tmp_path, "check", "--write-baseline", "--baseline", "b.json")
    assert check(tmp_path, "--baseline", "b.json").json["baselined"] == 1
    assert check(write(tmp_path, EXAMPLE), "--baseline", "b.json").codes == ["TL102"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "b.json:1:2: not valid JSON"), ("[]", "b.json: not a trainlint baseline"), ('{"version": 2}', "version 1")],
)
def test_bad_baseline(tmp_path, content, message):
    result = check(write(tmp_path, {"b.json": content}), "--baseline", "b.json")
    assert (result.status, message in result.err) == (2, True)
