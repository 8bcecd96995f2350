from dataclasses import replace

import pytest

from support.site_projects import MAIN, scan
from trainlint.editing import edited_contents, text_edits
from trainlint.model import (
    Checkpointing,
    CheckpointUse,
    Fact,
    FlashUse,
    Model,
    Reason,
    Run,
    SourceFile,
    Span,
    Version,
    Versions,
)
from trainlint.sources.workspace import Workspace
from trainlint_rules.checkpointing.checkpoint_missing_reentrant import CheckpointMissingReentrant
from trainlint_rules.precision.flash_attn_unguarded_dtype import FlashAttnUnguardedDtype

CHECKPOINT = "from torch.utils.checkpoint import checkpoint, checkpoint_sequential\n"
FLASH = "from flash_attn import flash_attn_func, flash_attn_qkvpacked_func\ndef attend(q, k, v):\n    return "


def tl101(code, *runs, versions=None):
    return list(CheckpointMissingReentrant().check_file(scan(CHECKPOINT + code, versions), runs))


def tl201(code, *runs):
    return list(FlashAttnUnguardedDtype().check_file(scan(code), runs))


def pinned(library, version):
    return Versions({library: Version.exactly(library, version)})


def applied(code, remedy):
    workspace = Workspace({MAIN: code.encode()})
    return edited_contents(text_edits(remedy.changes, workspace), workspace)[MAIN].decode()


@pytest.mark.parametrize(
    ("code", "torch", "severities"),
    [
        ("checkpoint(f, x, use_reentrant=True)", "2.1.0", []),
        ("checkpoint(f, x, **options)", "2.1.0", []),
        ("checkpoint(f, x)", "1.10.2", []),
        ("checkpoint_sequential(f, 2, x)", "1.13.1", []),
        ("checkpoint(f, x)", "1.11.0", ["warning"]),
        ("checkpoint_sequential(f, 2, x)", "2.0.0", ["warning"]),
        ("checkpoint(f) if torch.__version__ < '1.11' else checkpoint(f, use_reentrant=False)", "2.1.0", ["note"]),
    ],
)
def test_tl101_severity(code, torch, severities):
    assert [finding.severity for finding in tl101(code, versions=pinned("torch", torch))] == severities


@pytest.mark.parametrize(
    ("code", "fixed", "safe"),
    [
        ("checkpoint(f, x)", "checkpoint(f, x, use_reentrant=True)", True),
        ("checkpoint(f, **{'use_reentrant': None})", "checkpoint(f, **{'use_reentrant': True})", True),
        ("checkpoint(f, x, mask=m)", "checkpoint(f, x, mask=m, use_reentrant=False)", False),
    ],
)
def test_tl101_remedy(code, fixed, safe):
    (finding,) = tl101(code)
    (remedy,) = finding.remedies
    assert finding.span == Span(MAIN, 2, 1, 2, 11)
    assert (applied(CHECKPOINT + code, remedy), remedy.safe) == (CHECKPOINT + fixed, safe)


def test_tl101_advice_follows_the_run():
    code = "checkpoint(f, x)"
    zero3 = Run(sharding=Fact.of("zero3"), model=Model(frozen=Fact.of(True)))
    starved = Checkpointing(uses=(CheckpointUse("call", Span(MAIN, 2, 1, 2, 17), starved=Fact.of(True)),))
    assert "False crashes" in tl101(code, zero3)[0].help
    assert "torch recommends" in tl101(code, replace(zero3, versions=pinned("deepspeed", "0.19.3")))[0].help
    assert tl101(code, Run(checkpointing=starved))[0].help.startswith("pass `use_reentrant=False`")
    assert tl101(code, replace(zero3, checkpointing=starved))[0].help.startswith("neither mode works")


def test_tl101_reports_once_a_call_that_a_run_resolves():
    span = Span(MAIN, 2, 1, 2, 17)
    use = CheckpointUse("call", span, reentrant=Fact.of(True, Reason("use_reentrant is not given", span)))
    run = Run(checkpointing=Checkpointing(uses=(use,)))
    assert [finding.span for finding in CheckpointMissingReentrant().check_file(SourceFile(MAIN), [run, run])] == [span]
    assert len(tl101("checkpoint(f, x)", run)) == 1


def test_tl201_is_a_note_only_where_every_run_avoids_the_call():
    code = FLASH + "flash_attn_func(q, k, v)"
    avoiding = Run(complete=True)
    reaching = replace(avoiding, flash_calls=(FlashUse(scan(code).flash_calls[0].span, Fact.maybe(True, ""), Fact()),))
    cases = [[], [avoiding], [Run()], [avoiding, reaching]]
    assert [tl201(code, *runs)[0].severity for runs in cases] == ["warning", "note", "warning", "warning"]


@pytest.mark.parametrize(
    ("call", "precision", "expected"),
    [
        ("flash_attn_func(q, k, v)", "fp16", "flash_attn_func(q.half(), k.half(), v.half())"),
        ("flash_attn_func(q, k, v)", None, "    q, k, v = (t.bfloat16() if t.element_size() > 2 else t for t in (q,"),
        ("flash_attn_qkvpacked_func(qkv=q)", None, "    q = q.bfloat16() if q.element_size() > 2 else q\n"),
        ("flash_attn_qkvpacked_func(q * 2)", None, "((q * 2).bfloat16() if (q * 2).element_size() > 2 else (q * 2))"),
        ("flash_attn_func(*q)", "bf16", "(*(t.bfloat16() for t in q))"),
    ],
)
def test_tl201_remedy_is_a_guard(call, precision, expected):
    (finding,) = tl201(FLASH + call, *([Run(precision=Fact.of(precision))] if precision else []))
    (remedy,) = finding.remedies
    fixed = applied(FLASH + call, remedy)
    assert expected in fixed
    assert not remedy.safe
    assert tl201(fixed) == []
