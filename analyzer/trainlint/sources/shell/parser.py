"""From a script's tokens to its statements, by the shell grammar of POSIX with bash's additions.

A syntax error is certain only where it can be named. What else fails to parse may be syntax that only we lack.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import groupby

from trainlint.sources.shell.lexer import ASSIGNMENT, Lexer, Token
from trainlint.sources.shell.limits import MAX_NESTING, ScriptError, check_nesting
from trainlint.sources.shell.syntax import (
    Block,
    Case,
    Chain,
    For,
    Function,
    If,
    Not,
    Pipeline,
    Script,
    Simple,
    Statement,
    While,
)

_NOT_PARSED = "this is a shell syntax error, or syntax that is not followed"
_HEADS = ("if", "elif", "for", "select", "while", "until")
# What may follow each keyword in its statement. The first is named when it is missing.
_FOLLOWERS = {
    **{head: ("then",) if head.endswith("if") else ("do",) for head in _HEADS},
    "then": ("fi", "else", "elif"),
    "else": ("fi",),
    "do": ("done",),
    "case": ("esac", ";;", ";&", ";;&"),
    "{": ("}",),
    "(": (")",),
}
_ENDS = {"", "\n", *(word for followers in _FOLLOWERS.values() for word in followers)}


@lru_cache(maxsize=256)
def parse(code: str) -> Script:
    tokens: list[Token] = []
    error = None
    try:
        Lexer(code).read_tokens(tokens)
    except ScriptError as raised:
        error = raised
        tokens.append(Token("word", raised.offset, raised.offset, ""))
    statements: list[Statement] = []
    parser, line_start, complete = _Parser(tokens), 0, 0
    try:
        while parser.skip_lines():
            line_start, complete = parser.index, len(statements)
            statements += parser.line()
    except ScriptError as raised:
        error = error or raised
    if error is None:
        return Script(Block(tuple(statements)))
    lost_from = tokens[line_start].start
    del tokens[line_start:]
    return Script(Block(tuple(statements[:complete])), error, lost_from)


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


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.index = 0
        self._tokens = tokens
        self._opened: list[tuple[Token, str]] = []
        """Each unfinished statement's first token, and its latest keyword."""

    @property
    def _next(self) -> str:
        """The keyword or operator that comes next, or "word". It is empty at the end."""
        if self.index == len(self._tokens):
            return ""
        token = self._tokens[self.index]
        return token.text if token.kind in ("keyword", "operator") else "word"

    def _take(self, *symbols: str) -> Token | None:
        if self._next not in symbols:
            return None
        self.index += 1
        return self._tokens[self.index - 1]

    def _ahead(self) -> list[str]:
        return [token.text for token in self._tokens[self.index : self.index + 2]]

    def skip_lines(self) -> bool:
        """Whether any code is left."""
        while self._take("\n"):
            pass
        return bool(self._next)

    def line(self) -> tuple[Statement, ...]:
        """What bash reads before it runs any of it."""
        block = self._block()
        if self._next not in ("", "\n"):
            raise self._misplaced()
        return block.statements

    def _block(self) -> Block:
        statements = []
        while (not self._opened or self.skip_lines()) and self._next not in _ENDS:
            statements.append(self._chain())
            if not self._take(";", "&") and self._next not in _ENDS:
                raise self._error()
        return Block(tuple(statements))

    def _chain(self) -> Statement:
        first, rest = self._pipeline(), []
        while joiner := self._joiner("&&", "||"):
            rest.append((joiner.text == "&&", self._pipeline()))
        return Chain(first, tuple(rest)) if rest else first

    def _pipeline(self) -> Statement:
        negations = [*iter(lambda: self._take("!"), None)]
        if negations and self._next in (";", "&"):
            raise self._error()
        stages = [self._command()]
        while self._joiner("|", "|&"):
            stages.append(self._command())
        pipeline = Pipeline(tuple(stages)) if len(stages) > 1 else stages[0]
        return Not(pipeline) if len(negations) % 2 else pipeline

    def _joiner(self, *symbols: str) -> Token | None:
        if (joiner := self._take(*symbols)) and (not self.skip_lines() or self._next in _ENDS):
            raise self._nothing_after(joiner)
        return joiner

    def _command(self) -> Statement:
        if self._ahead() == ["time", "("]:
            self.index += 1
        if self._take("function") or (self._next == "word" and self._names_function()):
            return self._function()
        if self._next == "word":
            run = self._run()
            words = tuple(token for token in run if token.kind != "redirect")
            return Simple(words, tuple(token for token in run if token.kind == "redirect"), self._tokens, self.index)
        if self._next in ("&&", "||", "|", "|&", ";", "&"):
            raise self._error(f"no command comes before this `{self._next}`")
        statement, redirects = self._compound(), []
        while self._next == "word" and self._tokens[self.index].kind == "redirect":
            redirects.append(self._tokens[self.index])
            self.index += 1
        return Block((statement,), redirects=tuple(redirects)) if redirects else statement

    def _run(self) -> tuple[Token, ...]:
        """The words and redirections up to the next keyword or operator."""
        run = tuple(iter(lambda: self._take("word"), None))
        if run and run[-1].kind == "word" and self._next == "(":
            raise self._error("" if self._ahead() == ["(", ")"] else "this `(` needs quotes")
        return run

    def _names_function(self) -> bool:
        name, *after = (token.text for token in self._tokens[self.index : self.index + 3])
        return after == ["(", ")"] and not ASSIGNMENT.match(name)

    def _function(self) -> Function:
        name = self._take("word")
        self.index += 2 if self._ahead() == ["(", ")"] else 0
        self.skip_lines()
        if name is None or self._next == "function" or (self._next == "word" and self._names_function()):
            raise self._error()
        return Function(name.text, self._command())

    def _compound(self) -> Statement:
        first = self._take("{", "(", "if", "while", "until", "for", "select", "case")
        if first is None:
            raise self._error()
        if first.text == "case":
            return self._case(first)
        if first.text in ("for", "select"):
            return self._for(first)
        body, follower = self._clause(first, first)
        if first.text == "if":
            return self._if(first, body, follower)
        if first.text in ("while", "until"):
            return While(Not(body) if first.text == "until" else body, self._clause(first, follower)[0])
        return Block(body.statements, subshell=first.text == "(")

    def _clause(self, first: Token, keyword: Token) -> tuple[Block, Token]:
        """The commands after a keyword of the statement that starts at `first`, and the keyword that ends them."""
        self._opened.append((first, keyword.text))
        check_nesting(len(self._opened), first.start)
        body = self._block()
        if not body.statements and keyword.text not in ("(", "case", "for", "select"):
            raise self._nothing_after(keyword)
        if (follower := self._take(*_FOLLOWERS[keyword.text])) is None:
            raise self._misplaced()
        self._opened.pop()
        return body, follower

    def _if(self, first: Token, condition: Block, keyword: Token) -> Statement:
        clauses = [condition]
        while keyword.text != "fi":
            body, keyword = self._clause(first, keyword)
            clauses.append(body)
        result: Statement = clauses.pop() if len(clauses) % 2 else Block()
        while clauses:
            then = clauses.pop()
            result = If(clauses.pop(), then, result)
        return result

    def _for(self, first: Token) -> For:
        names = self._run()
        self.skip_lines()
        items = self._run() if self._take("in") else None
        self._take(";")
        self.skip_lines()
        stray, opener = (Block(), brace) if (brace := self._take("{")) else self._clause(first, first)
        body = self._clause(brace or first, opener)[0]
        if stray.statements or len(names) != 1:
            raise self._error(at=first)
        return For(names[0], items, body)

    def _case(self, first: Token) -> Case:
        subject, arms = self._run(), []
        if not (len(subject) == 1 and self.skip_lines() and self._take("in")):
            has_in = "in" in (*(token.text for token in subject), *self._ahead())
            raise self._error("" if has_in else "this `case` has no `in`", first)
        while self.skip_lines() and not self._take("esac"):
            start = self.index
            while self._next not in ("", ")"):
                self.index += 1
            head = self._tokens[start : self.index]
            if self._take(")") and any(token.kind == "operator" and token.text not in ("(", "|") for token in head):
                raise self._error(at=head[0])
            body, end = self._clause(first, first)
            arms.append((tuple(token for token in head if token.kind != "operator"), body))
            self.index -= end.text == "esac"
        if self._tokens[self.index - 1].text != "esac":
            raise self._error("this `case` has no `esac`", first)
        return Case(subject[0], tuple(arms))

    def _nothing_after(self, token: Token) -> ScriptError:
        if self._opened and not self._next:
            return self._misplaced()
        return self._error(f"no command follows this `{token.text}`", token)

    def _misplaced(self) -> ScriptError:
        """For what ends a clause, but not this one."""
        symbol = self._next
        if not self._opened:
            return self._error(f"this `{symbol}` belongs to no {'`case`' if symbol[0] == ';' else 'statement'}")
        first, latest = self._opened[-1]
        if symbol in ("", ";;") or latest in _HEADS or any(symbol in _FOLLOWERS[outer] for _, outer in self._opened):
            return self._error(f"this `{first.text}` has no `{_FOLLOWERS[latest][0]}`", first)
        return self._error(f"this `{symbol}` is out of place")

    def _error(self, mistake: str = "", at: Token | None = None) -> ScriptError:
        offset = (at or self._tokens[min(self.index, len(self._tokens) - 1)]).start
        if any(token.text in ("coproc", "alias") for token in self._tokens[: self.index]):  # They bend the grammar.
            mistake = ""
        return ScriptError(mistake or _NOT_PARSED, offset, certain=bool(mistake))
