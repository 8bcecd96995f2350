"""Splits shell code into words, operators and redirections, by bash's rules."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlint.sources.shell.limits import ScriptError, check_nesting


@dataclass(frozen=True, slots=True)
class Part:
    """A stretch of a word. The offsets of a command substitution, `$'...'` or text exclude the delimiters."""

    kind: Literal["text", "escapes", "command", "backticks", "arithmetic", "parameter", "unknown"]
    start: int
    end: int
    quoted: bool = False
    name: str = ""
    """A parameter's name, after any `#` or `!`."""
    index: tuple[Part, ...] | None = None
    operator: str = ""
    operand: tuple[Part, ...] = ()
    replacement: tuple[Part, ...] = ()


Parts: TypeAlias = tuple[Part, ...]


@dataclass(slots=True)
class Token:
    kind: Literal["word", "keyword", "operator", "redirect", "arithmetic"]
    start: int
    end: int
    text: str
    """As written. For a redirection, only the operator and its descriptor."""
    parts: Parts = ()
    """For a redirection, its target or its here-document."""
    elements: list[Token] | None = None
    """The words of `name=(...)`."""


ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^]]*)\])?(\+?)=", re.ASCII)
_KEYWORD = re.compile(r"if|then|elif|else|fi|for|select|while|until|do|done|case|esac|function|[{}!]")
_BLANKS = re.compile(r"(?:[ \t]+|\\\n|\\\Z|#[^\n]*)*")
_OPERATOR = re.compile(r";;&?|;&|&&|\|[|&]?|[;&()\n]")
_REDIRECT = re.compile(r"(?:\d*(?:<<[<-]?|>>|[<>]&|>\||<>|[<>])|&>>?)(?!\()")
_PLACEHOLDER = re.compile(r"<[^\W\d][\w./-]*(?: [\w./-]+)*>|<[/$][\w./-]+>")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED_NAME = re.compile(r"[#!]?(?:[A-Za-z_]\w*|\d{1,4}|[@*])|[#?$!-]", re.ASCII)
_MODIFIER = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@|")
_PLAIN = re.compile(r"[\w.,=+@%^*?~-]+|.", re.DOTALL)
_WORD_ENDS = " \t\n;&|()<>"


@dataclass
class Lexer:
    code: str
    position: int = 0
    depth: int = 0
    _heredocs: list[tuple[Token, str, bool]] = field(default_factory=list)

    def read_tokens(self, tokens: list[Token], *, nested: bool = False) -> None:
        """Append to `tokens` up to the end of the code or, if `nested`, past the parenthesis that closes it."""
        opened, parentheses, cases = self.position, 0, 0
        while self._skip_blanks():
            token = self._token(tokens)
            if token.kind == "keyword":
                cases += (token.text == "case") - (token.text == "esac")
            elif token.kind == "operator" and cases <= 0:
                parentheses += (token.text == "(") - (token.text == ")")
                if nested and parentheses < 0:
                    return
            if token.kind == "keyword" and tokens and tokens[-1].text == "time" and tokens[-1].kind == "word":
                tokens.pop()
            begins_test = token.text == "[[" and starts_command(tokens)
            tokens.append(token)
            if begins_test:
                self._read_test(tokens)
            elif token.text == "\n":
                self._read_heredocs()
        if nested:
            raise ScriptError("this `(` is never closed", opened - 1, certain=True)

    def _skip_blanks(self) -> bool:
        self._take(_BLANKS)
        return self.position < len(self.code)

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.code, self.position)
        self.position = match.end() if match else self.position
        return match.group() if match else ""

    def _at(self, *texts: str) -> bool:
        return self.code.startswith(texts, self.position)

    def _token(self, before: list[Token]) -> Token:
        start = self.position
        if self._at("((") and (starts_command(before) or before[-1].text == "for") and (parts := self._arithmetic()):
            return Token("arithmetic", start, self.position, self.code[start : self.position], parts)
        if not _PLACEHOLDER.match(self.code, start) and (operator := self._take(_REDIRECT)):
            return self._redirect(start, operator)
        if operator := self._take(_OPERATOR):
            return Token("operator", start, self.position, operator)
        word = self._word()
        if _is_keyword(word.text, before):
            word.kind = "keyword"
        elif self._at("(") and ASSIGNMENT.fullmatch(word.text):
            word.elements = [token for token in self._nested() if token.kind in ("word", "keyword")]
            word.end = self.position
        return word

    def _word(self, ends: str = _WORD_ENDS) -> Token:
        start = self.position
        parts = self._parts(ends)
        end = self.position
        while self.code.endswith("\\\n", start, end):
            end -= 2
        return Token("word", start, end, self.code[start:end], parts)

    def _nested(self) -> list[Token]:
        self.position += 1
        self.depth += 1
        check_nesting(self.depth, self.position)
        tokens: list[Token] = []
        self.read_tokens(tokens, nested=True)
        self.depth -= 1
        return tokens

    def _redirect(self, start: int, operator: str) -> Token:
        self._skip_blanks()
        target = self._word()
        if not target.text:
            raise ScriptError(f"`{operator}` has no target", start)
        token = Token("redirect", start, target.end, operator, target.parts)
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            delimiter = re.sub(r"""["'\\]""", "", target.text)
            self._heredocs.append((token, delimiter, delimiter == target.text))
        return token

    def _read_heredocs(self) -> None:
        pending, self._heredocs = self._heredocs, []
        for token, delimiter, expands in pending:
            indent = "\t*" if token.text.endswith("-") else ""
            last = re.compile(rf"^{indent}{re.escape(delimiter)}$\n?", re.MULTILINE).search(self.code, self.position)
            end = last.start() if last else len(self.code)
            token.parts = (Part("text", self.position, end, True),)
            if expands:
                try:
                    token.parts = Lexer(self.code[:end], self.position, self.depth)._parts("", quoted=True)
                except ScriptError:  # bash fails only the command that reads this document.
                    token.parts = (Part("unknown", self.position, end, True),)
            self.position = last.end() if last else end

    def _read_test(self, tokens: list[Token]) -> None:
        """Inside `[[ ]]`, operators are words, and a regular expression may hold any of them."""
        opened = tokens[-1].start
        while tokens[-1].text != "]]":
            if not self._skip_blanks():
                raise ScriptError("this `[[` is never closed", opened, certain=True)
            start = self.position
            if tokens[-1].text == "=~" and not self._at("\n"):
                tokens.append(self._word(" \t\n"))
            elif operator := self._take(_OPERATOR) or self._take(_REDIRECT):
                if operator != "\n":
                    tokens.append(Token("word", start, self.position, operator, (Part("text", start, self.position),)))
            else:
                tokens.append(self._word())

    def _parts(self, ends: str, *, quoted: bool = False) -> Parts:
        """Read up to one of `ends`, or the end of the code."""
        self.depth += 1
        check_nesting(self.depth, self.position)
        parts: list[Part] = []
        while self.position < len(self.code):
            start, character = self.position, self.code[self.position]
            if ends == _WORD_ENDS and self._skip_opaque(character, bool(parts)):
                parts.append(Part("unknown", start, self.position))
            elif character in ends:
                break
            elif character == "\\":
                parts += self._escape(ends, quoted)
            elif character == "'" and not quoted:
                parts.append(Part("text", start + 1, self._close("'", start + 1, escapes=False), True))
            elif character == '"' and ends:
                self.position += 1
                parts += self._until('"', start, quoted=True) or [Part("text", start + 1, start + 1, True)]
            elif character == "`":
                parts.append(Part("backticks", start + 1, self._close("`", start + 1, escapes=True), quoted))
            elif character == "$" and (expansion := self._dollar(quoted)):
                parts.append(expansion)
            else:
                self.position = start
                self._take(_PLAIN)
                if parts and (last := parts[-1]).kind == "text" and last.end == start and last.quoted == quoted:
                    start = parts.pop().start
                parts.append(Part("text", start, self.position, quoted))
        self.depth -= 1
        return tuple(parts)

    def _skip_opaque(self, character: str, inside_word: bool) -> bool:
        """Pass over `<(command)`, an extended glob, or a `<placeholder>` that the user is meant to fill in."""
        if character in "<>" and self.code.startswith("(", self.position + 1):
            self.position += 1
        elif not (character == "(" and inside_word and self.code[self.position - 1] in "@?*+!"):
            return character == "<" and bool(self._take(_PLACEHOLDER))
        self._nested()
        return True

    def _escape(self, ends: str, quoted: bool) -> list[Part]:
        start = self.position
        following = self.code[start + 1 : start + 2]
        self.position += 1 + len(following)
        if following in ("\n", ""):
            return []
        keeps_backslash = quoted and following not in "$`\\" + ends + ('"' if ends else "")
        return [Part("text", start if keeps_backslash else start + 1, self.position, True)]

    def _close(self, quote: str, start: int, *, escapes: bool) -> int:
        end = start
        while end < len(self.code) and self.code[end] != quote:
            end += 2 if escapes and self.code[end] == "\\" else 1
        if end >= len(self.code):
            raise ScriptError(f"this {quote} is never closed", start - 1, certain=True)
        self.position = end + 1
        return end

    def _until(self, ends: str, opened: int, *, quoted: bool = False) -> Parts:
        parts = self._parts(ends, quoted=quoted)
        if self.position >= len(self.code):
            raise ScriptError(f"no {ends[-1]} closes this", opened, certain=True)
        self.position += 1
        return parts

    def _dollar(self, quoted: bool) -> Part | None:
        start = self.position
        self.position += 1
        if self._at("((") and (operand := self._arithmetic()):
            return Part("arithmetic", start, self.position, quoted, operand=operand)
        if self._at("("):
            self._nested()
            return Part("command", start + 2, self.position - 1, quoted)
        if self._at("["):
            self.position += 1
            operand = self._until("]", start, quoted=True)
            return Part("arithmetic", start, self.position, quoted, operand=operand)
        if self._at("{"):
            return self._braced(start, quoted)
        if self._at("'") and not quoted:
            return Part("escapes", start + 2, self._close("'", start + 2, escapes=True), True)
        if self._at('"') and not quoted:
            return Part("text", start, start, True)
        name = self._take(_NAME)
        return Part("parameter", start, self.position, quoted, name) if name else None

    def _arithmetic(self) -> Parts:
        """The inside of `((...))`; nothing if these parentheses turn out to open two subshells."""
        start, open_count = self.position, 0
        for match in re.compile(r"[()]").finditer(self.code, start + 1):
            open_count += 1 if match.group() == "(" else -1
            check_nesting(open_count, start)
            if open_count == 0:
                if not self.code.startswith(")", match.end()):
                    break
                self.position = match.end() + 1
                return Lexer(self.code[: match.start()], start + 2, self.depth)._parts("", quoted=True) or (
                    Part("text", start, start),
                )
        return ()

    def _braced(self, start: int, quoted: bool) -> Part:
        self.position += 1
        name = self._take(_BRACED_NAME)
        index = None
        if self._at("["):
            self.position += 1
            index = self._until("]", start)
        operator = self._take(_MODIFIER)
        is_default = operator.endswith(("-", "=", "+", "?"))
        operand = self._until("/}" if operator.startswith("/") else "}", start, quoted=quoted and is_default)
        replacement = self._until("}", start) if self.code[self.position - 1] == "/" else ()
        if not name or (operand and not operator):
            return Part("unknown", start, self.position, quoted)
        return Part("parameter", start, self.position, quoted, name, index, operator, operand, replacement)


def starts_command(before: list[Token]) -> bool:
    if not before or before[-1].kind == "operator" or (before[-1].text == "time" and starts_command(before[-2:-1])):
        return True
    return before[-1].kind == "keyword" and before[-1].text not in ("for", "select", "case", "in", "function")


def _is_keyword(text: str, before: list[Token]) -> bool:
    opener = before[-2].text if len(before) > 1 and before[-2].kind == "keyword" else ""
    if text == "in":
        earlier = [token.text for token in before[-8:] if token.text != "\n"]
        opener = earlier[-2] if len(earlier) > 1 and before[-1].text == "\n" else opener
        return opener in ("for", "select", "case")
    if (opener, text) in (("function", "{"), ("for", "do")):
        return True
    after_test = bool(before) and (before[-1].kind == "arithmetic" or before[-1].text == "]]")
    return _KEYWORD.fullmatch(text) is not None and (after_test or starts_command(before))
