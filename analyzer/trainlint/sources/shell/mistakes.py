"""Names the syntax errors that bash certainly refuses. What else fails to parse may be syntax that only we lack."""

from __future__ import annotations

from trainlint.sources.shell.lexer import ASSIGNMENT, Token
from trainlint.sources.shell.limits import ScriptError

_LOOPS = ("for", "select", "while", "until")
_OPENERS = ("if", *_LOOPS, "case", "{", "(")
# What may follow each keyword in its statement. The first is named when it is missing.
_FOLLOWERS = {
    **dict.fromkeys(("if", "elif"), ("then",)),
    **dict.fromkeys(_LOOPS, ("do",)),
    "then": ("fi", "else", "elif"),
    "else": ("fi",),
    "do": ("done",),
    "case": ("esac",),
    "{": ("}",),
    "(": (")",),
}
_CONTINUERS = {word for followers in _FOLLOWERS.values() for word in followers}
_JOINERS = ("&&", "||", "|", "|&")


def find_mistake(tokens: list[Token]) -> tuple[ScriptError | None, int]:
    """The first, by the shell grammar of POSIX, and where its line or outermost statement starts."""
    starts = [0]
    return _first_mistake(tokens, starts), starts[-1]


def _first_mistake(tokens: list[Token], starts: list[int]) -> ScriptError | None:
    opened: list[tuple[Token, str]] = []  # Each statement's first token, and its latest keyword.
    awaiting: Token | None = None  # A token that a command must follow.
    in_pattern = False
    for index, token in enumerate(tokens):
        text, before = token.text, tokens[max(index - 2, 0) : index]
        previous = before[-1].text if before else "\n"
        if previous == "\n" and not opened and not awaiting:
            starts.append(token.start)
        if token.kind not in ("keyword", "operator"):
            if text in ("coproc", "alias"):  # They bend the grammar.
                return None
            awaiting = None
        elif in_pattern and text != "esac":
            in_pattern = text != ")"
        elif text in ("in", ";;", ";&", ";;&") and opened and opened[-1][1] == "case":
            in_pattern = True
        elif text == ";;":
            return _unfinished(*opened[-1]) if opened else _mistake("this `;;` belongs to no `case`", token)
        elif text == "(" and before and before[-1].kind == "word" and previous != "time":
            if not _names_function(tokens, index):
                return _mistake("this `(` needs quotes", token)
            opened.append((token, text))
        elif text == "{" and opened and opened[-1][1] in ("for", "select"):
            opened[-1], awaiting = (token, text), token
        elif text in _OPENERS:
            opened.append((token, text))
            awaiting = token if text in ("if", "while", "until", "{") else None
        elif text in _CONTINUERS:
            if awaiting:
                return _mistake(f"no command follows this `{awaiting.text}`", awaiting)
            if not opened:
                return _mistake(f"this `{text}` belongs to no statement", token)
            first, latest = opened.pop()
            if text not in _FOLLOWERS[latest]:
                is_outers = any(text in _FOLLOWERS[outer] for _, outer in opened)
                is_early = is_outers or latest in ("if", "elif", *_LOOPS)
                return _unfinished(first, latest) if is_early else _mistake(f"this `{text}` is out of place", token)
            in_pattern = False
            if text in _FOLLOWERS:
                opened.append((first, text))
                awaiting = token
        elif text in (*_JOINERS, ";", "&") and previous != "!":
            if awaiting or previous in ("\n", ";", "&"):
                return _mistake(f"no command comes before this `{text}`", token)
            awaiting = token if text in _JOINERS else None
    if opened:
        return _unfinished(*opened[-1])
    return _mistake(f"no command follows this `{awaiting.text}`", awaiting) if awaiting else None


def _names_function(tokens: list[Token], index: int) -> bool:
    return index + 1 < len(tokens) and tokens[index + 1].text == ")" and not ASSIGNMENT.match(tokens[index - 1].text)


def _unfinished(first: Token, latest: str) -> ScriptError:
    return _mistake(f"this `{first.text}` has no `{_FOLLOWERS[latest][0]}`", first)


def _mistake(reason: str, token: Token) -> ScriptError:
    return ScriptError(reason, token.start, certain=True)
