"""Scripts whose every value is known must give the arguments that real bash gives."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support.shell_project import bash_arguments, find, launch_of, needs_bash, texts

pytestmark = needs_bash
RUN = "python train.py"

SCRIPTS = {
    "adjacent expansions": 'b=1 c=2; RUN a=$b$c/"x"$(echo e)/{a,b} $ "$"',
    "backslash joins a word": "RUN --a 1\\\n--b 2\\\n  --c",
    "arguments after a redirect": "RUN --a 2>&1 --b >log --c | cat",
    "backtick comment": "RUN --a \\\n  `# it's off` \\\n  --b",
    "dangling backslash": "RUN --a \\\n",
    "defaults": ': ${A:=x y}; RUN ${B:-1 2} "${C-3 4}" $A ${A:+on} ${D:+off} "${E:-"$A"}"',
    "append": 'A=1; A+=" 2"; B+=3; RUN $A "$A" $B',
    "arrays": 'A=(a "b c" # note\n d); A+=(e); A[0]=z\n'
    'RUN "${A[@]}" ${#A[@]} "${A[*]}" ${A[-1]} "${A[@]:1:2}" ${!A[@]}',
    "associative array": "declare -A M=([a]=1 [b]=2); k=b; M[c]=3; RUN ${M[$k]} ${M[c]} ${#M[@]}",
    "patterns": "P=/a/b.c/d.tar.gz\n"
    "RUN ${P##*/} ${P%.*} ${P%%.*} ${P#*/} ${P//\\//_} ${P/[bd]/X} ${P:3:3} ${P^^} ${#P}",
    "arithmetic": "n=4; ((n++)); let m=n*2\n"
    "RUN $((256 / n / 2)) $((-7 / 2)) $((2 ** 10 % 7)) $((m > 3 ? 1 : 0)) $[n+1]",
    "expr": "n=4; RUN $(expr 16 / $n) `expr $n \\* 2`",
    "script folder": 'ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n'
    "RUN $ROOT $(basename $0 .sh) $(realpath x/../y)",
    "device counts": 'D=0,1,2; IFS=, read -ra G <<< "$D"; L=(${D//,/ })\n'
    "RUN $(echo $D | tr , '\\n' | wc -l) $(echo $D | awk -F, '{print NF}') ${#G[@]} ${#L[@]} $(seq -s, 0 3)"
    " $(echo $D | awk -F ',' '{print NF}') $(echo $D | grep -o , | wc -l) $(echo $D | cut -d, -f2)",
    "read heredoc": "n=2\nread -r -d '' job <<END\n--a $n \\\n  --b \"c\"\nEND\nRUN $job",
    "cat heredoc": "A=$(cat <<-'END'\n\t--a $n\n\tEND\n)\nRUN $A",
    "written then read": "echo --a 1 > flags; echo --b >> flags; RUN $(cat flags) $(<flags)",
    "functions": 'x=out; f() { local x=$1; shift; RUN $x "$@" ${3:-none} $#; }; f a "b c"; function g { RUN $x; }; g',
    "early return": "f() { [ $1 = a ] && return; RUN $1; }; f a; f b",
    "if": "a=2; if [ $a -gt 2 ]; then b=1; elif [[ $a == [12] && ! -z $a ]]; then b=2; else b=3; fi; RUN $b",
    "and or": "false && a=1 || a=2; true || a=3; test -n x && ! false && a+=4; RUN $a",
    "case": 'for m in lora full-ft done; do case $m in lora|qlora) a=1;; *-ft) a=2 ;; "do"*) a=3; esac; RUN $a; done',
    "loops": "for i in {1..3}; do [ $i = 2 ] && continue; RUN $i; done; for ((j=0;j<5;j++)) do RUN $j; break; done",
    "while": "i=0; while [ $i -lt 2 ]; do RUN $i; i=$((i+1)); done; until ((i == 0)); do ((i--)); done; RUN $i",
    "no arguments": 'a=1; while getopts a: o; do a=2; done; while [[ $# -gt 0 ]]; do a=3; shift; done; RUN $a "$@"',
    "getopts": "set -- -a 5 -v x; while getopts a:v o; do case $o in a) a=$OPTARG;; v) v=1;; esac; done\n"
    "shift $((OPTIND-1)); RUN $a $v $1",
    "eval": """C="RUN --a '1 2'"; eval $C; eval "$C --b"; $C""",
    "child shell": """export A=1; B=2; bash -euo pipefail -c 'RUN $A ${B:-unset} $1' name 3""",
    "prefixes": "A=1 env B=2 nohup nice -n 5 bash -c 'RUN $A $B' & wait; time RUN t; exec RUN e; RUN never",
    "subshell": "a=1; (a=2; RUN $a) > log; { a+=3; } 2>&1; echo | a=4; RUN $a",
    "escapes": """RUN $'a\\tb' "\\$x \\q" \\"a '' "" $(printf '%s-' a b)""",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_idiom(tmp_path, script):
    found = find(tmp_path, script.replace("RUN", RUN), {"x/.keep": ""})
    expected = bash_arguments(tmp_path)
    assert expected
    assert ([texts(launch.arguments) for launch in found.launches], found.problems) == (expected, ())


values = st.text("ab1 ,/.=-", max_size=6)
names = st.sampled_from(["a", "b", "1", "list[1]", "list[@]", "list[*]", "@", "*"])
scalars = st.sampled_from(["a", "b"])
patterns = st.sampled_from(["a", "*a", "1*", "?", "*,", "[ab]", ".*", "' '", "$b"])
references = st.one_of(
    st.sampled_from(["$a", "$b", "$1", "$@", "$*", "$#", "${#a}", "${#list[@]}", "$(echo $a)", '`echo "$b"`']),
    names.map("${{{}}}".format),
    st.builds("${{{}{}{}}}".format, scalars, st.sampled_from([":-", "-", ":+", "+"]), values | st.just('"$b"')),
    st.builds("${{{}{}{}}}".format, scalars, st.sampled_from(["#", "##", "%", "%%"]), patterns),
    st.builds("${{{}{}{}/X}}".format, scalars, st.sampled_from(["/", "//"]), patterns),
    st.builds("${{{}:{}:{}}}".format, scalars, st.integers(0, 4), st.integers(0, 4)),
    st.builds("$(( {} {} {} ))".format, st.integers(-9, 9), st.sampled_from("+-*/%<&"), st.integers(1, 9)),
)
stretches = st.one_of(
    st.text("ab1,/.=-", min_size=1, max_size=3),
    values.map("'{}'".format),
    st.sampled_from(["\\ ", "\\$", "\\\n", "{x,y}"]).map("z{}z".format),
    references.map(lambda reference: {"$a": "${a}", "$b": "${b}"}.get(reference, reference)),
    st.lists(references | values.map(" {}".format), max_size=2).map("".join).map('"{}"'.format),
)
words = st.lists(stretches, min_size=1, max_size=3).map("".join)


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(values, min_size=4, max_size=4), st.lists(words, max_size=6))
def test_word_expansion(tmp_path_factory, contents, command):
    folder = tmp_path_factory.mktemp("script")
    setup = "a='{0}' b='{1}' list=('{2}x' 'y{3}'); set -- 'p{3}' '{0}q'".format(*contents)
    (launch,) = find(folder, f"{setup}\n{RUN} {' '.join(command)}\n").launches
    assert [texts(launch.arguments)] == bash_arguments(folder)


@pytest.mark.parametrize(
    "test",
    [
        "! { true; }",
        "! [[ a ]]",
        "! ((0))",
        "! if true; then false; fi",
        "! true | false",
        "! ! true",
        "! true || ! false",
    ],
)
def test_negation_and_stepped_ranges(tmp_path, test):
    launch = launch_of(tmp_path, f"if {test}; then a=1; else a=2; fi; python train.py $a {{0..7..3}} {{5..1..2}}")
    assert [texts(launch.arguments)] == bash_arguments(tmp_path)
