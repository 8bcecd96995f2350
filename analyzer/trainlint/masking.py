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
    r"|\b(?:sshpass|docker login.{0,200}?) -p +[\"']?|\blogin \S{1,200} password +|\bset aws_secret_access_key +"
    r"|(?:\bsetenv|%env) \w{0,60}(?:TOKEN|API_KEY|PASSWORD|SECRET) +[\"']?)([^\s/\"']+(?=@)|[^\s\"']+)"
)
_TOKEN_BY_POSITION = re.compile(
    r"(?:://(?=[\w.~%-]{1,2000}@)|\b(?:Bearer|Basic|Authorization: [Tt]oken) +|\blogin(?: +--[\w-]+){0,3} +[\"']?"
    r"|\blogin\((?:.{0,80}?\bkey *= *)?\\?[\"']|hooks\.slack\.com/services/|/api/webhooks/)([\w+/=.~%-]+)"
)
_QUALIFIER = r"(?:[-_]?\d+|[-_](?:read|write|r[ow]|prod|dev|test|old|new|backup|base|db|value))"
_BARE = r"""(?:(?![,&;][\w-]{1,60}=)[^\s"'`\\])"""
_NAMED = re.compile(
    r"""(?<![\w-])(?P<name>(?P<flag>--?)?[\w-]{0,60}?
        (?i:(?:token|key|secret|pass(?:word|wd|phrase)?|pwd?|pat|auth|credentials?|sig(?:nature)?)QUALIFIER?))\b
    (?=(?: (?:\\?["'])?\]?[ \t]*
           (?: (?:,\ |:[^\n(]{1,50}\()(?:[^\n()]{0,80}?,\ )?default=           # add_argument and field
             | :\ [\w\[\]|. ]{1,40}\ =\                                        # an annotation
             | :- | [:?=]?= | : )[ \t]*
         | (?P<listed>\\?["'],\s*)(?=\\?["'])                                  # getenv, or a command as a list
         | (?(flag)(?:[ \t]|\\\r?\n|\r?\n(?=[ \t]))+|(?!)) )
       (?: [bfr]?(?P<quote>"{3}|'{3}|\\?["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|.)){0,4000})
         | (?P<bare>BARE{1,100}) ))""".replace("QUALIFIER", _QUALIFIER).replace("BARE", _BARE),
    re.VERBOSE,
)
"""A bare value is judged by its start, so that a line of nothing but `token=` takes linear time."""
_WHOLE_BARE = re.compile(f"{_BARE}*")

_SERVICE = "hf|hub|face|huggingface|wandb|github|gh|gitlab|openai|anthropic|aws|azure|comet|neptune|modelscope|swanlab"
_SECRET_NAME = re.compile(
    rf"(?:^|_)(?:pass(?:word|wd|phrase)|pgpassword|secret|(?:db|mysql|redis|smtp|proxy)_(?:pass|pwd?)"
    rf"|(?:api|access|auth|secret|private|account|session|refresh|bearer|bot|{_SERVICE})_?(?:key|token|pat)"
    rf"|(?:{_SERVICE})_(?:read|write|user|login)_token)$"
)
_DOUBTFUL_NAME = re.compile(r"(?:^|_)(?:token|pass|pat|auth|credentials?|sig|signature)$|_pwd$")
_VOCABULARY = re.compile(r"(?:^|_)(?:pad|[be]os|unk|sep|cls|mask|special|image|placeholder|start|end|stop|cache)_")
_RANDOM = re.compile(r"[A-Za-z0-9]{16}|(?=[A-Za-z0-9]{8})(?:[A-Za-z]\d+[A-Za-z]|\d[A-Za-z]+\d|[A-Za-z]{1,14}\d{3})")
_WORD_FOR_A_TOKEN = re.compile(r"(?:[A-Z\d_]*TOKEN|--token)=(?=.*[A-Za-z]).{8,}")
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
    is_likely = _RANDOM.search(value) or _WORD_FOR_A_TOKEN.fullmatch(f"{name}={value}")
    return certain or bool(is_likely and re.fullmatch(r"\w[\w+/=.~%:-]*", value))


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool | None:
    words = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = re.sub(f"{_QUALIFIER}$", "", words)
    if _SECRET_NAME.search(words):
        return True
    doubtful = _DOUBTFUL_NAME.search(words) or name.endswith("_KEY") or name == "--key"
    return None if doubtful and not _VOCABULARY.search(words) else False


def _secrets(text: str) -> Iterator[tuple[int, int]]:
    yield from (match.span() for match in _SHAPE.finditer(text))
    yield from (match.span(1) for match in _PASSWORD_BY_POSITION.finditer(text) if is_secret("password", match[1]))
    yield from (match.span(1) for match in _TOKEN_BY_POSITION.finditer(text) if is_secret("token", match[1]))
    done = 0
    for match in _NAMED.finditer(text):
        part = "quoted" if match["quote"] else "bare"
        start, value = match.start(part), match[part] if match["quote"] else match[part].rstrip(",;:)]}")
        # In quotes it is no variable's name, so `token="..."` counts as the flag does.
        name = "--token" if match["quote"] and match["name"] == "token" else match["name"]
        if start >= done and is_secret(name, value) and not _is_a_name(value, match):
            whole = None if match["quote"] else _WHOLE_BARE.match(text, start)
            done = start + len(whole[0].rstrip(",;:)]}") if whole else value)
            yield start, done


def _is_a_name(value: str, match: re.Match[str]) -> bool:
    """As in `token=args.token`, `["HF_TOKEN", "HF_HOME"]` and argparse's `--api_key API_KEY`."""
    if match["listed"] and not match["flag"]:
        return not match["name"].isupper() or bool(re.fullmatch("[A-Z_]+", value))
    if match["flag"]:
        return value == match["name"].lstrip("-").replace("-", "_").upper()
    in_shell = match["name"].isupper() and match.start("bare") == match.end() + 1
    return not (match["quote"] or in_shell) and bool(_CODE.fullmatch(match["bare"].rstrip(",;:)]}")))
