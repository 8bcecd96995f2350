import json

import pytest

from support.command_line import EXAMPLE, MODEL, check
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
