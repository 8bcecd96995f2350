"""Runs the steps of action.yml as GitHub's runner would."""

import json
import re
import subprocess
from urllib.parse import unquote

import pytest
import yaml

from support.command_line import EXAMPLE, MODEL, REPOSITORY, run
from support.editor import environment, tool
from support.projects import write

ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())
INSTALL, CHECK = ACTION["runs"]["steps"]
PROJECT = {"a/model.py": MODEL, **{f"jobs/微调, 100%/{name}": text for name, text in EXAMPLE.items()}}
ERROR, WARNING = ("error", "jobs/微调, 100%/train.py", "13"), ("warning", "a/model.py", "5")


def run_step(step, checkout, temp, **inputs):
    assert "${{" not in step["run"] and step["shell"] == "bash"
    values = {name: declared["default"] for name, declared in ACTION["inputs"].items()}
    values |= {name.replace("_", "-"): value for name, value in inputs.items()}

    def expand(text):
        return re.sub(r"\$\{\{ inputs\.([\w-]+) \}\}", lambda match: values[match[1]], text)

    variables = environment(
        checkout,
        GITHUB_ACTIONS="true",
        GITHUB_ACTION_PATH=REPOSITORY,
        GITHUB_WORKSPACE=checkout,
        GITHUB_STEP_SUMMARY=f"{checkout}-summary.md",
        RUNNER_TEMP=temp,
        **{name: expand(value) for name, value in step.get("env", {}).items()},
    )
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    folder = checkout / expand(step.get("working-directory", "."))
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900)


def annotations(log):
    """The level, file and line of each."""
    commands = re.findall(r"^::(\w+) (.*?)::", log, re.MULTILINE)
    parsed = [(level, dict(pair.split("=", 1) for pair in pairs.split(","))) for level, pairs in commands]
    return [(level, unquote(found.get("file", "")), found.get("line")) for level, found in parsed]


@pytest.fixture(scope="module")
def temp(tmp_path_factory):
    """The runner's temporary folder, after the install step."""
    folder = tmp_path_factory.mktemp("runner")
    checkout = write(tmp_path_factory.mktemp("checkout"), {"venv.py": "exit(9)", "pip.py": "exit(9)"})
    installed = run_step(INSTALL, checkout, folder)
    assert installed.returncode == 0, installed.stderr
    return folder


# The cases share one test, since each worker process would repeat the install.
@pytest.mark.installs
def test_the_check_step(tmp_path, temp, subtests):
    checkout = write(tmp_path / "checkout", {**PROJECT, "typer.py": "exit(9)", "--fix/empty.py": ""})
    run(checkout, "check", "--write-baseline", "--baseline", "known.json", "--select", "TL102")
    for inputs, status, expected in [
        ({}, 1, [ERROR, WARNING]),
        ({"fail_on": "never"}, 0, [ERROR, WARNING]),
        ({"paths": "a  --fix"}, 0, [WARNING]),
        ({"paths": "a", "fail_on": "warning"}, 1, [WARNING]),
        ({"paths": "jobs/微调, 100%\n"}, 1, [ERROR]),
        ({"working_directory": "jobs"}, 1, [ERROR]),
        ({"baseline": "known.json"}, 0, [WARNING]),
        ({"paths": "a", "strict": "true"}, 2, [("error", "", None), WARNING]),
        ({"paths": "$(touch marker)\n", "fail_on": "never"}, 2, [("error", "", None)]),
        ({"fail_on": "error; touch marker"}, 2, []),
    ]:
        with subtests.test(str(inputs)):
            result = run_step(CHECK, checkout, temp, **inputs)
            assert (result.returncode, annotations(result.stdout)) == (status, expected), result.stderr
    assert not (checkout / "marker").exists()
    assert (checkout / "a" / "model.py").read_text() == MODEL

    summary = tmp_path / "checkout-summary.md"
    summary.unlink()
    assert run_step(CHECK, checkout, temp, sarif_file="reports/lint result.sarif").returncode == 1
    (sarif,) = json.loads((checkout / "reports" / "lint result.sarif").read_text())["runs"]
    assert sorted(result["ruleId"] for result in sarif["results"]) == ["TL101", "TL102"]
    assert re.findall(r"\*\* (TL\d+)", summary.read_text()) == ["TL102", "TL101"]


def test_actionlint_passes_on_the_workflows():
    workflows = sorted((REPOSITORY / ".github" / "workflows").iterdir())
    result = subprocess.run([tool("actionlint"), *workflows], cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
