"""What is reported of a script whose evaluation ends before it trains."""

import pytest

import trainlint
from support.projects import write

LOADS = "import sys, transformers as t\nmodel = t.AutoModel.from_pretrained('gpt2')\n"


def test_a_script_with_no_launch_that_uses_up_the_steps_is_not_dropped_in_silence(tmp_path):
    calls = "".join(f"def f{n}():\n    " + "; ".join([f"f{n + 1}()"] * 8) + "\n" for n in range(8))
    script = f"{LOADS}{calls}def f8(): pass\nf0()\nt.Trainer(model).train()\n"
    report = trainlint.check([str(write(tmp_path, {"train.py": script}))])
    assert len(report.runs) == 1
    assert [problem.reason for problem in report.unchecked] == ["evaluation stopped at its limit of 400,000 steps"]


@pytest.mark.parametrize(
    ("end", "stops_early"),
    [("sys.exit(main())", False), ("raise SystemExit(main())", False), ("main()\nsys.exit(2)", True)],
)
def test_exiting_with_the_result_of_main_is_no_early_stop(tmp_path, end, stops_early):
    files = {"score.py": f"{LOADS}def main():\n    return 0\n{end}\n", "run.sh": "torchrun score.py\n"}
    report = trainlint.check([str(write(tmp_path, files))])
    assert any("stops here" in problem.reason for problem in report.unchecked) is stops_early
