"""The statements of a script.

tree-sitter-bash supplies the grammar. It differs from bash in how it splits words (`a=$b$c/`, `1\\`-newline-`--b`,
arguments after `2>&1`, backtick comments), so it is given a skeleton of the script in which each word is a run of `x`.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, TypeAlias

from trainlint.sources.shell.lexer import Lexer, Token
from trainlint.sources.shell.limits import MAX_NESTING, ScriptError, check_nesting
from trainlint.sources.shell.mistakes import find_mistake

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_NOT_PARSED = "this is a shell syntax error, or syntax that is not followed"


@dataclass(frozen=True, slots=True)
class Simple:
    words: tuple[Token, ...]
    redirects: tuple[Token, ...]
    tokens: list[Token]
    """All tokens of the script. Those from `following` on come after this command."""
    following: int


@dataclass(frozen=True, slots=True)
class Block:
    statements: tuple[Statement, ...] = ()
    subshell: bool = False
    redirects: tuple[Token, ...] = ()


@dataclass(frozen=True, slots=True)
class Pipeline:
    stages: tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Chain:
    """Commands joined by `&&` and `||`. Each of `rest` runs if the status so far is the given one."""

    first: Statement
    rest: tuple[tuple[bool, Statement], ...]


@dataclass(frozen=True, slots=True)
class Not:
    statement: Statement


@dataclass(frozen=True, slots=True)
class If:
    condition: Statement
    then: Statement
    otherwise: Statement


@dataclass(frozen=True, slots=True)
class Case:
    subject: Token
    arms: tuple[tuple[tuple[Token, ...], Block], ...]


@dataclass(frozen=True, slots=True)
class For:
    variable: Token
    """A name, or the whole `((start; condition; step))`."""
    items: tuple[Token, ...] | None
    body: Block


@dataclass(frozen=True, slots=True)
class While:
    condition: Statement
    body: Block


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    body: Statement


Statement: TypeAlias = Simple | Block | Pipeline | Chain | Not | If | Case | For | While | Function


@dataclass(frozen=True, slots=True)
class Script:
    body: Block
    """As in bash, the statements before a syntax error still run."""
    error: ScriptError | None = None
    lost_from: int = 0
    """The offset from which bash runs nothing, if the error is certain."""


@cache
def _parser() -> Parser:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


@lru_cache(maxsize=256)
def parse(code: str) -> Script:
    tokens: list[Token] = []
    error = None
    try:
        Lexer(code).read_tokens(tokens)
    except ScriptError as raised:
        error = raised
        tokens.append(Token("word", raised.offset, raised.offset, ""))
    # tree-sitter is more lenient than bash, which refuses an empty `then`, and it lacks some of bash's syntax.
    mistake, lost_from = find_mistake(tokens)
    error = error or mistake
    if error:
        tokens = [token for token in tokens if token.start < lost_from]
    lowering = _Lowering(tokens)
    statements = []
    try:
        for node in _parser().parse(_skeleton(tokens, len(code))).root_node.children:
            if node.type not in (";", "&"):
                statements.append(lowering.top_level(node))
    except ScriptError as raised:
        error = error or raised
    return Script(Block(tuple(statements)), error, lost_from)


def loose_commands(code: str, start: int) -> tuple[Simple, ...]:
    """The simple commands from `start` on, with no regard for the statements around them."""
    tokens: list[Token] = []
    for _ in range(MAX_NESTING):
        try:
            Lexer(code, start).read_tokens(tokens)
            break
        except ScriptError as error:
            start = max(error.offset, start) + 1
    runs = (tuple(run) for is_word, run in groupby(tokens, lambda token: token.kind == "word") if is_word)
    return tuple(Simple(run, (), [], 0) for run in runs if run[0].text not in ("exit", "return"))


def _skeleton(tokens: list[Token], length: int) -> bytes:
    skeleton = bytearray(b" " * length + b"\n")
    previous = "\n"
    for token in tokens:
        size, follows_word = token.end - token.start, previous == "x"
        if token.kind == "keyword" and token.text == "!":  # tree-sitter allows it only before a simple command.
            continue
        if token.kind in ("keyword", "operator"):
            text = previous = ";;" if token.text in (";&", ";;&") else token.text
        elif token.kind == "redirect" and previous in ("x", ")", "}", "done", "fi", "esac"):
            continue
        else:
            text, previous = "x" * size, "x"
        skeleton[token.start : token.end] = text.ljust(size).encode()
        if token.kind == "keyword" and token.text in ("do", "then") and follows_word:
            skeleton[token.start - 1] = ord(";")  # `for name do` and `[[ test ]] then` leave it out.
    return bytes(skeleton)


class _Lowering:
    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = tokens
        self._starts = [token.start for token in tokens]
        self._depth = 0

    def top_level(self, node: Node) -> Statement:
        if node.has_error:
            while faulty := next((child for child in node.children if child.has_error), None):
                node = faulty
            raise ScriptError(_NOT_PARSED, node.start_byte)
        _, following = self._run(node.end_byte)
        if following < len(self._tokens) and self._tokens[following].text not in ("\n", ";", "&"):
            raise ScriptError(_NOT_PARSED, self._tokens[following].start)
        return self._statement(node)

    def _token(self, node: Node) -> Token:
        return self._tokens[min(bisect_left(self._starts, node.start_byte), len(self._tokens) - 1)]

    def _run(self, offset: int) -> tuple[list[Token], int]:
        """The words and redirections that start at `offset`, and the index of the token after them."""
        start = end = bisect_left(self._starts, offset)
        while end < len(self._tokens) and self._tokens[end].kind not in ("operator", "keyword"):
            end += 1
        return self._tokens[start:end], end

    def _statement(self, node: Node) -> Statement:
        statement, index = self._unnegated(node), bisect_left(self._starts, node.start_byte)
        is_whole_pipeline = node.type != "list" and not (node.parent and node.parent.type == "pipeline")
        while is_whole_pipeline and index and self._tokens[index - 1].text == "!":
            statement, index = Not(statement), index - 1
        return statement

    def _unnegated(self, node: Node) -> Statement:
        if node.type == "command":
            run, following = self._run(node.start_byte)
            if node.children[-1].type == "subshell":  # tree-sitter takes `name (words)` for a command.
                raise ScriptError(_NOT_PARSED, node.children[-1].start_byte)
            words = tuple(token for token in run if token.kind != "redirect")
            return Simple(words, tuple(token for token in run if token.kind == "redirect"), self._tokens, following)
        self._depth += 1
        check_nesting(self._depth, node.start_byte)
        statement = self._compound(node)
        self._depth -= 1
        if isinstance(statement, Block | If | Case | For | While) and (redirects := self._run(node.end_byte)[0]):
            return Block((statement,), redirects=tuple(redirects))
        return statement

    def _block(self, nodes: list[Node], *, subshell: bool = False) -> Block:
        return Block(tuple(self._statement(node) for node in nodes if node.is_named), subshell)

    def _compound(self, node: Node) -> Statement:
        children = node.children
        match node.type:
            case "compound_statement" | "subshell":
                return self._block(children, subshell=node.type == "subshell")
            case "pipeline":
                return Pipeline(self._block(children).statements)
            case "list":
                return self._chain(node)
            case "if_statement":
                return self._if(children)
            case "case_statement":
                return Case(self._token(children[1]), tuple(self._arm(c) for c in children if c.type == "case_item"))
            case "for_statement":
                items = tuple(map(self._token, node.children_by_field_name("value")))
                return For(self._token(children[1]), items or None, self._block(children[-1].children))
            case "while_statement":
                condition = self._block(children[:-1])
                until = children[0].type == "until"
                return While(Not(condition) if until else condition, self._block(children[-1].children))
            case "function_definition":
                return Function(self._token(node.named_children[0]).text, self._statement(children[-1]))
        raise ScriptError(_NOT_PARSED, node.start_byte)

    def _chain(self, node: Node) -> Chain:
        rest = []
        while node.type == "list":
            node, operator, right = node.children
            rest.append((operator.type == "&&", self._statement(right)))
        return Chain(self._statement(node), tuple(reversed(rest)))

    def _if(self, children: list[Node]) -> Statement:
        clauses = [child for child in children if child.type in ("elif_clause", "else_clause")]
        result: Statement = Block()
        for nodes in reversed([[c for c in children if c not in clauses], *(clause.children for clause in clauses)]):
            then = next((index for index, node in enumerate(nodes) if node.type == "then"), 0)
            body = self._block(nodes[then:])
            result = If(self._block(nodes[:then]), body, result) if then else body
        return result

    def _arm(self, node: Node) -> tuple[tuple[Token, ...], Block]:
        close = next(index for index, child in enumerate(node.children) if child.type == ")")
        first, last = (bisect_left(self._starts, part.start_byte) for part in (node, node.children[close]))
        tokens = self._tokens[first:last]
        return tuple(token for token in tokens if token.kind == "word"), self._block(node.children[close:])
