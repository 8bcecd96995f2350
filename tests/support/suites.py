"""Reads the Markdown suites in tests/suites. CONTRIBUTING.md describes their format."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

SUITES = Path(__file__).parents[1] / "suites"
DEFAULT_NAMES = {"python": "train.py", "sh": "run.sh", "json": "ds.json", "diff": "train.py"}

_PART = re.compile(
    r"^(?P<level>#+) (?P<title>[^\n]+)"
    r"|^Pins: (?P<pins>[^\n]+)"
    r"|^(?:`(?P<path>[^`\n]+)`:\n+)?(?P<fence>`{3,})(?P<language>\w*)\n(?P<code>.*?)^(?P=fence)$"
    r"|^(?P<unclosed>```)",
    re.MULTILINE | re.DOTALL,
)
_MARK = re.compile(r"[ \t]*# (error|warning|note|revealed): ")
_FINDING = re.compile(r'\[(\w+)\](?: "(.*)")?')


class Mark(NamedTuple):
    path: str
    line: int
    kind: str
    """A severity, or "revealed"."""
    subject: str
    """A rule's code, or the value."""
    words: str = ""


@dataclass
class Section:
    titles: tuple[str, ...]
    line: int
    files: dict[str, str]
    pins: dict[str, str]
    marks: list[Mark] = field(default_factory=list)
    has_subsections: bool = False

    @property
    def project(self):
        pins = {"requirements.txt": "".join(f"{pin}\n" for pin in self.pins.values())} if self.pins else {}
        return {path: text.encode() for path, text in {**pins, **self.files}.items()}

    def pin(self, requirements):
        for requirement in requirements.replace("`", "").split():
            name = re.match(r"-?([\w-]+)", requirement)[1]
            if requirement.startswith("-"):
                del self.pins[name]
            else:
                self.pins[name] = requirement

    def add(self, path, language, code):
        if any(mark.path == path for mark in self.marks):
            raise ValueError(f"{path} is changed after it was marked")
        self.files[path], marks = unmarked(path, patched(self.files[path], code) if language == "diff" else code)
        self.marks += marks


def unmarked(path, text):
    """The file as it is linted, and its marks. One on a line of its own is about the next line."""
    lines, marks = [], []
    for line in text.splitlines():
        code, *parts = _MARK.split(line)
        for kind, rest in zip(parts[::2], parts[1::2], strict=True):
            if kind == "revealed":
                marks.append(Mark(path, len(lines) + 1, kind, rest))
            elif finding := _FINDING.fullmatch(rest):
                marks.append(Mark(path, len(lines) + 1, kind, finding[1], finding[2] or ""))
            else:
                raise ValueError(f'a mark reads `# {kind}: [CODE] "words"`, not: {line}')
        if code or not parts:
            lines.append(code)
    return "".join(f"{line}\n" for line in lines), marks


def patched(text, diff):
    """A line of `@@` starts another hunk. A hunk's old lines must stand in the file once; with none, it is appended."""
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
        old, new = ("".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[:1] != sign) for sign in "+-")
        old, _ = unmarked("", old)
        if old and f"\n{text}".count(f"\n{old}") != 1:
            raise ValueError(f"these lines must stand in the file exactly once:\n{old}")
        text = f"\n{text}".replace(f"\n{old}", f"\n{new}")[1:] if old else text + new
    return text


def sections(markdown, name="suite"):
    """The sections that are tests: those with a mark, and those with no subsection."""
    found, enclosing = [], [(0, Section((), 1, {}, {}))]
    for part in _PART.finditer(markdown):
        line = markdown.count("\n", 0, part.start()) + 1
        try:
            if part["title"]:
                enclosing = [(level, section) for level, section in enclosing if level < len(part["level"])]
                parent = enclosing[-1][1]
                parent.has_subsections = True
                found.append(Section((*parent.titles, part["title"]), line, dict(parent.files), dict(parent.pins)))
                enclosing.append((len(part["level"]), found[-1]))
            elif part["unclosed"] or not found:
                raise ValueError("a code block needs a heading above it, a one-word language and a closing fence")
            elif part["pins"]:
                found[-1].pin(part["pins"])
            else:
                found[-1].add(part["path"] or DEFAULT_NAMES[part["language"]], part["language"], part["code"])
        except KeyError as error:
            raise ValueError(f"{name}:{line}: there is no file or pin for {error}") from None
        except ValueError as error:
            raise ValueError(f"{name}:{line}: {error}") from None
    tests = [section for section in found if section.marks or not section.has_subsections]
    if empty := next((section for section in tests if not section.files), None):
        raise ValueError(f"{name}:{empty.line}: this section has no file")
    return tests
