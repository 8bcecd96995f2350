"""No file takes down the command or the server, or hides the findings in the others."""

import os
import sys

import pytest

from support.command_line import EXAMPLE, MODEL, check, run, spawn
from support.editor import editing
from support.projects import edited, write
from trainlint.sources.config_limits import MAX_CONFIG_BYTES
from trainlint.sources.workspace import MAX_FILE_BYTES

CALL = "from torch.utils.checkpoint import checkpoint\ndef forward(layer, x):\n    return checkpoint(layer, {})\n"
CRASH_LIBCST = {
    "or.py": CALL.format(" or ".join(["x"] * 10_000)),
    "brackets.py": CALL.format("[" * 2_000 + "]" * 2_000),
    "elif.py": CALL.format("x").replace(
        "    return", "    if x: pass\n" + "    elif x: pass\n" * 10_000 + "    return"
    ),
}
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
PAST_A_LIMIT = {
    "large.py": "#" * (MAX_FILE_BYTES + 1),
    "large.json": "0" * (MAX_CONFIG_BYTES + 1),
    "deep.json": "[" * 100_000 + "]" * 100_000,
    "deep.yaml": "[" * 100_000 + "]" * 100_000,
    "aliases.yaml": ALIASES,
    "number.json": '{"train_batch_size": ' + "9" * 100_000 + "}",
    "deep.sh": "python " + "$(" * 10_000 + ")" * 10_000,
    "endless.sh": "f() { f; f; }\nf\npython train.py\n",
    "growing.sh": "x=xxxxxxxx\n" + "x=$x$x\n" * 64 + "python train.py $x\n",
}


def errors(result):
    return [finding["code"] for finding in result.json["findings"] if finding["severity"] == "error"]


def unchecked(result):
    return {problem["path"]: problem["reason"] for problem in result.json["unchecked"]}


def test_what_crashes_libcst_is_refused_by_the_command(tmp_path):
    result = spawn(write(tmp_path, {**EXAMPLE, **CRASH_LIBCST}), "check", "--output-format", "json")
    assert (result.status, result.codes, result.err) == (1, ["TL102"], "")
    assert {name for name, reason in unchecked(result).items() if "limit" in reason} == set(CRASH_LIBCST)


@pytest.mark.asyncio
async def test_what_crashes_libcst_is_refused_by_the_server(tmp_path):
    async with editing(tmp_path, {**CRASH_LIBCST, "m.py": ""}) as editor:
        for name in CRASH_LIBCST:
            await editor.open(name)
        await editor.type("m.py", "", MODEL)
        assert editor.codes()["m.py"] == ["TL101"]


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_file_past_a_limit_gets_a_message(tmp_path, name):
    result = check(write(tmp_path, {**EXAMPLE, name: PAST_A_LIMIT[name]}), "train.sh", name)
    assert ("TL102" in errors(result), "internal error" in result.err) == (True, False)
    messages = [*result.err.splitlines(), *(f"{path}: {reason}" for path, reason in unchecked(result).items())]
    assert [message for message in messages if name in message and "limit" in message]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train.py", "def main", "total = " + " + ".join(["1"] * 600) + "\ndef main"),
        ("train.py", "def main():", "def main():\n    nested = " + "[" * 150 + "]" * 150),
        ("train.py", "def main", "text = f'''{[" + "1,\n" * 1_000 + "]}'''\ndef main"),
        ("ds_config.json", "{", "{" + " " * MAX_CONFIG_BYTES),
        ("ds_config.json", "{", '{"notes": ' + "[" * 150 + "]" * 150 + ","),
    ],
    ids=["operators", "brackets", "f-string", "size", "nesting"],
)
def test_valid_file_past_a_limit_is_unchecked_and_no_error(tmp_path, name, old, new):
    result = check(write(tmp_path, {**EXAMPLE, name: EXAMPLE[name].replace(old, new, 1)}))
    assert (errors(result), result.status) == ([], 2)
    assert name in unchecked(result)


@pytest.mark.parametrize(
    "code",
    [
        "size = 9**9**9",
        "size = 1 << 10**12",
        "text = 'x' * 10**12",
        "items = [0] * 10**12",
        "items = list(range(10**12))",
        "text = f'{1:1000000000000}' + '%1000000000000d' % 1 + 'x'.ljust(10**12)",
        "text = 'xx'\nfor _ in range(100): text += text",
        "items = []\nitems.append(items)\ntext = str(items == items)",
        "def again(n): return again(n) + again(n)\nagain(1)",
        "import first",
    ],
)
def test_code_that_would_never_finish(tmp_path, code):
    cycle = {"first.py": "from second import b\na = b\n", "second.py": "from first import a\nb = a\n"}
    files = edited({**EXAMPLE, **cycle}, "train.py", "def main", f"{code}\ndef main")
    result = check(write(tmp_path, {**files, "m.py": MODEL}))
    assert ("TL101" in result.codes, result.err) == (True, "")
    assert "TL102" in result.codes or result.json["unchecked"]


def test_scripts_and_requirements_that_include_each_other(tmp_path):
    files = edited(EXAMPLE, "train.sh", "torchrun", "source env.sh\ntorchrun")
    files |= {"env.sh": "source more.sh\n", "more.sh": "source env.sh\n", "base.txt": "-r requirements.txt\n"}
    result = check(write(tmp_path, edited(files, "requirements.txt", "peft", "-r base.txt\npeft")))
    assert (errors(result), result.err) == (["TL102"], "")


def self_link(path):
    path.symlink_to(path.name)


SPECIAL = {
    "fifo": os.mkfifo,
    "link to itself": self_link,
    "link to a device": lambda path: path.symlink_to("/dev/zero"),
}


@pytest.mark.parametrize("make", SPECIAL.values(), ids=SPECIAL)
def test_special_files_in_the_project(tmp_path, make):
    write(tmp_path, EXAMPLE)
    (tmp_path / "loop").symlink_to(".")
    for name in ("a.py", "a.json", "a.ipynb", "a.sh", "run", ".gitignore", "pyproject.toml", "setup.py", "uv.lock"):
        make(tmp_path / name)
    result = spawn(tmp_path, "check", "--output-format", "json", ".", "a.py")
    assert (result.status, result.codes, result.err.count("\n")) == (2, ["TL102"], 1)
    assert result.err.startswith("error: a.py: ")


@pytest.mark.parametrize("make", SPECIAL.values(), ids=SPECIAL)
@pytest.mark.parametrize("name", ["train.py", "ds_config.json"])
def test_special_file_that_a_run_needs(tmp_path, make, name):
    (write(tmp_path, {**EXAMPLE, "m.py": MODEL}) / name).unlink()
    make(tmp_path / name)
    result = check(tmp_path)
    assert ("TL101" in result.codes, result.err) == (True, "")
    assert name in str(result.json["unchecked"]) or "TL405" in result.codes


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_unreadable_file(tmp_path):
    # A file's mode does not stop root, but no one can read the start of their own memory.
    (write(tmp_path, EXAMPLE) / "locked.py").symlink_to("/proc/self/mem")
    result = check(tmp_path)
    assert (result.codes, unchecked(result)) == (["TL102"], {"locked.py": "input/output error"})


@pytest.mark.parametrize("format", ["full", "concise", "github", "json", "sarif"])
def test_users_text_drives_no_terminal_and_forges_no_annotation(tmp_path, format):
    name = "\x1b[2J\n::error::forged"
    files = edited(EXAMPLE, "train.py", "False})", "False})  # \x1b]0;title\x07 ::error::forged ##[group]")
    files = edited(files, "ds_config.json", '"stage"', r'"\u001b[2J\n::error::forged": 1, "stage"')
    write(tmp_path, {**files, f"{name}.py": MODEL, "::error::forged.py": MODEL})
    checked = run(tmp_path, "check", "--output-format", format, ".", f"{name}.sh")
    assert all(code in checked.out for code in ("TL101", "TL102", "TL302"))
    for result in (checked, run(tmp_path, "show", "--", "python", "train.py", "--deepspeed", name)):
        text = result.out + result.err
        assert not {"\x1b", "\x07"} & set(text)
        assert not [line for line in text.splitlines() if line.lstrip().startswith("::error::")]
