"""Changes to the flags of a shell command, and to configs that a script holds in a heredoc or a string."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from trainlint.editing import brackets, json_syntax, mappings, yaml_syntax
from trainlint.editing.draft import Refused, Splice, line_before, line_end, line_start, next_line
from trainlint.editing.spelling import as_boolean, as_json, merged_json, nested
from trainlint.sources.text import shared_ends

_GAP = r"(?:[ \t]|\\\r?\n)+"
_QUOTED = r"""'[^']*'|"(?![\r\n])(?:[^"\\]|\\.)*\""""
_BARE = r"""\$\{[^}]*\}|\$\(\([^\n]*?\)\)|\$\([^()]*\)|\\[^\r\n]|[^\s"'`\\;|&<>()]"""
# A word may be followed by the quote that closes a string of flags, as in OPTIONS="--bf16 True".
_WORD = rf"""(?:{_QUOTED}|{_BARE})(?:{_BARE})*(?=["']?(?:[\s;|&)]|\\\r?\n|\Z))"""
_NOT_A_VALUE = r"""--|-[A-Za-z]|\#|"?\$(?:[@*]|\{[@*]|\{\w+\[@\])"""
_VALUE = re.compile(rf"(?:=|{_GAP}(?!{_NOT_A_VALUE}))({_WORD})", re.DOTALL)
_FURTHER_VALUE = re.compile(rf"""{_GAP}(?!{_NOT_A_VALUE}|"?\$)({_WORD})""", re.DOTALL)
_END_OF_FLAG = re.compile(rf"""{_GAP}(?:{_NOT_A_VALUE})|(?:{_GAP})?(?:[\r\n;|&)]|\d?[<>]|["']\s|["']?\Z|\\\Z)""")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_FLAG_BEFORE = re.compile(rf"""(?<![\w-]){_FLAG.pattern}(?:=|{_GAP})["']?\Z""")
_START_OF_KEY = r"""(?<!\S)(?:--|["']?\+{0,2})(?:\w+\.)*\Z"""
_OVERRIDE = rf"""(?=["']?\+{{0,2}}\w[\w.]*=){_WORD}"""
_COMMAND_PART = re.compile(rf"(?P<gap>{_GAP})?(?P<word>(?:{_QUOTED}|`[^`]*`|{_BARE})+)", re.DOTALL)
_QUOTED_JSON = re.compile(r"""'\{[^']*\}'|"\{(?:[^"\\]|\\.)*\}\"""", re.DOTALL)
_JSON_KEY = re.compile(r'(\\?)"[\w.-]+\\?"\s*:\s*')
_YAML_KEY = re.compile(r" *(?:- +)?[\w.-]+:(?:[ \t]+|$)")
_HEREDOC = re.compile(r"""<<-?[ \t]*["'\\]?(\w+)[^\n]*\n(.*?)^\t*\1\r?$""", re.DOTALL | re.MULTILINE)


def set_value(content: str, start: int, end: int, value: object) -> list[Splice]:
    old, before = content[start:end], line_before(content, start)
    if json_key := next((key for key in _JSON_KEY.finditer(before) if key.end() == len(before)), None):
        return [Splice(start, end, as_json(value).replace('"', json_key[1] + '"'))]
    if _YAML_KEY.fullmatch(before):
        return yaml_syntax.set_value(content, start, end, value)
    if flag := _FLAG.match(old):
        return _set_flag_word(content, start, start + flag.end(), value)
    if old.lstrip("\"'").startswith("{") and not isinstance(value, dict):
        raise Refused("the word is a whole JSON object")
    return [Splice(start, end, _word(value, old, _in_quotes(before)))]


def set_key(content: str, start: int, end: int, keys: Sequence[str], value: object) -> list[Splice]:
    if content.startswith(('{\\"', "'{", '"{'), start):
        return _merge_into_word(content, start, end, keys, value)
    if content.startswith("{", start):
        return json_syntax.set_key(content, start, end, keys, value)
    if _YAML_KEY.match(content[start : line_end(content, start)]):
        return yaml_syntax.set_key(_only_heredoc(content, start), start, end, keys, value)
    parts = list(_COMMAND_PART.finditer(content, start, end))
    flags = [(part, flag) for part in parts if (flag := _FLAG.match(content, part.start("word")))]
    # Of a repeated flag, argparse keeps the last.
    named = [flag for _, flag in flags if flag[0].lstrip("-").replace("-", "_") == keys[0].replace("-", "_")]
    style = next((part["word"] for part in reversed(parts) if part["word"].lower() in ("true", "false")), "True")
    in_quotes = _in_quotes(line_before(content, start))
    if named and (written := _value_after(content, named[-1].end())):
        if keys[1:]:
            return _merge_into_word(content, *written.span(1), keys[1:], value)
        stop = _end_of_values(content, written.end()) if isinstance(value, list | tuple) else written.end()
        return [Splice(written.start(1), stop, _word(value, written[1], in_quotes))]
    word = _word(nested(keys[1:], value), style, in_quotes)
    if named:
        return [] if value is True and not keys[1:] else [Splice(named[-1].end(), named[-1].end(), f" {word}")]
    gaps = [part["gap"] or "" for part, _ in flags]
    gap = next((gap for gap in reversed(gaps) if "\n" in gap), " ")
    return [Splice(end, end, f"{gap}--{keys[0]} {word}")]


def remove_key(content: str, start: int, end: int) -> list[Splice]:
    line = content[line_start(content, start) : line_end(content, start)]
    if body := _heredoc_body(content, start):
        if _JSON_KEY.search(line):
            opening = brackets.enclosing_opener(mappings.JSON.lexicon, content, body[0], start)
            return mappings.remove_key(mappings.JSON, content, opening, start)
        if _YAML_KEY.match(line):
            return yaml_syntax.remove_key(_only_heredoc(content, start), start, end)
    key = re.compile(_START_OF_KEY).search(content, max(start - 200, 0), start)
    if key and key[0].startswith("--"):
        start = key.start()
    before = _FLAG_BEFORE.search(content, max(start - 200, 0), start)
    if key and (key[0] or not before) and (override := re.compile(_OVERRIDE).match(content, key.start())):
        return _remove_words(content, *override.span())
    flag = _FLAG.match(content, start) or (before and _FLAG.match(content, before.start()))
    if not flag:
        raise Refused("no flag is there")
    written = _value_after(content, flag.end())
    return _remove_words(content, flag.start(), _end_of_values(content, written.end()) if written else flag.end())


def config_around(content: str, offset: int) -> str:
    """The heredoc, or the quoted JSON object, that holds `offset`; empty if none does."""
    if body := _heredoc_body(content, offset):
        return content[body[0] : body[1]]
    words = (word[0] for word in _QUOTED_JSON.finditer(content) if word.start() < offset < word.end())
    return next(words, "")[1:-1].replace('\\"', '"')


def _set_flag_word(content: str, start: int, end: int, value: object) -> list[Splice]:
    """The literal is the flag itself: `--name=value`, or a switch, which is turned the other way by leaving it out."""
    if content.startswith("=", end) and (written := _value_after(content, end)):
        return set_value(content, *written.span(1), value)
    if not isinstance(value, bool):
        raise Refused("a switch takes no value")
    return [] if value != content.startswith(("--no_", "--no-"), start) else _remove_words(content, start, end)


def _value_after(content: str, flag_end: int) -> re.Match[str] | None:
    """None for a switch."""
    if _END_OF_FLAG.match(content, flag_end):
        return None
    if written := _VALUE.match(content, flag_end):
        return written
    raise Refused("where the flag's value ends is unclear")


def _end_of_values(content: str, end: int) -> int:
    """A script or config after a launcher's flag is its target, unless the flag lists Python files."""
    while further := _FURTHER_VALUE.match(content, end):
        if further[1].strip("\"'").endswith((".py", ".yaml", ".yml")) and not content.endswith(".py", 0, end):
            break
        end = further.end()
    return end


def _remove_words(content: str, start: int, end: int) -> list[Splice]:
    """Takes one of the two gaps along, so that the lines stay continued as they were."""
    head = content[:start].rstrip(" \t")
    rest = content[end : line_end(content, end)]
    starts_line = not line_before(content, start).strip()
    if starts_line and (rest.strip() == "\\" or not (rest.strip() or head.endswith(("\\\n", "\\\r\n")))):
        return [Splice(line_start(content, start), next_line(content, end))]
    if (starts_line and _FLAG.match(rest.lstrip())) or head.endswith(("(", '="', "='")):
        return [Splice(start, end + len(rest) - len(rest.lstrip()))]
    return [Splice(len(head.removesuffix("\\\r\n").removesuffix("\\\n").rstrip(" \t")), end)]


def _merge_into_word(content: str, start: int, end: int, keys: Sequence[str], value: object) -> list[Splice]:
    old = content[start:end]
    if old.startswith("'{") and old.endswith("}'") and old.count("'") == 2 and "'" not in as_json(value):
        return json_syntax.set_key(content, start + 1, end - 1, keys, value)
    if "$" in old or not old.startswith('"'):
        raise Refused("the JSON is not spelt out")
    new = _quoted(merged_json(old[1:-1].replace('\\"', '"'), keys, value), '"')
    # Only what differs is rewritten, so that another key can be set in the same word.
    same_start, same_end = shared_ends(old, new)
    return [Splice(start + same_start, end - same_end, new[same_start : len(new) - same_end])]


def _word(value: object, old: str, in_quotes: bool) -> str:
    if isinstance(value, list | tuple):
        return " ".join(_word(item, old, in_quotes) for item in value)
    quote = old[0] if len(old) > 1 and old[0] == old[-1] and old[0] in "\"'" else ""
    bare = old.strip(quote) if quote else old
    if isinstance(value, bool):
        text = str(int(value)) if bare in ("0", "1") else as_boolean(value, bare if bare.isalpha() else "True")
    else:
        text = as_json(value) if isinstance(value, dict) else str(value)
    if quote:
        return _quoted(text, quote)
    if in_quotes and shlex.quote(text) != text:
        raise Refused("the word needs quotes, and stands inside others")
    return shlex.quote(text)


def _quoted(text: str, quote: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'" if quote == "'" else '"' + re.sub(r'[\\"$`]', r"\\\g<0>", text) + '"'


def _in_quotes(line: str) -> bool:
    return not {"'", '"'}.isdisjoint(re.sub(rf"\\.|{_QUOTED}", "", line))


def _heredoc_body(content: str, offset: int) -> tuple[int, int] | None:
    return next((at.span(2) for at in _HEREDOC.finditer(content) if at.start(2) <= offset < at.end(2)), None)


def _only_heredoc(content: str, offset: int) -> str:
    """The script with all around that heredoc blanked, which keeps its offsets."""
    start, end = _heredoc_body(content, offset) or (0, len(content))
    return re.sub(r"[^\r\n]", " ", content[:start]) + content[start:end]
