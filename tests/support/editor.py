"""A scripted editor that drives the real `trainlint server` over stdio, and the tools that other tests drive."""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import pytest_lsp
from lsprotocol import types

from support.command_line import REPOSITORY
from support.projects import write

CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


def tool(name):
    """The program's path. Skips the test where it is not installed."""
    folders = os.pathsep.join([str(REPOSITORY / ".venv-tools" / "bin"), os.environ["PATH"]])
    return shutil.which(name, path=folders) or pytest.skip(f"{name} is not installed; see scripts/editor-tools")


def environment(root, **given):
    """With this Python's `trainlint` on PATH, and caches beside `root`."""
    ours = ("GITHUB_", "GIT_", "HF_", "VIRTUAL_ENV", "CONDA_PREFIX")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    folders = {"TRAINLINT_CACHE_DIR": f"{root}-cache", "HF_HOME": f"{root}-hub"}
    return {**inherited, "PATH": path, **folders, **{name: str(value) for name, value in given.items()}}


@contextlib.asynccontextmanager
async def editing(
    root, files, *, encoding="utf-16", options=None, folder=True, versioned=True, plain=False, **variables
):
    """`folder` may be another name for `root`. A `plain` editor declares no capability for text documents."""
    write(root, files)
    client = pytest_lsp.make_test_lsp_client()
    registered = []

    @client.feature(types.CLIENT_REGISTER_CAPABILITY)
    def register(params):
        registered.extend(params.registrations)

    await client.start_io(
        sys.executable, "-m", "trainlint", "server", "--stdio", cwd=root, env=environment(root, **variables)
    )
    capabilities = pytest_lsp.client_capabilities("visual-studio-code")
    capabilities.general.position_encodings = [encoding]
    capabilities.workspace.workspace_edit.document_changes = versioned
    capabilities.text_document = None if plain else capabilities.text_document
    folders = [types.WorkspaceFolder((root if folder is True else folder).as_uri(), root.name)] if folder else None
    try:
        await client.initialize_session(
            types.InitializeParams(capabilities, workspace_folders=folders, initialization_options=options)
        )
        editor = Editor(client, root, encoding, registered)
        await editor.settle()
        yield editor
    finally:
        await client.shutdown_session()
        await client.stop()


class Editor:
    """Files go by their names in the project. Each gesture returns once the diagnostics that it causes are in."""

    def __init__(self, client, root, encoding, registered):
        self.client, self.root, self.registered = client, root, registered
        self.texts, self.versions = {}, {}
        self._codec, self._unit = CODECS[encoding]

    def uri(self, name):
        return (self.root / name).as_uri()

    def text(self, name):
        return self.texts[name] if name in self.texts else (self.root / name).read_bytes().decode("utf-8-sig")

    def diagnostics(self, name):
        return list(self.client.diagnostics.get(self.uri(name), ()))

    def codes(self):
        """Each file that has diagnostics, with their codes."""
        names = (str(path.relative_to(self.root)) for path in self.root.rglob("*"))
        found = {name: [diagnostic.code for diagnostic in self.diagnostics(name)] for name in {*names, *self.texts}}
        return {name: codes for name, codes in found.items() if codes}

    def underlined(self, name, code):
        return [self.within(name, found.range) for found in self.diagnostics(name) if found.code == code]

    def within(self, name, where):
        return self.text(name)[self._offset(name, where.start) : self._offset(name, where.end)]

    def position(self, name, text):
        """Of the first occurrence."""
        *above, line = self.text(name)[: self.text(name).index(text)].split("\n")
        return types.Position(len(above), len(line.encode(self._codec)) // self._unit)

    async def settle(self):
        """The server answers a request only after it has published the results of all earlier messages."""
        nowhere = types.TextDocumentIdentifier(self.uri("nowhere"))
        await self.client.text_document_hover_async(types.HoverParams(nowhere, types.Position(0, 0)))

    async def open(self, name, text=None):
        self.texts[name], self.versions[name] = self.text(name) if text is None else text, 1
        item = types.TextDocumentItem(self.uri(name), "plaintext", 1, self.texts[name])
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        await self.settle()

    def send(self, name, text):
        self.texts[name] = text
        self.versions[name] += 1
        document = types.VersionedTextDocumentIdentifier(self.versions[name], self.uri(name))
        change = types.TextDocumentContentChangeWholeDocument(text)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    async def type(self, name, old, new):
        """Replaces text without saving."""
        if name not in self.texts:
            await self.open(name)
        assert old in self.texts[name]
        self.send(name, self.texts[name].replace(old, new, 1))
        await self.settle()

    async def close(self, name):
        del self.texts[name]
        document = types.TextDocumentIdentifier(self.uri(name))
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(document))
        await self.settle()

    async def on_disk(self, name, text):
        """Writes the file, or deletes it if `text` is None, as a watcher would report it."""
        if text is None:
            (self.root / name).unlink()
        else:
            write(self.root, {name: text})
        event = types.FileEvent(self.uri(name), types.FileChangeType(3 if text is None else 1))
        self.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))
        await self.settle()

    async def configure(self, settings):
        self.client.workspace_did_change_configuration(types.DidChangeConfigurationParams(settings))
        await self.settle()

    async def hover(self, name, text):
        params = types.HoverParams(types.TextDocumentIdentifier(self.uri(name)), self.position(name, text))
        hover = await self.client.text_document_hover_async(params)
        return hover.contents.value if hover else ""

    async def actions(self, name, text):
        """By title."""
        at, document = self.position(name, text), types.TextDocumentIdentifier(self.uri(name))
        params = types.CodeActionParams(document, types.Range(at, at), types.CodeActionContext([]))
        return {action.title: action for action in await self.client.text_document_code_action_async(params) or ()}

    async def apply(self, name, text, title):
        """The one action offered at `text` whose title holds `title`."""
        (edit,) = [action.edit for full, action in (await self.actions(name, text)).items() if title in full]
        changes = edit.changes or {change.text_document.uri: change.edits for change in edit.document_changes}
        for path in filter(lambda path: path.as_uri() in changes, self.root.rglob("*")):
            target = str(path.relative_to(self.root))
            content = self.text(target)
            for one in sorted(changes[path.as_uri()], key=lambda one: one.range.start, reverse=True):
                start, end = (self._offset(target, at) for at in (one.range.start, one.range.end))
                content = content[:start] + one.new_text + content[end:]
            await self.type(target, self.text(target), content)

    def _offset(self, name, position):
        lines = re.split(r"(?<=\n)", self.text(name))
        before = lines[position.line].encode(self._codec)[: position.character * self._unit].decode(self._codec)
        return sum(map(len, lines[: position.line])) + len(before)
