"""Which exceptions are held against the job."""

import pytest

from trainlint.model import Version, Versions
from trainlint.runtime.dry_run import blame
from trainlint.runtime.dry_run.attempt import Attempt
from trainlint.runtime.dry_run.inside.job import Job

EVENTS = [
    {"kind": "device", "name": "cpu", "versions": {"transformers": "4.57.6"}},
    {"kind": "shrunk", "what": "model", "real": [32, 4096, 11008], "names": ["hidden_size", "num_attention_heads"]},
    {"kind": "shrunk", "what": "evaluation", "real": [1250, 10000], "names": []},
]


def doubt(error, source="work()", earlier=None, pin="4.57.6", **facts):
    def crash(text):
        frames = [["/project/train.py", 9, "main", source, True]]
        event = {"kind": "failure", "error": text, "frames": frames, "excuse": None, "unset": False, "steps": 4}
        job = Job("/project", ranks=2, real_ranks=8)
        return blame.Crash(Attempt(job, [*EVENTS, event | {"generated": False} | facts]))

    pins = Versions({"transformers": Version.exactly("transformers", pin)})
    return blame.of_this_machine(crash(error), pins) or blame.of_the_shrinking(crash(error), crash(earlier or error))


PRODUCT = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (6x{} and {}x2)"


@pytest.mark.parametrize(
    ("error", "facts", "reason"),
    [
        ("ModuleNotFoundError: No module named 'rouge'", {}, "package"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/a.json'", {"source": "open(a)"}, "file"),
        ("AssertionError: Torch not compiled with CUDA enabled", {}, "GPU"),
        ("AssertionError", {"source": "assert world_size == 8"}, "ranks"),
        ("AssertionError", {"source": "assert config.hidden_size > 999", "steps": 0}, "setting"),
        ("AssertionError", {"source": "assert accuracy > 0.9"}, "results"),
        ("TypeError: f() got an unexpected keyword argument 'x'", {"pin": "4.31.0"}, "4.31.0"),
        (PRODUCT.format(256, 4096), {"earlier": PRODUCT.format(96, 4096)}, "width"),
        (PRODUCT.format(512, 8192), {"earlier": PRODUCT.format(192, 8192)}, "width"),
        ("ValueError: inconsistent numbers of samples: [10000, 800]", {}, "cut short"),
        ("UnboundLocalError: cannot access local variable 'best'", {"unset": True}, "results"),
        ("KeyError: 'answer'", {"generated": True}, "generates"),
    ],
)
def test_what_the_rehearsal_may_have_caused(error, facts, reason):
    assert reason in doubt(error, **facts)


@pytest.mark.parametrize(
    ("error", "facts"),
    [
        ("TypeError: Object of type set is not JSON serializable", {}),
        ("TypeError: f() got an unexpected keyword argument 'x'", {}),
        ("NameError: name 'modle' is not defined", {}),
        ("KeyError: 'eval_f1'", {}),
        (PRODUCT.format(256, 768), {"earlier": PRODUCT.format(96, 768)}),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'logs/a.json'", {"source": "open(a, 'w')"}),
        ("CheckpointError: saved: {'shape': [256], 'device': device(type='cpu')}", {}),
    ],
)
def test_what_is_the_jobs_own(error, facts):
    assert doubt(error, **facts) is None
