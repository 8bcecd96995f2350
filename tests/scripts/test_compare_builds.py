import shlex
import shutil
import sys

import pytest

import compare_builds
from compare_builds import Finding, differences, main, run
from support.projects import write

REPORTER = """
import json, sys
print(json.dumps({{"internal_errors": {errors}, "findings": [
    dict(severity=severity, code=code, path="train.py", line=1, message=open("train.py").read())
    for severity, code in {findings}
]}}))
sys.exit(1)
"""


def reporter(*findings, errors=()):
    return REPORTER.format(findings=list(findings), errors=list(errors))


def commit(folder, files):
    write(folder, files)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message=test", cwd=folder)
    return run("git", "rev-parse", "HEAD", cwd=folder).strip()


@pytest.fixture
def compare(tmp_path, capsys):
    """Compares two builds on a repository that has moved on since its listed commit."""
    project = tmp_path / "owner" / "name"
    listed = commit(project, {"train.py": "listed", "json.py": "raise SystemExit('the project was imported')"})
    commit(project, {"train.py": "later"})
    write(tmp_path, {"list.txt": f"# A comment\n\n{project} {listed}\n"})

    def compare(*arguments):
        status = main([*arguments, "--list", str(tmp_path / "list.txt"), "--cache", str(tmp_path / "cache")])
        return status, capsys.readouterr().out.splitlines()

    return compare


def command(source):
    return shlex.join([sys.executable, "-I", "-c", source])


def test_two_revisions(compare, tmp_path, monkeypatch):
    monkeypatch.setattr(compare_builds, "ROOT", tmp_path / "trainlint")
    package = {"analyzer/trainlint/__init__.py": ""}
    for findings in ([("warning", "TL1"), ("note", "TL2")], [("note", "TL2"), ("note", "TL3"), ("error", "TL4")]):
        commit(compare_builds.ROOT, package | {"analyzer/trainlint/__main__.py": reporter(*findings)})
    expected = [
        "+ error TL4 owner+name/train.py:1 listed",
        "- warning TL1 owner+name/train.py:1 listed",
        "+ note TL3 owner+name/train.py:1 listed",
        "Compared 1 of 1 repositories: 2 appeared, 1 went, 0 reworded.",
    ]
    assert compare("HEAD~", "HEAD") == (1, expected)

    # Both results are cached, so nothing is linted again.
    (script,) = tmp_path.glob("cache/repositories/*/*/train.py")
    script.write_text("changed")
    assert compare("HEAD~", "HEAD") == (1, expected)
    assert compare("HEAD", "HEAD~")[0] == 0


def test_the_real_command(compare):
    status, lines = compare(command(reporter(("error", "TL4"))), shlex.join([sys.executable, "-I", "-m", "trainlint"]))
    assert (status, lines[0]) == (0, "- error TL4 owner+name/train.py:1 listed")


@pytest.mark.parametrize("source", [reporter(errors=["a rule failed"]), "print('words')", "raise SystemExit(2)"])
def test_a_build_that_fails_is_no_clean_comparison(compare, source):
    status, lines = compare(command(reporter()), command(source))
    assert (status, lines[-2].startswith("failed: owner+name: ")) == (2, True)


def test_a_given_checkout_must_be_at_the_listed_commit(compare, tmp_path):
    checkout = shutil.copytree(tmp_path / "owner" / "name", tmp_path / "given" / "owner+name")
    arguments = command(reporter()), command(reporter()), "--checkouts", str(checkout.parent)
    assert compare(*arguments)[0] == 2
    run("git", "checkout", "--quiet", "HEAD~", cwd=checkout)
    assert compare(*arguments)[0] == 0


def test_new_words_are_no_new_finding():
    old, new, other = (Finding("error", "train.py:1", "TL1", words) for words in "abc")
    assert list(differences({old}, {new, other})) == [("~", new), ("+", other)]
