import pytest

from support.command_line import MODEL, check, run
from support.projects import write

FILES = {"a.py": MODEL, "vendor/b.py": MODEL}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("selct = []", "4:1: unknown setting `selct`; did you mean `select`?"),
        ('select = "TL1"', "4:1: `select` must be a list"),
        ("ignore = [1]", "4:1: each item of `ignore` must be a string"),
        ('fail-on = "warnings"', "4:1: `fail-on` must be one of error, warning, note; did you mean `warning`?"),
        ('ignore = [\n  "TL1",\n  "TL99",\n]', "6:3: unknown rule `TL99`"),
        ('gpu = "abacus"', "4:7: unknown GPU `abacus`"),
        ("select = [", "not valid TOML"),
        ('gpu =\xa0"t4"', "4:6: not valid TOML: replace the no-break space"),
        ("gpu = \u201ct4\u201d", "4:7: not valid TOML: replace the curly quotes"),
        ('gpu = "t4"\rselect = []', "4:11: not valid TOML: lines must end in LF or CRLF"),
        ('[[tool.trainlint.runs]]\nscript = "a"\n[[tool.trainlint.runs]]\ngpu = "t4"', "6:18: a run needs either"),
        ('[[tool.trainlint.runs]]\nscript = "a"\ndeepsped = "b"', "6:1: unknown setting `deepsped`; did you mean"),
    ],
)
def test_fault_is_named_with_its_place(tmp_path, text, message):
    write(tmp_path, {"pyproject.toml": f'[tool.ruff.lint]\nselect = ["TL99"]\n[tool.trainlint]\n{text}\n'})
    result = check(tmp_path)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert result.err.startswith("error: pyproject.toml:")
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "arguments", "paths"),
    [
        ('select = ["TL2"]', [], []),
        ('select = ["TL2"]', ["--select", "TL4,checkpoint-missing-reentrant"], ["a.py", "vendor/b.py"]),
        ('select = ["TL101"]\nignore = ["TL1"]', [], ["a.py", "vendor/b.py"]),
        ('select = ["TL1"]\nignore = ["TL1"]', [], []),
        ('exclude = ["vendor"]', [], ["a.py"]),
        ('exclude = ["vendor/*.py"]', ["--exclude", "a.py"], []),
        ('exclude = ["vendor"]', ["vendor/b.py"], ["vendor/b.py"]),
        ('per-file-ignores = {"vendor" = ["TL101"], "a.py" = ["TL201"]}', [], ["a.py"]),
        ('target = ["torch==1.10.0"]', [], []),
        ('target = ["torch==1.10.0"]', ["--target", "torch==2.1.0"], ["a.py", "vendor/b.py"]),
    ],
)
def test_effect(tmp_path, text, arguments, paths):
    result = check(write(tmp_path, {**FILES, "trainlint.toml": text}), *arguments)
    assert [finding["path"] for finding in result.json["findings"]] == paths


def test_nearest_file_with_our_table_counts(tmp_path):
    outer = '[tool.trainlint]\nfail-on = "warning"\noutput-format = "concise"\n'
    write(tmp_path, {**FILES, "pyproject.toml": outer, "vendor/pyproject.toml": "[broken", "ci.toml": ""})
    result = run(tmp_path / "vendor", "check")
    assert (result.status, result.out.startswith("b.py:5:12: warning[TL101]")) == (1, True)
    assert run(tmp_path, "check", "--config", "ci.toml").status == 0
