"""Launches that cannot start, with real bash as the judge, and look-alikes that can."""

import pytest

from support.shell_project import bash_arguments, find, launch_of, needs_bash, text_at
from trainlint.launch.makers import has_maker
from trainlint.model import Cause, Run
from trainlint.sources.workspace import Workspace
from trainlint_rules.launch.script_not_found import ScriptNotFound
from trainlint_rules.launch.unreadable_file import UnreadableFile

RUN = "python train.py --config ds.json"


def findings(found):
    runs = [Run(launch.span, launch) for launch in found.launches]
    return [finding for run in runs for rule in (UnreadableFile, ScriptNotFound) for finding in rule().check_run(run)]


@needs_bash
@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"if true; then\n{RUN}\n", "`if` has no `fi`"),
        (f"if true; then # see <notes>\n{RUN}\n", "`if` has no `fi`"),
        (f"for a in 1\n{RUN}\ndone\n", "`for` has no `do`"),
        (f"for a in 1; do\nif true; then\n{RUN}\ndone\n", "`if` has no `fi`"),
        (f"if true; then\n# off\nfi\n{RUN}\n", "no command follows this `then`"),
        (f"if a; then b; else c; elif d; then e; fi\n{RUN}\n", "`elif` is out of place"),
        (f"case a\na) {RUN};; esac\n", "`case` has no `in`"),
        (f"case a in a) {RUN};;\n", "`case` has no `esac`"),
        (f"case a in a) {RUN}\nb) c;; esac\n", "`)` is out of place"),
        (f"{RUN} &&\n", "no command follows this `&&`"),
        (f"{RUN}; fi\n", "`fi` belongs to no statement"),
        (f"echo a\n  | cat\n{RUN}\n", "no command comes before this `|`"),
        (f"echo (a)\n{RUN}\n", "`(` needs quotes"),
        (f'echo "a\n{RUN}\n', 'no " closes this'),
        (f"{RUN} --name 'a\n", "' is never closed"),
        (f"main() {{\n{RUN}\nmain\n", "`{` has no `}`"),
        (f"if true; then\r\n{RUN} # a\r\nfi\r\n", "lines end in CRLF"),
        (f"{RUN}\r\n", "`ds.json` with the carriage return"),
        ('C="ds.json"\r\npython train.py --config $C # a\r\n', "`ds.json` with the carriage return"),
        (f"#!/bin/bash\r{RUN}\r", "CR alone"),
        (f"\ufeff{RUN}\n", "byte order mark"),
        (f"#!/bin/bash\n{RUN}\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_bash_does_not_start_it(tmp_path, script, words):
    (finding,) = findings(find(tmp_path, script))
    assert finding.severity == "error"
    assert words in finding.message
    assert ["--config", "ds.json"] not in bash_arguments(tmp_path)


@needs_bash
@pytest.mark.parametrize(
    "script",
    [
        f"{RUN}\nfi\n",
        f"{RUN}\nexit\nnotes (to self):\n{RUN} --other\n",
        f"if [[ a ]] then {RUN}; fi",
        f"if ((1)) then {RUN}; fi",
        f"time {{ {RUN}; }}",
        f"time ({RUN})",
        f"for a in 1; {{ {RUN}; }}",
        f"set -- a; for a in; do {RUN} --other; done; {RUN}",
        f"case done in a) ;; done) {RUN};; esac",
        f"function f ({RUN}); f",
        f"set -- a; for a do {RUN}; done",
        f"case done\nin\n(a) ;; b|d*) {RUN};; esac",
        f"function f()\n{{\n{RUN}\n}}\nf",
        f"# a\r\n{RUN} # b\r\n",
        f"\ufeff#!/bin/bash\n{RUN}\n",
    ],
)
def test_bash_starts_it(tmp_path, script):
    found = find(tmp_path, script)
    assert (len(found.launches), findings(found)) == (1, [])
    assert bash_arguments(tmp_path) == [["--config", "ds.json"]]


@pytest.mark.parametrize(
    "script",
    [
        f"#!/bin/zsh\nfor a (1 2) {RUN}\n",
        f"if {{% if x %}} a\n{RUN}\n",
        f"M=<the user's model>\n{RUN}\n",
        f"eval 'if a; then {RUN}'",
        "if a; then\npython convert.py\n",
    ],
)
def test_a_doubtful_syntax_error_is_not_checked(tmp_path, script):
    found = find(tmp_path, script)
    assert (findings(found), len(found.problems)) == ([], 1)


def test_flags_after_a_syntax_error_are_unknown(tmp_path):
    (launch,) = find(tmp_path, "if a; then F=--bf16; else F+=' --fp16'\npython train.py $F\n").launches
    assert [word.text for word in launch.arguments] == [None]


@pytest.mark.parametrize(
    ("script", "severities"),
    [
        ("python train.py --epochs 3\r\n", []),
        ("#SBATCH --nodes=1\r\n# a \\\r\npython train.py --epochs 3\r\n", ["error"]),
        ("python train.py --model gpt2\r\n", ["warning"]),
        ("#!/bin/bash\r\n#SBATCH --nodes=1\r\npython train.py --epochs 3\r\n", ["error"]),
    ],
)
def test_crlf_elsewhere(tmp_path, script, severities):
    assert [finding.severity for finding in findings(find(tmp_path, script))] == severities


def test_make_drops_carriage_returns(tmp_path):
    assert launch_of(tmp_path, f"all:\r\n\t{RUN}\r\n", name="Makefile").obstacles == ()


@pytest.mark.parametrize(
    ("script", "severity", "named", "advice"),
    [
        ("torchrun trian.py", "error", "trian.py", "`train.py`"),
        ("# wget trian.py\npython trian.py", "error", "trian.py", "`train.py`"),
        ("deepspeed old/src/fit.py", None, None, None),
        ("deepspeed app/src/fitt.py", "error", "app/src/fitt.py", "`app/src/fit.py`"),
        ("torchrun -m old.src.fit", "warning", "old.src.fit", "`app.src.fit`"),
        ("torchrun -m app.src.fitt", "warning", "app.src.fitt", "`app.src.fit`"),
    ],
)
def test_a_missing_script(tmp_path, script, severity, named, advice):
    found = findings(find(tmp_path, script, {"app/__init__.py": "", "app/src/fit.py": ""}))
    expected = [(severity, named, f"did you mean {advice}?")] if severity else []
    assert [(finding.severity, text_at(finding.span), finding.help) for finding in found] == expected


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("torchrun fit.py", {"src/fit.py": ""}),
        ("torchrun fit.py", {".gitignore": "fit.py"}),
        ("torchrun ../fit.py", {}),
        ("torchrun /cluster/fit.py", {}),
        ("python /cluster/fit.py --deepspeed ds.json", {}),
        ("torchrun your_script.py", {}),
        ("cd $WORK; torchrun fit.py", {}),
        ("source /cluster/setup.sh; torchrun fit.py", {}),
        ("wget https://example.org/fit.py; torchrun fit.py", {}),
        ("tar xf code.tar; torchrun fit.py", {}),
        ("cp /cluster/code/* .; torchrun fit.py", {}),
        ("jupyter nbconvert --to script fit.ipynb; torchrun fit.py", {}),
        ("python make.py; torchrun fit.py", {"make.py": "open('fit.py', 'w').write('')"}),
        ("echo > fit.py; torchrun fit.py", {}),
        ("if [ -f fit.py ]; then torchrun fit.py; fi", {}),
        ("srun --container-image x torchrun fit.py", {}),
        ("#SBATCH --chdir=/cluster\ntorchrun fit.py", {}),
        ("python $SCRIPT --learning_rate 1", {}),
        ("$LAUNCHER train.py", {}),
        ("docker run image torchrun train.py", {}),
        ("docker run image swift sft --model m", {}),
        ('ssh node "torchrun --nnodes 2 train.py --deepspeed ds.json"', {}),
        ('ssh $H "cd $D&&$E/bin/python train.py; echo done"', {}),
        ("""tmux new -d "bash -c 'deepspeed fit.py --lr 1'" """, {}),
        ("pdsh -w a,b 'torchrun -m app.fit --learning_rate 1'", {}),
        ("ssh node 'llamafactory-cli train sft.yaml'", {}),
    ],
)
def test_a_launch_that_may_start_is_not_checked(tmp_path, script, files):
    found = find(tmp_path, script, files)
    assert (findings(found), [problem.cause for problem in found.problems]) == ([], [Cause.NOT_FOLLOWED])


@pytest.mark.parametrize(
    "script",
    [
        "python plot.py",
        "python $TOOL a",
        "$EDITOR notes.py",
        "pip install deepspeed",
        'echo "usage: torchrun train.py"',
        'ssh node "python plot.py"',
        'ssh node "tail train.py"',
        'pkill -f "python train.py"',
    ],
)
def test_other_commands_are_passed_over(tmp_path, script):
    found = find(tmp_path, script)
    assert (found.launches, found.problems) == ((), ())


@pytest.mark.parametrize(
    "script",
    [
        "for a in {1..100}; do python train.py $a; done",
        "for ((a=0; a<100; a++)); do if [ $a = 90 ]; then python train.py $a; fi; done",
        "for a in {1..40}; do python train.py $a; done",
        "a=abc; python train.py ${a#*a*b*c*}",
        "case $M in " + "".join(f"{n}) L='torchrun --nnodes {n}';; " for n in range(6)) + "esac; $L train.py",
        "f() { f; }; f; python train.py",
        "echo " + "$(" * 100,
    ],
    ids=lambda script: script[:30],
)
def test_every_limit_says_so(tmp_path, script):
    found = find(tmp_path, script)
    problems = [*found.problems, *(problem for launch in found.launches for problem in launch.unchecked)]
    assert Cause.LIMIT in [problem.cause for problem in problems]


def test_a_retry_loop_meets_no_limit(tmp_path):
    assert launch_of(tmp_path, "while true; do python train.py; done").unchecked == ()


def test_launchers_beside_an_unknown_one_are_followed(tmp_path):
    found = find(tmp_path, "case $M in a) L=torchrun;; b) L=deepspeed;; esac; nice $L train.py")
    assert ([launch.launcher for launch in found.launches], len(found.problems)) == (["torchrun", "deepspeed"], 1)


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("echo $RANK", True),
        ("source /cluster/env.sh", True),
        ("# uses $RANK", False),
        ("echo '$RANK'", False),
        ("WORLD_SIZE=1; echo $WORLD_SIZE", False),
        ("source ~/.bashrc", False),
    ],
)
def test_inherited_ranks(tmp_path, before, expected):
    assert launch_of(tmp_path, f"{before}\n{RUN}").may_inherit_ranks is expected


@pytest.mark.parametrize(
    ("before", "code", "expected"),
    [
        ("wget https://example.org/a.json?x=1", "", True),
        ("true # wget a.json", "", False),
        ("", "shutil.copy(\n    'b.json', 'a.json')", True),
        ("", "def f():\n    'shutil.copy makes a.json'\n    shutil.copy(b, c)  # a.json", False),
        ("python make.py", "", True),
        ("# python make.py", "", False),
    ],
)
def test_only_code_makes_a_file(tmp_path, before, code, expected):
    files = {"train.py": code, "make.py": "json.dump({}, open('a.json', 'w'))"}
    launch = find(tmp_path, f"{before}\n{RUN}", files).launches[-1]
    assert has_maker(Workspace(), str(tmp_path / "a.json"), str(tmp_path), launch, [launch.script]) is expected


def test_a_script_beside_its_launch_is_not_missing_in_a_large_project(tmp_path):
    files = {f"a{n}/b.txt": "" for n in range(250)} | {"z/deep/fit.py": "", "tools/a.py": "", "tools/b.py": ""}
    found = find(tmp_path, "python tools/a.py; python tools/b.py; torchrun fit.py", files, "z/deep/run.sh")
    assert findings(found) == []
