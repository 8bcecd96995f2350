"""Lints public repositories with two builds of trainlint, and prints the findings that appeared or went."""

import argparse
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SEVERITIES = ("error", "warning", "note")
INTERNAL = "internal-error"
TIME_LIMIT = 900
# The revision's source roots come before the installed ones, and the linted folder is never on the path.
RUN_REVISION = "import sys; sys.path[:0] = sys.argv.pop(1), sys.argv.pop(1); import trainlint.__main__"


class Failure(Exception):
    pass


class Build(NamedTuple):
    command: list[str]
    cache_key: str | None


class Finding(NamedTuple):
    severity: str
    place: str
    code: str
    message: str


def run(*command: str | Path, statuses: tuple[int, ...] = (0,), cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=TIME_LIMIT, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(error) from None
    if done.returncode not in statuses or (done.returncode and not done.stdout):
        raise Failure(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def check_out(source: str, commit: str, folder: Path) -> Path:
    """The folder appears only once it is whole."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            partial = Path(temporary, "checkout")
            run("git", "init", "--quiet", partial)
            run("git", "fetch", "--quiet", "--depth=1", "--", source, commit, cwd=partial)
            run("git", "checkout", "--quiet", "FETCH_HEAD", cwd=partial)
            partial.rename(folder)
    return folder


def find_build(name: str, options: argparse.Namespace) -> Build:
    try:
        commit = run("git", "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}", cwd=ROOT).strip()
    except Failure:
        program, *arguments = shlex.split(name) or [""]
        if not (found := shutil.which(program)):
            raise Failure(f"{name!r} is neither a revision of this repository nor a command") from None
        command = [str(Path(found).absolute()), *arguments]
        return Build(command, hashlib.sha256(repr(command).encode()).hexdigest() if options.cache_commands else None)
    source = check_out(str(ROOT), commit, options.cache / "builds" / commit)
    return Build([sys.executable, "-I", "-c", RUN_REVISION, str(source / "analyzer"), str(source / "rules")], commit)


def repositories(options: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    for number, line in enumerate(options.list.read_text(encoding="utf-8-sig").splitlines(), 1):
        match line.partition("#")[0].split():
            case [url, commit]:
                name = "+".join(url.removesuffix(".git").split("/")[-2:])
                if not options.only or any(word.lower() in name.lower() for word in options.only):
                    yield name, url, commit
            case [_, *_]:
                raise Failure(f"{options.list}:{number}: expected a URL and a commit")


def find_checkout(name: str, url: str, commit: str, options: argparse.Namespace) -> Path:
    if not options.checkouts:
        return check_out(url, commit, options.cache / "repositories" / commit / name)
    if run("git", "-C", options.checkouts / name, "rev-parse", "HEAD").strip() != commit:
        raise Failure(f"{options.checkouts / name} is not at {commit}")
    return options.checkouts / name


def lint(build: Build, checkout: Path, commit: str, cache: Path) -> set[Finding]:
    saved = cache / "results" / build.cache_key / f"{checkout.name}-{commit}.json" if build.cache_key else None
    if saved and saved.exists():
        text = saved.read_text(encoding="utf-8")
    else:
        text = run(*build.command, "check", "--no-cache", "--output-format=json", statuses=(0, 1, 2), cwd=checkout)
    try:
        report = json.loads(text)
    except ValueError:
        raise Failure(f"{build.command[0]} printed no JSON report") from None
    if saved:
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(text, encoding="utf-8")
    found = {Finding(f["severity"], f"{f['path']}:{f['line']}", f["code"], f["message"]) for f in report["findings"]}
    return found | {Finding("error", "", INTERNAL, message) for message in report["internal_errors"]}


def differences(old: set[Finding], new: set[Finding]) -> Iterator[tuple[str, Finding]]:
    """Each with `+` if it appeared, `-` if it went, or `~` if only its words changed."""
    gone = sorted(old - new)
    for finding in sorted(new - old):
        if before := next((other for other in gone if other._replace(message=finding.message) == finding), None):
            gone.remove(before)
        yield "~" if before else "+", finding
    yield from (("-", finding) for finding in gone)


def compare(options: argparse.Namespace) -> int:
    builds = [find_build(name, options) for name in (options.old, options.new)]
    if not (chosen := list(repositories(options))):
        raise Failure("no repository was chosen")
    changes, failures = [], []
    for name, url, commit in chosen:
        print(f"linting {name}", file=sys.stderr)
        try:
            checkout = find_checkout(name, url, commit, options)
            old, new = (lint(build, checkout, commit, options.cache) for build in builds)
            changes += [(sign, name, finding) for sign, finding in differences(old, new)]
            if crashes := sorted(finding.message for finding in new if finding.code == INTERNAL):
                raise Failure("; ".join(crashes))
        except Failure as failure:
            failures.append(f"failed: {name}: {failure}")
    changes.sort(key=lambda change: (SEVERITIES.index(change[2].severity), change))
    for sign, name, finding in changes:
        print(f"{sign} {finding.severity} {finding.code} {name}/{finding.place} {finding.message}")
    appeared, went, reworded = (sum(change[0] == sign for change in changes) for sign in "+-~")
    compared = f"Compared {len(chosen) - len(failures)} of {len(chosen)} repositories"
    print(*failures, f"{compared}: {appeared} appeared, {went} went, {reworded} reworded.", sep="\n")
    return 2 if failures else int(any(sign == "+" and finding.severity == "error" for sign, _, finding in changes))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("old", "new"):
        parser.add_argument(name, help="a revision of this repository, or a command that starts trainlint")
    parser.add_argument("--list", type=Path, default=ROOT / "scripts" / "repositories.txt", help="URLs and commits")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="only the repositories with one of these in the name")
    parser.add_argument("--checkouts", type=Path, metavar="FOLDER", help="lint FOLDER/OWNER+NAME, and clone nothing")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", default=Path.home() / ".cache" / "trainlint-compare")
    parser.add_argument("--cache-commands", action="store_true", help="keep a command's results too")
    options = parser.parse_args(arguments)
    options.cache = options.cache.absolute()
    try:
        return compare(options)
    except (Failure, OSError) as failure:
        parser.error(str(failure))


if __name__ == "__main__":
    sys.exit(main())
