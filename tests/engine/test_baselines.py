import json
import resource
import shutil
import subprocess
import sys

import pytest

from support.command_line import EXAMPLE, MODEL, check, run
from support.projects import FIXTURES, edited, write

FILE = "trainlint-baseline.json"
SETTING = {"trainlint.toml": f'baseline = "{FILE}"\n'}
LAUNCH = "torchrun --nproc_per_node 2 train.py --output_dir out --bf16 True --deepspeed ds_config.json"
CRASHING = {**EXAMPLE, **SETTING, "train.sh": f"{LAUNCH}\n"}


def accepted(root, *arguments):
    """Writes the baseline, and gives the path and code of each entry."""
    result = run(root, "check", "--write-baseline", *arguments)
    assert result.status == 0, result.err
    return [(entry["path"], entry["code"]) for entry in json.loads((root / FILE).read_text())["findings"]]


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


@pytest.mark.parametrize(
    "part",
    [
        ["a"],
        ["ds_config.json"],
        ["--select", "TL102"],
        ["--ignore", "TL101"],
        ["--exclude", "b"],
        ["--", "sh", "train.sh"],
    ],
)
def test_writing_for_a_part_keeps_the_rest(tmp_path, part):
    everything = accepted(write(tmp_path, {**CRASHING, "a/m.py": MODEL, "b/m.py": MODEL}))
    before = (tmp_path / FILE).read_text()
    assert accepted(tmp_path, *part) == everything == [("a/m.py", "TL101"), ("b/m.py", "TL101"), ("train.py", "TL102")]
    assert (tmp_path / FILE).read_text() == before


def test_writing_for_a_part_renews_only_that_part(tmp_path):
    accepted(write(tmp_path, {**SETTING, "a/m.py": MODEL, "b/m.py": MODEL}))
    write(tmp_path, {"a/m.py": "", "b/m.py": "", "a/new.py": MODEL, "b/new.py": MODEL})
    assert accepted(tmp_path, "a") == [("a/new.py", "TL101"), ("b/m.py", "TL101")]
    assert accepted(tmp_path) == [("a/new.py", "TL101"), ("b/new.py", "TL101")]


@pytest.mark.parametrize("part", [["train.py"], ["--exclude", "*.sh"]])
def test_entry_stays_when_only_its_launch_was_left_out(tmp_path, part):
    accepted(write(tmp_path, CRASHING))
    assert ("train.py", "TL102") in accepted(tmp_path, *part)
    assert check(tmp_path).status == 0


def test_entry_of_a_file_that_was_not_read_stays(tmp_path):
    accepted(write(tmp_path, {**SETTING, "vendor/m.py": MODEL}))
    assert accepted(write(tmp_path, {".gitignore": "vendor\n"})) == [("vendor/m.py", "TL101")]


def test_writing_from_a_subfolder_of_an_unmarked_project_loses_nothing(tmp_path):
    accepted(write(tmp_path, {"a/m.py": MODEL, "b/m.py": MODEL}))
    assert run(tmp_path / "a", "check", "--write-baseline", "--baseline", f"../{FILE}").status == 0
    assert check(tmp_path, "--baseline", FILE).codes == []


def test_settings_and_baseline_named_through_a_link(tmp_path):
    root, link = write(tmp_path / "project", {**SETTING, "a/m.py": MODEL}), tmp_path / "link"
    link.symlink_to(root)
    assert accepted(root, "--baseline", link / FILE) == [("a/m.py", "TL101")]
    assert check(root, "--config", link / "trainlint.toml").codes == []


def test_writing_for_one_launch_accepts_no_other(tmp_path):
    accepted(write(tmp_path, CRASHING))
    accepted(write(tmp_path, {"one.sh": LAUNCH, "two.sh": LAUNCH}), "one.sh")
    assert check(tmp_path).status == 1
    (tmp_path / "two.sh").unlink()
    assert check(tmp_path).status == 0


@pytest.mark.parametrize(
    "content", [LAUNCH, '{"version": 2, "findings": []}', '{"version": 1, "findings": [], "runs": []}']
)
def test_no_other_kind_of_file_is_overwritten(tmp_path, content):
    result = run(write(tmp_path, {"m.py": MODEL, FILE: content}), "check", "--write-baseline")
    assert (result.status, "not overwritten" in result.err, (tmp_path / FILE).read_text()) == (2, True, content)


def test_failed_write_leaves_the_old_baseline(tmp_path):
    accepted(write(tmp_path, {"m.py": MODEL}))
    before = (tmp_path / FILE).read_text()
    done = subprocess.run(
        [sys.executable, "-B", "-m", "trainlint", "check", "--write-baseline", "--no-cache"],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)),
    )
    assert (done.returncode, (tmp_path / FILE).read_text()) == (2, before)


@pytest.mark.parametrize(("settings", "told"), [({}, True), (SETTING, False)])
def test_writing_tells_of_the_setting(tmp_path, settings, told):
    result = run(write(tmp_path, {"m.py": MODEL, **settings}), "check", "--write-baseline")
    assert (f'`baseline = "{FILE}"`' in result.err) is told


@pytest.mark.parametrize(
    ("change", "new"),
    [
        ({"new.sh": LAUNCH}, ("new.sh", 1)),
        ({"train.sh": f"{LAUNCH} --seed 1\n{LAUNCH}\n"}, ("train.sh", 1)),
        ({"train.sh": f"{LAUNCH}\n{LAUNCH}\n"}, ("train.sh", 2)),
        ({"train.sh": "# Moved.\n\n" + LAUNCH.replace(" --", " \\\n  --")}, None),
        ({"all.sh": "bash train.sh\n"}, None),
    ],
)
def test_error_is_accepted_only_for_the_launches_that_had_it(tmp_path, change, new):
    accepted(write(tmp_path, CRASHING))
    result = check(write(tmp_path, change))
    cited = [(place["path"], place["line"]) for finding in result.json["findings"] for place in finding["related"]]
    assert (result.status, result.json["baselined"], new in cited) == ((1, 0, True) if new else (0, 1, False))


def test_longer_sweep_is_a_new_launch(tmp_path):
    sweep = {**CRASHING, "train.sh": f"for seed in 1 2; do {LAUNCH} --seed $seed; done\n"}
    accepted(write(tmp_path, sweep))
    assert check(tmp_path).status == 0
    assert check(write(tmp_path, edited(sweep, "train.sh", "1 2", "1 2 3"))).status == 1


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--", "bash", "train.sh"], 1),
        (["--", *LAUNCH.split()], 1),
        (["train.sh"], 0),
        (["train.py", "ds_config.json"], 0),
    ],
)
def test_error_is_never_accepted_for_a_command(tmp_path, arguments, status):
    parsing = "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
    accepted(
        write(
            tmp_path, edited(CRASHING, "train.py", parsing, 'args = TrainingArguments("o", deepspeed="ds_config.json")')
        )
    )
    result = check(tmp_path, *arguments)
    assert (result.status, result.json["baselined"]) == (status, 1 - status)


def test_declared_run_is_accepted(tmp_path):
    settings = f'{SETTING["trainlint.toml"]}[[runs]]\ncommand = "{LAUNCH}"\n'
    accepted(write(tmp_path, {**CRASHING, "train.sh": "", "trainlint.toml": settings}))
    assert check(tmp_path).json["baselined"] == 1


def test_released_baseline_hides_what_it_hid(tmp_path):
    """Written by the first release, for lines in UTF-8, GBK and latin-1, and for a finding that has no line."""
    root = shutil.copytree(FIXTURES / "released-baseline", tmp_path / "project")
    entries = json.loads((root / FILE).read_text())["findings"]
    result = check(root)
    assert (result.codes, result.json["baselined"]) == ([], len(entries))
    assert check(root, "--", "bash", "train.sh").codes == ["TL102"]
    gbk = (root / "gbk.py").read_bytes()
    assert check(write(root, {"gbk.py": gbk + gbk})).codes == ["TL101"]
