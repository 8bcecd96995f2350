"""No command repeats a secret, and none reaches the cache."""

import json

import pytest

from support.command_line import EXAMPLE, check, run
from support.projects import edited, write

HUB = "hf_" + "aB3" * 11 + "c"
WORD = "plainword"
LAUNCH = "torchrun --nproc_per_node 2 train.py --output_dir out --bf16 True"


def launching(line, above=""):
    return {**EXAMPLE, "train.sh": f"{above}\n{LAUNCH} {line} --lazy 1\n"}


PROJECTS = {
    "dotenv": {
        **launching("--deepspeed https://ci:$HF_TOKEN@example.org/ds.json", "source .env"),
        ".env": f"export HF_TOKEN={HUB}\nexport DB_PASSWORD={WORD}\n",
    },
    "flag": launching(f"--hub_token {WORD}"),
    "flag on the line above": launching(f"--hub_token \\\n {WORD}"),
    "cut by the excerpt": launching(f"--run_name {'x' * 99}/{HUB} --logging_steps 1"),
    "url": launching(f"--deepspeed https://ci:{WORD}@example.org/ds.json"),
    "python": edited(EXAMPLE, "train.py", "False})", f'False}}); login(hf_token="{WORD}")'),
    "refused key": {
        "a.yaml": f"model_name_or_path: m\nstage: sft\ndo_train: true\noutput_dir: o\nmy_api_key: {WORD}\n",
        "requirements.txt": "llamafactory==0.9.3\n",
    },
    "config": edited(
        EXAMPLE, "ds_config.json", "{\n", f'{{\n  "comet": {{"api_key": "{WORD}"}}, "gradient_cliping": 1,\n'
    ),
}


@pytest.mark.parametrize("name", PROJECTS)
def test_no_output_and_no_cache_file_holds_a_secret(tmp_path, name):
    root, summary = write(tmp_path / "project", PROJECTS[name]), tmp_path / "summary.md"
    formats = ("full", "json", "sarif", "github")
    results = [run(root, "check", "--output-format", one, GITHUB_STEP_SUMMARY=summary) for one in formats]
    assert {result.status for result in results} == {1}
    assert results[1].json == check(root, "--no-cache").json
    results += [run(root, "show"), run(root, "show", "--output-format", "json")]
    kept = [file.read_bytes().decode("latin-1") for file in (summary, *(tmp_path / "project-cache").iterdir())]
    for text in (*kept, *(result.out + result.err for result in results)):
        assert WORD not in text and HUB[-9:] not in text


def test_a_variable_is_shown_by_name_and_the_script_still_tests_its_value(tmp_path):
    guard = "source .env\n[[ $HF_TOKEN == hf_* ]] || exit 1"
    write(tmp_path, edited(PROJECTS["dotenv"], "train.sh", "source .env", guard))
    assert any("https://ci:$HF_TOKEN@" in problem["reason"] for problem in check(tmp_path).json["unchecked"])


def test_a_secret_in_a_variable_does_not_cost_the_run_its_cache(tmp_path):
    check(write(tmp_path / "project", PROJECTS["dotenv"]))
    (steps,) = (tmp_path / "project-cache").glob("*-steps.*")
    assert b"trainlint.model.run" in steps.read_bytes()


def test_masking_moves_no_column(tmp_path):
    lines = run(write(tmp_path, PROJECTS["flag"]), "check", "--select", "TL404").out.splitlines()
    assert "--hub_token ********* --lazy" in lines[3]
    assert lines[3].index("--lazy") == lines[4].index("^")


def test_a_fix_beside_a_secret_keeps_it(tmp_path):
    run(write(tmp_path, PROJECTS["python"]), "check", "--fix", "--unsafe-fixes")
    assert (tmp_path / "train.py").read_text() == PROJECTS["python"]["train.py"].replace("False})", "True})")


@pytest.mark.parametrize("format", ["full", "json", "sarif", "github"])
def test_triage_repeats_no_secret(tmp_path, format):
    error = f"subprocess.CalledProcessError: Command '['t.py', '--hub_token', '{WORD}', '{HUB}']' failed"
    write(tmp_path, {"log": f'Traceback (most recent call last):\n  File "t.py", line 1, in f\n{error}\n'})
    out = run(tmp_path, "triage", "log", "--output-format", format).out
    assert "--hub_token" in out and WORD not in out and HUB not in out
    assert format not in ("json", "sarif") or json.loads(out)


def test_an_error_message_repeats_no_secret(tmp_path):
    assert f"/{'*' * len(HUB)}.py: no such file" in run(tmp_path, "check", f"a/{HUB}.py").err
