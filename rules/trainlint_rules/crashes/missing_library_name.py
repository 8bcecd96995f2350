from collections.abc import Iterator
from dataclasses import replace

from trainlint.knowledge.namespace import Namespace
from trainlint.knowledge.questions import Use
from trainlint.knowledge.renames import rename_of
from trainlint.knowledge.surface import Surface, table
from trainlint.model import Change, Crash, Finding, InsertLine, Mismatch, Remedy, Replace, Rule, Run
from trainlint_rules._names import nearest
from trainlint_rules.crashes._mismatch import mismatches, report_mismatch


class MissingLibraryName(Rule):
    """The run imports or reads something that its release of a library does not have.

    That is a module, a name in one, or an attribute of a library's class, whether it was removed, is not yet added or
    is misspelt. With a range of releases, every one of them must lack it. Nothing is reported under a `try` that
    handles it or a test of the version, or where the project patches the library or has its own copy of it.

    ## Example

    ```python
    from transformers import AdamW  # removed in transformers 4.50
    ```

    ## Remedy

    Use the replacement that the finding names. Where it knows none, it names the release that adds the name, or
    the last that had it.

    ## Fix safety

    Safe for a documented rename or move. Unsafe for a guessed spelling, and for a name that is only found in another
    module.

    ## Source

    The tables are generated from the source of the libraries' releases; `docs/versions.md` lists them. The sources of
    an installed library outrank them.
    """

    code = "TL510"
    name = "missing-library-name"
    evidence = "cpu"
    supersedes = ("TL504",)

    def check_run(self, run: Run) -> Iterator[Finding]:
        for crash, mismatch in mismatches(run, "library-name"):
            yield from report_mismatch(self, run, crash, *_way_out(Surface(run.versions.libraries), crash, mismatch))


def _way_out(surface: Surface, crash: Crash, mismatch: Mismatch) -> tuple[str, list[Remedy]]:
    names, (owner, _, name) = surface.namespace(), mismatch.subject.rpartition(".")
    package = owner.partition(".")[0]

    def exists(dotted: str) -> bool:
        use = Use(dotted.rpartition(".")[2], mismatch.bases, True) if mismatch.bases else Use(dotted)
        return use.find(names).kind not in ("absent", "unset", "unknown")

    if owner.endswith("DataParallel") and not mismatch.free_of_it:
        return f"the wrapper passes nothing on to the model: write `.module.{name}`", []
    known = rename_of(name if mismatch.bases else f"{package}:{name}" if crash.name else mismatch.subject)
    if new := next(filter(exists, (one if "." in one else f"{owner}.{one}" for one in known.to)), None):
        return _respelt(mismatch, crash, new, is_sure=not mismatch.doubt)
    if known.advice or mismatch.bases:
        return known.advice, []
    if home := _found_elsewhere(names, package, crash.name):
        return _respelt(mismatch, crash, home, is_sure=False)
    siblings = table(package).timelines(names.find(owner, as_owner=True).path) if not mismatch.free_of_it else {}
    close = nearest(name, (one for one in siblings if one.isidentifier()), cutoff=0.9)
    return _respelt(mismatch, crash, f"{owner}.{close}", False) if close and exists(f"{owner}.{close}") else ("", [])


def _found_elsewhere(names: Namespace, package: str, name: str) -> str | None:
    """By the shortest path that leads to its definition. Another model's function of that name is no replacement."""
    paths = {names.find(f"{module}.{name}").path for module in table(package).modules_naming(name) if name}
    defined = [path for path in paths if path.endswith(f":{name}") and ".models." not in path]
    parts = defined[0].partition(":")[0].split(".") if len(defined) == 1 else []
    spellings = (".".join([*parts[:count], name]) for count in range(1, len(parts) + 1))
    return next((spelling for spelling in spellings if names.find(spelling).path == defined[0]), None)


def _respelt(mismatch: Mismatch, crash: Crash, new: str, is_sure: bool) -> tuple[str, list[Remedy]]:
    owner, written, imported = mismatch.subject.rpartition(".")[0], mismatch.written, mismatch.imported
    is_beside = new.rpartition(".")[0] == owner or bool(mismatch.bases)
    shown = new.removeprefix(f"{owner}.") if crash.name and is_beside else new
    changes: tuple[Change, ...] = ()
    if imported and "." in shown:
        module, _, name = new.rpartition(".")
        line = f"from {module} import {name}" + (f" as {imported.bound_as}" if imported.bound_as != name else "")
        if imported.removal == imported.statement:
            changes = (Replace(imported.statement, line),)
        elif imported.removal:
            whole = imported.statement
            start = replace(whole, end_line=whole.line, end_column=whole.column + len("from"))
            changes = (Replace(imported.removal, ""), InsertLine(start, line))
    elif written and (not crash.name or is_beside):
        keeps_name = imported and imported.bound_as == crash.name
        changes = (Replace(written, f"{shown} as {crash.name}" if keeps_name else shown),)
    return f"use `{shown}`" if is_sure else f"did you mean `{shown}`?", [Remedy(f"use `{shown}`", changes, is_sure)]
