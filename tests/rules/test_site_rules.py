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
    remedy = finding.remedies[0]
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
    runs = (zero3, Run(checkpointing=starved))
    assert [[fix.changes[0].value for fix in tl101(code, run)[0].remedies] for run in runs] == [
        [True, False],
        [False, True],
    ]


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
    "code",
    [
        FLASH + "flash_attn_func(q, k, v) if fast else sdpa(q, k, v)",
        FLASH + "[flash_attn_func(one, k, v) for one in q]",
        FLASH + "flash_attn_func(*q)",
        FLASH + "flash_attn_func(q, k, v, 0.0, None, True, True)",
        FLASH.replace("return", "try:\n        return")
        + "flash_attn_func(q, k, v)\n    except Exception:\n        pass",
        FLASH + "flash_attn_func(q, k, v, **options)",
        FLASH + "flash_attn_func(q, k, v, return_attn_probs=True)",
        FLASH.replace("from flash_attn", "from flash_attn_interface") + "flash_attn_func(q, k, v)",
        FLASH.replace("return", "ctx.save_for_backward(q, k, v)\n    return") + "flash_attn_func(q, k, v)",
        FLASH.replace("qkvpacked_func", "with_kvcache") + "flash_attn_with_kvcache(q, k, v)",
        FLASH + "flash_attn_func(q, k, v)\nif not GPU:\n    from torch.nn.functional import sdpa as flash_attn_func",
    ],
)
def test_tl201_has_no_fix_where_a_cast_could_do_harm(code):
    (finding,) = tl201(code)
    assert finding.remedies == ()
