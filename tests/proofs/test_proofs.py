"""Each error is proved: the broken project really fails, its twin really trains, and `check` agrees with both."""

import re
import subprocess
import sys

import pytest

import trainlint
from support import projects, real_runs
from support.proof_table import PROOFS
from trainlint.registry import load_rules

RULES = {rule.code: rule for rule in load_rules()}


def each(proofs):
    return pytest.mark.parametrize("proof", proofs, ids=lambda proof: proof.name)


def shows(rule, log):
    text = " ".join(log.split())
    return any(re.search(sign.pattern, text) and re.search(sign.detail, text) for sign in rule.signatures)


def errors(root, files):
    findings = trainlint.check(projects.write(root, files)).findings
    return {finding.code for finding in findings if finding.severity == "error"}


@pytest.mark.stack
@each(PROOFS)
def test_the_broken_project_fails_with_the_rules_signature(proof, tmp_path):
    outcome = real_runs.run(projects.write(tmp_path, proof.broken))
    if proof.silent:
        assert not outcome.errors and outcome.untrained, outcome.log
    else:
        assert outcome.errors, outcome.log
    if proof.raises:
        assert proof.raises in outcome.log, outcome.log
    elif RULES[proof.code].signatures or not proof.silent:
        assert shows(RULES[proof.code], outcome.log), outcome.log
    look_alikes = {"TL102", "TL104", "TL109"} - {proof.code}
    assert not [code for code in look_alikes if shows(RULES[code], outcome.log)]


@pytest.mark.stack
@each(PROOFS)
def test_the_fixed_project_trains(proof, tmp_path):
    outcome = real_runs.run(projects.write(tmp_path, proof.fixed))
    assert outcome.trains, outcome.log


@each(PROOFS)
def test_check_agrees(proof, tmp_path):
    assert errors(tmp_path / "broken", proof.broken) == {proof.code}
    assert errors(tmp_path / "fixed", proof.fixed) == set()


@pytest.mark.stack
@each([proof for proof in PROOFS if proof.has_fix])
def test_the_automatic_fix_trains(proof, tmp_path):
    projects.write(tmp_path, proof.broken)
    before = projects.read(tmp_path)
    command = [sys.executable, "-m", "trainlint", "check", "--no-cache", "--fix", "--unsafe-fixes"]
    fixing = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert fixing.returncode == 0, fixing.stdout + fixing.stderr
    assert projects.read(tmp_path) != before
    outcome = real_runs.run(tmp_path)
    assert outcome.trains, outcome.log


@pytest.mark.parametrize("code", sorted({proof.code for proof in PROOFS}))
def test_a_proved_rule_says_that_it_was_run(code):
    assert RULES[code].evidence == "cpu"
