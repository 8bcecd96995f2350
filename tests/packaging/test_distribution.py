import runpy
import subprocess
import sys
import zipfile

import trainlint
from support.command_line import MODEL, REPOSITORY
from support.projects import write


def test_wheel_holds_every_source_and_data_file(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    expected = {
        path.relative_to(root).as_posix()
        for root in (REPOSITORY / "analyzer", REPOSITORY / "rules")
        for path in root.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert packed == expected


def test_what_a_training_job_imports_needs_only_the_standard_library():
    code = """
import sys
before = set(sys.modules)
import trainlint, trainlint.registry
assert trainlint.registry.load_rules() and not trainlint.registry.load_errors()
print(*sorted({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    done = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert done.stdout.split() == ["trainlint", "trainlint_rules"]


def test_public_api(tmp_path):
    report = trainlint.check(write(tmp_path, {"m.py": MODEL}))
    assert [(finding.code, finding.span.line) for finding in report.findings] == [("TL101", 5)]
    assert (report.exit_status(), report.exit_status("warning")) == (0, 1)


def test_rule_reference_is_up_to_date():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "rule_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run `python scripts/rule_reference.py`"
