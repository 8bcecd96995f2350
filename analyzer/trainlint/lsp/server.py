"""The protocol. The event loop only passes messages; the `Linter` lives on one worker thread."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from trainlint import __version__
from trainlint.lsp.buffers import Buffer
from trainlint.lsp.diagnostics import fit
from trainlint.lsp.hover import as_plain_text
from trainlint.lsp.linter import Linter, Outcome, Snapshot
from trainlint.lsp.options import Options, parse_options
from trainlint.lsp.places import path_of
from trainlint.lsp.scheduler import Scheduler
from trainlint.output.text import printable, without_cwd
from trainlint.registry import describe
from trainlint.settings import UsageError
from trainlint.sources.discovery import kind_of
from trainlint.sources.text import Text

T = TypeVar("T")

WORKER_STACK_BYTES = 64 * 1024 * 1024
"""The evaluator recurses deeply, and some systems give threads a small stack."""
MAX_POPUPS = 3
"""Further internal errors only go to the log."""
WATCHED_SUFFIXES = ("", ".toml", ".txt", ".lock", ".cfg", ".in")
"""Of settings, pins and scripts that no check has read yet. Logs and weights change all the time, and are let pass."""


class Server(LanguageServer):
    def __init__(self) -> None:
        # pygls applies partial changes by `str.splitlines`, which also splits at form feeds, so whole texts are sent.
        super().__init__("trainlint", __version__, types.TextDocumentSyncKind.Full)
        self.options: Options = {}
        self.buffers: dict[str, Buffer] = {}
        self._read: tuple[set[str], ...] = ()
        self.scheduler = Scheduler(self._check)
        self.checking: asyncio.Task[None] | None = None
        self._worker = ThreadPoolExecutor(1)
        self._published: dict[str, types.PublishDiagnosticsParams] = {}
        self._complained: set[str] = set()
        self._internal_errors = self._edits = 0

    def declared(self, capability: str) -> Any:
        """The editor's capability with this dotted name, or None."""
        found: object = self.client_capabilities
        for name in capability.split("."):
            found = getattr(found, name, None)
        return found

    def configure(self, sent: object) -> None:
        try:
            if (options := parse_options(sent)) is not None:
                self.options = options
        except UsageError as error:
            self._complain(str(error))
        self.scheduler.request()

    @property
    def folders(self) -> tuple[str, ...]:
        uris = [folder.uri for folder in self.workspace.folders.values()] or [self.workspace.root_uri or ""]
        return tuple(filter(None, map(path_of, uris)))

    def path_of(self, uri: str) -> str | None:
        """An open file keeps the path that it was opened under, though the folders change."""
        opened = (path for path, buffer in self.buffers.items() if buffer.uri == uri)
        return next(opened, None) or path_of(uri, self.folders)

    def could_matter(self, uri: str) -> bool:
        path = self.path_of(uri)
        if path is None or ".git" in path.split(os.sep):
            return False
        is_read = any(path in read for read in self._read)
        return is_read or kind_of(path) is not None or os.path.splitext(path)[1] in WATCHED_SUFFIXES

    def read_buffer(self, uri: str, rescan: bool) -> None:
        if path := self.path_of(uri):
            document = self.workspace.get_text_document(uri)
            self.buffers[path] = Buffer(uri, document.version or 0, Text(path, document.source))
            self._edits += 1
            self.scheduler.request(rescan)

    async def ask(self, question: Callable[[Linter], T]) -> T | None:
        """Answers from a check that has seen every edit. A further edit is checked first, and then it starts again."""
        while True:
            await self.scheduler.settled()
            is_stale = self._edited_since_now()
            answer = await self._on_worker(partial(Linter.unless_stale, work=question, is_stale=is_stale))
            if answer is not None or not is_stale():
                return answer

    def _edited_since_now(self) -> Callable[[], bool]:
        edits = self._edits
        return lambda: self._edits != edits

    @cached_property
    def _linter(self) -> Linter:
        return Linter(self.workspace.position_codec, bool(self.declared("workspace.workspace_edit.document_changes")))

    async def _on_worker(self, work: Callable[[Linter], T]) -> T | None:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._worker, work, self._linter)
        except (Exception, SystemExit) as error:
            if self._complain(f"internal error: {describe(error)}"):
                traceback.print_exc()
            return None

    async def _check(self, rescan: bool) -> None:
        snapshot = Snapshot(dict(self.buffers), self.folders, self.options)
        # A file that many runs read takes long to check, so the next edit cuts that short.
        is_stale = self._edited_since_now()
        if outcome := await self._on_worker(lambda linter: linter.check(snapshot, rescan, is_stale)):
            self._publish(outcome, snapshot)

    def _publish(self, outcome: Outcome, snapshot: Snapshot) -> None:
        self._read = outcome.read
        for path, old in list(self._published.items()):
            if path not in outcome.diagnostics or outcome.diagnostics[path].uri != old.uri:
                self.text_document_publish_diagnostics(
                    types.PublishDiagnosticsParams(self._published.pop(path).uri, [])
                )
        for path, params in outcome.diagnostics.items():
            fit(params.diagnostics, self.declared)
            # A file that was edited meanwhile waits for the next check: these positions would be wrong.
            if self.buffers.get(path) is snapshot.buffers.get(path) and params != self._published.get(path):
                self._published[path] = params
                self.text_document_publish_diagnostics(params)
        for complaint in outcome.complaints:
            self._complain(complaint)

    def _complain(self, message: str) -> bool:
        """Tells the user once. Returns whether the message is new."""
        if message in self._complained:
            return False
        self._complained.add(message)
        text = f"trainlint: {printable(without_cwd(message))}"
        self.window_log_message(types.LogMessageParams(types.MessageType.Error, text))
        is_internal = message.startswith("internal error")
        self._internal_errors += is_internal
        if not is_internal or self._internal_errors <= MAX_POPUPS:
            self.window_show_message(types.ShowMessageParams(types.MessageType.Error, text))
        return True


server = Server()


def serve() -> NoReturn:
    # There is nothing to save, and pygls would otherwise wait for its reader to get one more line.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.stack_size(WORKER_STACK_BYTES)
    # pygls warns of every request that the editor cancels after it was answered.
    logging.getLogger("pygls").setLevel(logging.ERROR)
    # A plugin's `print` must not land among the protocol's messages.
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    server.start_io(sys.stdin.buffer, output)
    # A normal exit would wait for the check in progress.
    os._exit(0 if server.checking is None else 1)


@server.feature(types.INITIALIZE)
def _initialize(params: types.InitializeParams) -> None:
    server.configure(params.initialization_options)


@server.feature(types.INITIALIZED)
def _initialized(_: types.InitializedParams) -> None:
    server.checking = asyncio.create_task(server.scheduler.run())
    # No pattern picks out scripts that have no suffix, so the events are sifted when they come.
    if server.declared("workspace.did_change_watched_files.dynamic_registration"):
        options = types.DidChangeWatchedFilesRegistrationOptions([types.FileSystemWatcher("**/*")])
        registration = types.Registration("files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        server.client_register_capability(types.RegistrationParams([registration]))


@server.feature(types.SHUTDOWN)
def _shutdown(_: None) -> None:
    if server.checking:
        server.checking.cancel()
    server.checking = None


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _opened(params: types.DidOpenTextDocumentParams) -> None:
    server.read_buffer(params.text_document.uri, rescan=True)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _changed(params: types.DidChangeTextDocumentParams) -> None:
    server.read_buffer(params.text_document.uri, rescan=False)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: types.DidCloseTextDocumentParams) -> None:
    if server.buffers.pop(server.path_of(params.text_document.uri) or "", None):
        server.scheduler.request()


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def _saved(params: types.DidSaveTextDocumentParams) -> None:
    # Saving may have changed the encoding.
    if server.path_of(params.text_document.uri) in server.buffers:
        server.read_buffer(params.text_document.uri, rescan=True)


@server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
def _files_changed(params: types.DidChangeWatchedFilesParams) -> None:
    if any(server.could_matter(change.uri) for change in params.changes):
        server.scheduler.request()


@server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
def _folders_changed(_: types.DidChangeWorkspaceFoldersParams) -> None:
    server.scheduler.request()


@server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
def _configured(params: types.DidChangeConfigurationParams) -> None:
    server.configure(params.settings)


@server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([types.CodeActionKind.QuickFix]))
async def _code_actions(params: types.CodeActionParams) -> list[types.CodeAction] | None:
    path, kinds = server.path_of(params.text_document.uri), params.context.only
    if path is None or (kinds and types.CodeActionKind.QuickFix not in kinds):
        return None
    if not server.declared("text_document.code_action.code_action_literal_support"):
        return None
    actions = await server.ask(lambda linter: linter.actions(path, params.range))
    for action in actions or ():
        fit(action.diagnostics or (), server.declared)
    return actions


@server.feature(types.TEXT_DOCUMENT_HOVER)
async def _hover(params: types.HoverParams) -> types.Hover | None:
    path = server.path_of(params.text_document.uri)
    text = path and await server.ask(lambda linter: linter.hover(path, params.position))
    if not text:
        return None
    if types.MarkupKind.Markdown in (server.declared("text_document.hover.content_format") or ()):
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text))
    return types.Hover(types.MarkupContent(types.MarkupKind.PlainText, as_plain_text(text)))
