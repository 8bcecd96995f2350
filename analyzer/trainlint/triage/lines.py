"""Undo what terminals, launchers and web forms do to a log's lines."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

EXCEPTION = r"(?:[A-Za-z_]\w{0,60}\.){0,9}(?:[A-Z_]\w{0,60}?)?(?:Error|Exception|Interrupt|Exit)(?=:|\s*$)"
HEADER = "Traceback (most recent call last)"
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")

_ESCAPES = re.compile(r"(?:\x1b|\\u001b|\\x1b|#033|\^\[)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b]{0,300}\x07?|\x00")
_RANK_TAG = r"\[(?:rank|default)\d{1,7}\]:"
_STARTS = "|".join([*map(re.escape, (HEADER, *CHAINED)), r'File "[^"]{1,500}", line \d'])
_DATE = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]{0,10}(?:Z|[+-]\d\d:?\d\d)?"
_CUT = re.compile(rf"(?={_RANK_TAG}|{_STARTS}|\[{_DATE}\] \[[A-Z]+\])")
_STRUCTURE = re.compile(_STARTS)
# An exception that follows a frame in a flattened traceback, or that was printed over a progress bar.
_GLUED = re.compile(rf"(?:(?<=\s)|(?<=it/s\])|(?<=s/it\]))(?={EXCEPTION}:)")
_PREFIX = re.compile(
    "|".join(
        [
            r"\[rank ?(?P<rank>\d{1,7})\]:?|\[(?:RANK|Rank)[ :]?(?P<logged>\d{1,7})\]:?|rank(?P<bare>\d{1,7}):",
            r"\[default(?P<local>\d{1,7})\]:",  # torchrun --tee
            r"\[\d+,(?P<mpi>\d{1,7})\] ?<std(?:err|out)>:",
            r" {0,5}(?P<task>\d{1,7}):(?= |$)",  # srun --label
            r"\((?P<actor>\w{1,60} pid=\d+)[^)]{0,60}\)",  # Ray
            rf"\[{_DATE}\]|{_DATE}(?: std(?:err|out) [FP])?|\[\d\d:\d\d:\d\d[\d.]*\]",
            r"\[(?P<pod>pod/[\w./-]{1,200})\]|(?P<service>[a-z][\w.-]{0,60}) +\|(?= )",
            rf"(?!{EXCEPTION})(?P<host>[\w.-]{{1,80}})(?<!\.py)(?<!\.sh):(?= |$)",  # pdsh
        ]
    )
)
_AFTER_HOST = re.compile(rf"\s*(?:{_STARTS}|{_RANK_TAG}|{EXCEPTION}|$)")
CLEANED = (_ESCAPES.pattern, _STARTS, r":\s*\[(?:rank|default)", r"File \\")
"""What teaches the cleaner something, or makes it do more than cut a line."""
MAX_PREFIXES = 6
MAX_LOG_FORMAT = 200
MAX_HOSTS = 4096


class Source(NamedTuple):
    """Who wrote a line, as far as its prefixes tell."""

    host: str = ""
    rank: int | None = None


class Line(NamedTuple):
    source: Source
    text: str


class LineCleaner:
    def __init__(self) -> None:
        self._hosts: set[str] = set()
        """Words that have stood before a part of a traceback. `wandb: ` looks the same as a host, but never does."""
        self._log_format = re.compile("")

    def clean(self, raw: str) -> Iterator[Line]:
        """The lines that were printed: several where a log was flattened, or two writers met."""
        text = _ESCAPES.sub("", raw)
        if "\\n" in text and (HEADER in text or "File \\" in text):  # A traceback inside JSON or a repr.
            text = text.replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'")
        source = Source()
        for printed in filter(None, text.split("\n")):
            source, printed = self._unprefixed(printed, source)
            printed = self._without_log_format(printed)
            for piece in _CUT.split(printed):
                if re.match(_RANK_TAG, piece):
                    source, piece = self._unprefixed(piece, source)
                glued = _STRUCTURE.match(piece) or "%|" in piece
                for part in _GLUED.split(piece, maxsplit=1) if glued else [piece]:
                    if part.strip():
                        yield Line(source, part.rstrip())

    def _unprefixed(self, text: str, source: Source) -> tuple[Source, str]:
        host, rank = source
        for _ in range(MAX_PREFIXES):
            match = _PREFIX.match(text)
            if not match or (match["host"] and not self._is_host(match["host"], text[match.end() :])):
                break
            kind, text = match.lastgroup, text[match.end() :].removeprefix(" ")
            if kind in ("host", "pod", "service", "actor"):
                host = match[kind]
            elif kind:
                rank = int(match[kind])  # The innermost tag is torch's own, which is the global rank.
        return Source(host, rank), text

    def _without_log_format(self, text: str) -> str:
        """A logger may put anything before each line of a traceback, so the header shows what to take off the rest."""
        if 0 < (length := text.find(HEADER)) <= MAX_LOG_FORMAT and text.rstrip().endswith(f"{HEADER}:"):
            parts = re.split(r"\d+", text[:length])
            self._log_format = re.compile(r"\d{1,20}".join(map(re.escape, parts)))
        match = self._log_format.match(text)
        return text[match.end() :] if match else text

    def _is_host(self, word: str, rest: str) -> bool:
        if rest.strip() and _AFTER_HOST.match(rest) and len(self._hosts) < MAX_HOSTS and not word.isupper():
            self._hosts.add(word)
        return word in self._hosts
