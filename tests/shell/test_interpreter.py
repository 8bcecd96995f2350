"""What cannot be compared with bash: unknown values, positions, working directories and limits."""

import json
import shutil
import subprocess

import pytest

from support.shell_project import find, launch_of, text_at, texts

UNKNOWNS = {
    "unset variable": ("RUN --a $X --b", ["--a", None, "--b"]),
    "required argument": ('RUN "$1" "$@"', [None]),
    "outside program": ("RUN $(nvidia-smi -L | wc -l) $((X + 1))", [None, None]),
    "arms that agree": ("if grep -q a b; then x=1; y=1; else x=1; y=2; fi; RUN $x $y", ["1", None]),
    "flags added on one arm": ('o="--a 1"; [ "$M" = x ] && o="$o --b"; RUN $o', ["--a", "1", None]),
    "items added on one arm": ('o=(--a 1); [ "$M" = x ] && o+=(--b); RUN "${o[@]}" ${#o[@]}', ["--a", "1", None, None]),
    "arm that exits": ("case $M in a) x=1;; *) exit 1;; esac; RUN $x", ["1"]),
    "default by test": ('if [ -z "$X" ]; then X=3; fi; RUN $X', ["3"]),
    "usage guard": ('[ $# -lt 1 ] && { echo usage; exit 1; }; RUN ${2:-d} "$@"', ["d", None]),
    "required variable": ('D=""; if [ -z "$D" ]; then exit 1; fi; RUN $D', [None]),
    "blank that an option fills": ('m="" k=1; while getopts m: o; do m=$OPTARG k=$o; done; RUN a/$m $k', [None, "1"]),
    "blank that a flag fills": ('m=; while (($#)); do case $1 in -m) m="$2";; esac; shift; done; RUN $m', [None]),
    "blank that a word fills": ('m=""; for a in "$@"; do m=${a#*=}; done; RUN $m', [None]),
    "blank that an argument fills": ('m=""; if [ $# -ge 1 ]; then m=$1; fi; RUN $m', [None]),
    "blank that a file may fill": ('m=""; . ./site.env; RUN $m', [None]),
    "blank switches": ('s="" x=""; for a in "$@"; do s=--s; x="$x $a"; done; RUN $s $x 1', ["1"]),
    "return on one arm": ("f() { x=1; grep a b && return; x=2; }; f; RUN $x", [None]),
    "loop of unknown length": ("i=0; k=5; while grep a b; do i=$((i+1)); done; RUN $i $k", [None, "5"]),
    "inside such a loop": ("i=0; for f in $(ls); do RUN $f $i; i=$((i+1)); done", [None, None]),
    "status of a program": ("x=1; fetch; rc=$?; if [ $rc -ne 0 ]; then x=2; fi; RUN $x", [None]),
    "placeholder": ("RUN --data <your data> \\\n --b", ["--data", None, "--b"]),
    "home folder": ("RUN ~/ds.json", [None]),
    "huge power": ("RUN $((9**9**9 * 0)) $((1/0))", ["0", None]),
}


@pytest.mark.parametrize(("script", "expected"), UNKNOWNS.values(), ids=UNKNOWNS)
def test_unknown_values(tmp_path, script, expected):
    assert texts(launch_of(tmp_path, script.replace("RUN", "python train.py")).arguments) == expected


@pytest.mark.parametrize(
    ("script", "span", "literal", "via"),
    [
        ("RUN --x 3", "3", "3", []),
        ("RUN --x '3'", "'3'", "3", []),
        ('S=${S:-3}\nRUN --x "$S"', '"$S"', "3", ["S=${S:-3}"]),
        ('O="--x 3"\nRUN $O', "3", "3", ['O="--x 3"']),
        ('n=3\nO="--x z$n.json"\nRUN $O', "z$n.json", None, ['O="--x z$n.json"', "n=3"]),
        ('O=(--x "3")\nRUN "${O[@]}"', '"3"', "3", ['"3"']),
        ('# 中文\nbash -c "RUN --x 3"', "3", "3", []),
        ("read -r -d '' j <<E\n--x 3\nE\nRUN $j", "3", "3", []),
    ],
)
def test_positions(tmp_path, script, span, literal, via):
    word = launch_of(tmp_path, script.replace("RUN", "python train.py")).arguments[-1]
    assert (text_at(word.span), word.literal and text_at(word.literal)) == (span, literal)
    assert [text_at(reason.span) for reason in word.via] == via


def test_a_flag_with_an_equals_sign_keeps_its_value_apart(tmp_path):
    known, unknown = launch_of(tmp_path, "n=3\npython train.py --x=$n --y=$M/ds.json").arguments
    assert (known.assigned.text, known.assigned.literal.line) == ("3", 1)
    assert (unknown.text, unknown.prefix, unknown.suffix) == (None, "--y=", "/ds.json")


def test_only_exported_variables_reach_the_program(tmp_path):
    script = "A=1; export B=2; source env.sh; export D=4; unset D; E=5 true; F=6 python train.py"
    launch = launch_of(tmp_path, script, {"env.sh": "set -a\nC=3\nset +a\nsource ./run.sh"})
    assert {name: word.text for name, word in launch.env.items()} == {"B": "2", "C": "3", "F": "6"}


@pytest.mark.parametrize(
    ("script", "cwd", "known"),
    [
        ("python train.py", ".", True),
        ("python local.py", "scripts", True),
        ('cd "$(dirname "$0")/../src" || exit\npython main.py', "src", True),
        ("pushd src; popd; python train.py", ".", True),
        ("cd $(git rev-parse --show-toplevel)/src; python main.py", "src", True),
        ("cd $WORK\npython train.py", ".", False),
        ("swift sft --model m", "scripts", False),
        ("cd /no/such/folder; lmf train sft.yaml", "/<unknown>", False),
    ],
)
def test_working_directory(tmp_path, script, cwd, known):
    launch = launch_of(tmp_path, script, {"scripts/local.py": "", "src/main.py": "", ".git/HEAD": ""}, "scripts/run.sh")
    assert (launch.cwd, launch.cwd_known) == (str(tmp_path / cwd), known)


def test_arguments_reach_a_child_script(tmp_path):
    found = find(tmp_path, 'bash inner.sh "$1" 2', {"inner.sh": 'python train.py "$@"'}, arguments=["a b"])
    assert [texts(launch.arguments) for launch in found.launches] == [["a b", "2"]]


def test_a_written_config_points_into_the_script(tmp_path):
    script = 'n=3\ncat > ds.json <<E\n{"stage": $n,\n "batch": $B, "dir": "$D/x", "on": true}\nE\npython train.py'
    config = launch_of(tmp_path, script).written[str(tmp_path / "ds.json")]
    assert config.plain() == {"stage": 3, "batch": None, "dir": None, "on": True}
    assert [node.known for node in config.entries.values()] == [True, False, False, True]
    assert (config.get("stage").span.line, text_at(config.get("on").key_span)) == (1, '"on"')


@pytest.mark.parametrize(
    "command",
    [
        "envsubst < in > ds.json",
        "make | tee ds.json",
        "cp other/ds.json .",
        "sed -i s/2/3/ ds.json",
        "generate --out=ds.json",
        "python - <<E\nopen('ds.json', 'w')\nE",
        "grep a b && echo '{}' > ds.json",
    ],
)
def test_other_writes_have_unknown_content(tmp_path, command):
    assert launch_of(tmp_path, f"{command}\npython train.py").written[str(tmp_path / "ds.json")] is None


def test_nothing_is_executed(tmp_path):
    launch_of(tmp_path, "touch a; echo > b; python train.py $(touch c) `touch d`")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.sh", "train.py"]


@pytest.mark.parametrize(
    ("rest", "reason"),
    [
        ('echo "open', 'no " closes this'),
        ("if true; then", "syntax error"),
        ("echo (a)", "syntax error"),
        ("echo " + "$(" * 10_000, "nested deeper"),
        ("(" * 500 + " a" + " )" * 500, "nested deeper"),
        ("f() { f; }; f", "nested deeper"),
        ("a=x; while true; do a=$a$a; done", "a value exceeds"),
        ("for a in {1..64}; do for b in {1..64}; do for c in {1..64}; do :; done; done; done", "steps"),
        ("a=(" + "x " * 4000 + '); while true; do while true; do : "${a[@]}"; done; done', "steps"),
    ],
    ids=lambda value: value[:20],
)
def test_trouble_is_reported_and_hides_nothing_before_it(tmp_path, rest, reason):
    found = find(tmp_path, f"python train.py\n{rest}\n")
    (problem,) = found.problems
    assert (len(found.launches), problem.span.line) == (1, 2)
    assert reason in problem.reason


def test_a_long_sweep_is_cut_and_says_so(tmp_path):
    found = find(tmp_path, "for i in {1..40}; do python train.py $i; done")
    assert len(found.launches) == 32
    assert "first 32 runs" in found.problems[0].reason


MAKEFILE = """\
GPUS ?= 4
GPUS ?= 8
LATE = $(STAGE)
STAGE := 2
FLAGS := --a \\
   1
FLAGS += --b # note
ifeq ($(STAGE),3)
MODE = three
else ifdef GPUS
MODE = other
else
MODE = none
endif
export SEED = 7
include more.mk
train: MODEL = small
train: train.py
\t@cd . && echo $(GPUS) \\
\t  $(LATE) ${FLAGS} $(MODE) $$SEED $(EXTRA) $(MODEL) $@ $< $(shell echo 5)
"""


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
def test_a_makefile_agrees_with_make(tmp_path):
    launch = launch_of(
        tmp_path, MAKEFILE.replace("&& echo", "&& python train.py"), {"more.mk": "EXTRA = e"}, "Makefile"
    )
    assert (launch.arguments[0].literal.line, text_at(launch.arguments[0].span)) == (1, "$(GPUS)")
    (tmp_path / "Makefile").write_text(MAKEFILE)
    printed = subprocess.run(["make", "-s"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert texts(launch.arguments) == printed.split()


def test_notebook_commands_name_their_cell(tmp_path):
    sources = [
        "%env A=1\nimport os\nos.environ['B'] = '2'",
        "x = 1\n!python train.py --x {x} \\\n  --y",
        "%%bash\npython train.py --z",
    ]
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": source} for source in sources]})
    first, second = find(tmp_path, notebook, name="run.ipynb").launches
    assert (first.span.cell, first.span.line, texts(first.arguments)) == (2, 2, ["--x", None, "--y"])
    assert (second.span.cell, texts(second.env.values())) == (3, ["1", "2"])


def test_each_component_of_a_heterogeneous_job_has_its_own_counts(tmp_path):
    header = "#SBATCH --nodes=2\n#SBATCH hetjob\n#SBATCH --nodes=3\n"
    steps = (f"srun {flag} python train.py\n" for flag in ("", "--het-group=1", "--het-group=0,1"))
    assert [launch.slurm.nodes.value for launch in find(tmp_path, header + "".join(steps)).launches] == [2, 3, None]
