"""Renaming, aliasing, reformatting, commenting, or swapping the arms of each `if` changes no verdict."""

import ast
import io
import json
import os
import random
import re
import tempfile
import tokenize
from collections import Counter
from contextlib import suppress
from functools import cache

import pytest
import tree_sitter
import tree_sitter_bash
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.projects import CASES, lint, read
from support.suites import SUITES, sections

PROJECTS = sorted(twin for twin in CASES.glob("*/*/*") if twin.is_dir())


def renamed_locals(tree):
    """Only a name that is nothing but a function's own variable: others may be part of an interface."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    inside = {id(node) for function in functions for statement in function.body for node in ast.walk(statement)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store) and id(node) in inside}
    own -= {node.id for node in names if id(node) not in inside} | other_bindings(tree)
    fresh = {name: f"v{number}_" for number, name in enumerate(sorted(own))}
    for node in names:
        node.id = fresh.get(node.id, node.id)


def aliased_imports(tree):
    """`from a import b` becomes `from a import b as other`, and keeps `b` for the modules that import it."""
    for statement in tree.body:
        for alias in statement.names[:] if isinstance(statement, ast.ImportFrom) else ():
            uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == alias.name]
            rebound = alias.name in other_bindings(tree, alias) or any(isinstance(n.ctx, ast.Store) for n in uses)
            if alias.name != "*" and statement.module != "__future__" and not alias.asname and not rebound:
                other = f"a{statement.lineno}_{len(statement.names)}"
                statement.names.append(ast.alias(alias.name, other))
                for node in uses:
                    node.id = other


def other_bindings(tree, but=None):
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node is not but:
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler):
            found.add(node.name)
        elif isinstance(node, ast.arg):
            found.add(node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        if isinstance(node, ast.ClassDef):
            found.update(name.id for line in node.body for name in ast.iter_child_nodes(line) if type(name) is ast.Name)
    return found


def rewritten(name, text, python_changes, indent):
    if name.endswith(".py"):
        tree = ast.parse(text)
        for change in python_changes:
            change(tree)
        code = re.sub(r"(?m)^(?: {4})+", lambda run: " " * (len(run[0]) // 4 * indent), ast.unparse(tree))
        return f"{directives(text)}{code}\n"
    if name.endswith(".json"):
        return json.dumps(json.loads(text, object_pairs_hook=without_duplicates), indent=indent - 1, sort_keys=True)
    if name.endswith((".yaml", ".yml")):
        if isinstance(root := yaml.compose(text), yaml.MappingNode):
            without_duplicates([(key.value, value) for key, value in root.value])
        dumped = yaml.safe_dump(yaml.safe_load(text), indent=indent, default_flow_style=indent % 2 == 1)
        return directives(text) + dumped
    return text


def directives(text):
    """The comments that a tool reads: Hydra's package header, and a script's inline pins."""
    return "".join(re.findall(r"(?m)^# @package .*\n|^# /// script\n(?:#.*\n)*?# ///\n", text))


def without_duplicates(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("rewriting would drop a duplicate key")
    return dict(pairs)


def rewritten_project(project, python_changes, indent):
    files = read(project)
    for name, text in files.items():
        # What does not parse is the case's fault, and stays as it is.
        with suppress(SyntaxError, ValueError, yaml.YAMLError):
            files[name] = rewritten(name, text, python_changes, indent)
    return files


def verdict(files):
    with tempfile.TemporaryDirectory() as root:
        return Counter((f.code, f.severity) for f in lint(root, {name: text.encode() for name, text in files.items()}))


@cache
def original_verdict(project):
    return verdict(read(project))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(PROJECTS),
    st.lists(st.sampled_from([renamed_locals, aliased_imports]), unique=True),
    st.integers(2, 8),
)
def test_rewriting_changes_no_verdict(project, python_changes, indent):
    assert verdict(rewritten_project(project, python_changes, indent)) == original_verdict(project)


BASH = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
SHELL = (".sh", ".sbatch", ".slurm")
TELLING = (
    "Trainer(model).train() loss.backward() GradScaler scaler.step(optimizer) scaler.unscale_(optimizer) autocast "
    "$LOCAL_RANK ${WORLD_SIZE} $RANK local_rank deepspeed.initialize torchrun checkpoint(use_reentrant=True) "
    "accelerate flash_attn_func get_peft_model requires_grad parse_known_args from_pretrained zero_optimization fsdp"
)


def shell_nodes(text, kind):
    """In reverse order of place, inner ones first; none if the script does not parse."""
    root = BASH.parse(text.encode()).root_node
    nodes = [] if root.has_error else [root]
    for node in nodes:
        nodes += node.children
    return sorted((node for node in nodes if node.type == kind), key=lambda node: -node.start_byte)


def swapped_python(text):
    tree = ast.parse(text)
    choices = [node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp)]
    # What only runs as a script is no choice.
    choices = [node for node in choices if "__name__" not in ast.unparse(node.test)]
    for node in choices:
        node.test, node.body, node.orelse = ast.UnaryOp(ast.Not(), node.test), node.orelse or [ast.Pass()], node.body
    return f"{directives(text)}{ast.unparse(tree)}\n" if choices else text


def swapped_shell(text):
    for index in range(len(shell_nodes(text, "if_statement"))):
        node, data = shell_nodes(text, "if_statement")[index], text.encode()
        parts = {child.type: child for child in node.children}
        if "elif_clause" not in parts:
            otherwise = parts.get("else_clause")
            test = data[parts["if"].end_byte : parts["then"].start_byte]
            first = data[parts["then"].end_byte : (otherwise or parts["fi"]).start_byte]
            second = data[otherwise.start_byte + len("else") : parts["fi"].start_byte] if otherwise else b" :; "
            swapped = b"if ! {%s}; then%selse%sfi" % (test, second, first)
            text = (data[: node.start_byte] + swapped + data[node.end_byte :]).decode()
    return text


def swapped(name, text, files):
    return swapped_python(text) if name.endswith(".py") else swapped_shell(text) if name.endswith(SHELL) else text


def commented(name, text, files):
    """With a comment at the end, and one after a few of the statements."""
    lines, choose = text.split("\n"), random.Random(text)
    if name.endswith(".py"):
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        ends = [token.start[0] for token in tokens if token.type == tokenize.NEWLINE]
    elif name.endswith(SHELL):
        ends = [node.end_point.row + 1 for program in shell_nodes(text, "program") for node in program.named_children]
        ends = [end for end in ends if not lines[end - 1].rstrip().endswith("\\")]
    elif name.endswith((".yaml", ".yml", "requirements.txt")):
        ends = []
    else:
        return text
    for end in sorted([*choose.sample(ends, min(len(ends), 3)), len(lines)], reverse=True):
        lines.insert(end, f"# {' '.join([TELLING, *files])}")
    return "\n".join(lines)


def without_comments(name, text, files):
    if name.endswith(".py"):
        bare = f"{directives(text)}{ast.unparse(ast.parse(text))}\n"
        return bare if "#" in text and "trainlint:" not in text else text
    for node in shell_nodes(text, "comment") if name.endswith(SHELL) else ():
        if not re.match(rb"#(!|SBATCH|PBS|BSUB|\$| *trainlint:)", node.text):
            text = (text.encode()[: node.start_byte] + b"#" + text.encode()[node.end_byte :]).decode()
    return text


def changed_projects(change, sample):
    """Every case about branches or comments, and a seeded sample of the other projects that `change` alters."""
    projects = {f"{twin.parent.name}/{twin.name}": read(twin) for twin in PROJECTS}
    for page in sorted(SUITES.rglob("*.md")):
        for section in sections(page.read_text(encoding="utf-8")):
            projects[f"{page.stem}/{section.titles[-1]}"] = {k: v.decode() for k, v in section.project.items()}
    for project, files in sorted(projects.items(), key=lambda item: random.Random(item[0]).random()):
        if sample <= 0 and not project.startswith(("branch-", "comment-")):
            continue
        changed = dict(files)
        for name, text in files.items():
            with suppress(SyntaxError, tokenize.TokenError):
                changed[name] = change(name, text, files)
        if changed != files:
            sample -= 1
            yield project, files, changed


@pytest.mark.parametrize("change", [swapped, commented, without_comments])
def test_no_verdict_depends_on_comments_or_the_order_of_arms(change):
    """REWRITTEN_PROJECTS sets the size of the sample."""
    pairs = list(changed_projects(change, int(os.environ.get("REWRITTEN_PROJECTS", 50))))
    verdicts = {project: (verdict(files), verdict(changed)) for project, files, changed in pairs}
    differing = [f"{name}: {dict(old)} became {dict(new)}" for name, (old, new) in verdicts.items() if old != new]
    assert pairs
    assert not differing, "\n".join(differing)
