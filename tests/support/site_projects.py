"""Scans small projects that exist only in memory."""

from dataclasses import replace
from textwrap import dedent

from trainlint.model import Versions
from trainlint.sites import may_have_sites
from trainlint.sources.workspace import Workspace
from trainlint.stacks import examine_file

ROOT = "/project"
MAIN = f"{ROOT}/model.py"


def scan(code, versions=None, **modules):
    """The sites of `code`. Each keyword is a module beside it."""
    files = {f"{ROOT}/{name}.py": dedent(text).encode() for name, text in {"model": code, **modules}.items()}
    file = replace(examine_file(MAIN, Workspace(files), ROOT), versions=versions or Versions())
    if file.checkpoints or file.flash_calls or file.enable_calls:
        assert may_have_sites(files[MAIN]), "the test on bytes would have skipped this file"
    return file
