"""Finds tokens and passwords, by their shape or by the name that they are given, and hides them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

from trainlint.model import Remedy, Span

_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|api_org|gh[pousr]|gsk|npm|r8)_[A-Za-z0-9]{30,}|(?:github_pat|wandb_v1)_\w{30,}"
    r"|(?:glpat-|nvapi-|xox[abeprs]-|pypi-Ag|AIza|ya29\.)[\w.-]{20,}|sk-(?=[\w-]{0,60}[A-Za-z0-9]{20})[\w-]+"
    r"|A[KS]IA[A-Z0-9]{16}\b|dapi[0-9a-f]{32}|ms-[0-9a-f]{8}-[0-9a-f-]{27}|eyJ[\w-]{8,2000}\.eyJ[\w-]+\.[\w-]*)"
    r"|(?<=PRIVATE KEY-----)[\w+/=\\\s]{40,}"
)
_PASSWORD_BY_POSITION = re.compile(
    r"(?:://[^\s/:@]{0,200}:(?=[^\s/]{1,2000}@)|\bcurl\b.{0,200}? (?:-u|--user) +[\"']?[^\s:]{1,200}:"
    r"|\b(?:sshpass|docker login.{0,200}?) -p +[\"']?)([^\s/\"']+(?=@)|[^\s\"']+)"
)
_TOKEN_BY_POSITION = re.compile(
    r"(?:://(?=[\w.~%-]{1,2000}@)|\b(?:Bearer|Basic|Authorization: [Tt]oken) +|\blogin(?: +--[\w-]+){0,3} +[\"']?"
    r"|\blogin\((?:.{0,80}?\bkey *= *)?\\?[\"']|hooks\.slack\.com/services/|/api/webhooks/)([\w+/=.~%-]+)"
)
_NAMED = re.compile(
    r"""(?<![\w-])(?P<name>(?P<flag>--?)?[\w-]{0,60}?
        (?i:token|key|secret|pass(?:word|wd|phrase)?|pwd|pat|auth|credentials?|sig(?:nature)?))\b
    (?=(?: (?:\\?["'])?\]?[ \t]*
           (?: (?:,\ |:[^\n(]{1,50}\()(?:[^\n()]{0,80}?,\ )?default=           # add_argument and field
             | :\ [\w\[\]|. ]{1,40}\ =\                                        # an annotation
             | :- | [:?=]?= | : )[ \t]*
         | (?P<listed>\\?["'],\s*)(?=\\?["'])                                  # getenv, or a command as a list
         | (?(flag)(?:[ \t]|\\\r?\n)+|(?!)) )
       (?: [bfr]?(?P<quote>\\?["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|.)){0,4000})
         | (?P<bare>(?:(?![,&;]\w+=)[^\s"'`\\]){1,4000}) ))""",
    re.VERBOSE,
)

_SERVICE = "hf|hub|face|huggingface|wandb|github|gh|gitlab|openai|anthropic|aws|azure|comet|neptune|modelscope|swanlab"
_SECRET_NAME = re.compile(
    rf"(?:^|_)(?:pass(?:word|wd|phrase)|pgpassword|secret|(?:db|mysql|redis|smtp|proxy)_(?:pass|pwd)"
    rf"|(?:api|access|auth|secret|private|account|session|refresh|bearer|bot|{_SERVICE})_?(?:key|token|pat))$"
)
_DOUBTFUL_NAME = re.compile(r"(?:^|_)(?:token|pass|pat|auth|credentials?|sig|signature)$|_pwd$")
_VOCABULARY = re.compile(r"(?:^|_)(?:pad|[be]os|unk|sep|cls|mask|special|image|placeholder|start|end|stop|cache)_")
_RANDOM = re.compile(r"[A-Za-z0-9]{16}|(?=[A-Za-z0-9]{8})(?:[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d)")
_PLACEHOLDER = re.compile(r"(?i:true|false|none|null|auto|required)|\$\w+|\$[({].*|\{.*|<.*>|--.*|\*+|.{0,3}")
_CODE = re.compile(r"[\w.]*[(\[].*|str|bool|(?:\w+\.)*(?:(?:\w+_)?(?i:token|key|secret|password)|\w+Token)")


@lru_cache(maxsize=4096)
def mask(text: str) -> str:
    """With a `*` for each character of a secret, so no column moves. Mask a text before cutting or escaping it."""
    for start, end in _secrets(text):
        text = text[:start] + re.sub(r"[^\r\n]", "*", text[start:end]) + text[end:]
    return text


def masked(data: Any) -> Any:
    """The same for every text in plain data or a report. A remedy whose edits hold a secret becomes advice."""
    if isinstance(data, str):
        return mask(data)
    if isinstance(data, dict):
        return {key: _under(str(key), item) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(masked, data))
    if not is_dataclass(data) or isinstance(data, type | Span):
        return data
    copy = replace(data, **{field.name: masked(getattr(data, field.name)) for field in fields(data)})
    if isinstance(data, Remedy) and isinstance(copy, Remedy):
        return replace(copy, changes=(), edits=()) if (copy.changes, copy.edits) != (data.changes, data.edits) else copy
    return copy


def _under(name: str, value: Any) -> Any:
    return "*" * len(value) if isinstance(value, str) and is_secret(name, value) else masked(value)


def is_secret(name: str, value: str) -> bool:
    """By the name of the variable, flag or key. Where that is in doubt, as `token` is, the value must look random."""
    certain = _names_a_secret(name)
    if certain is False or _PLACEHOLDER.fullmatch(value):
        return False
    return certain or bool(_RANDOM.search(value) and re.fullmatch(r"\w[\w+/=.~%:-]*", value))


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool | None:
    words = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _SECRET_NAME.search(words):
        return True
    doubtful = (_DOUBTFUL_NAME.search(words) or name.endswith("_KEY")) and not _VOCABULARY.search(words)
    return None if doubtful else False


def _secrets(text: str) -> Iterator[tuple[int, int]]:
    yield from (match.span() for match in _SHAPE.finditer(text))
    yield from (match.span(1) for match in _PASSWORD_BY_POSITION.finditer(text) if is_secret("password", match[1]))
    yield from (match.span(1) for match in _TOKEN_BY_POSITION.finditer(text) if is_secret("token", match[1]))
    for match in _NAMED.finditer(text):
        name, part = match["name"], "quoted" if match["quote"] else "bare"
        value = match[part] if match["quote"] else match[part].rstrip(",;:)]}")
        if is_secret(name, value) and not _is_a_name(value, match):
            yield match.start(part), match.start(part) + len(value)


def _is_a_name(value: str, match: re.Match[str]) -> bool:
    """As in `token=args.token`, `["HF_TOKEN", "HF_HOME"]` and argparse's `--api_key API_KEY`."""
    if match["listed"] and not match["flag"]:
        return not match["name"].isupper() or bool(re.fullmatch("[A-Z_]+", value))
    if match["flag"]:
        return value == match["name"].lstrip("-").replace("-", "_").upper()
    in_shell = match["name"].isupper() and match.start("bare") == match.end() + 1
    return not (match["quote"] or in_shell) and bool(_CODE.fullmatch(match["bare"].rstrip(",;:)]}")))
