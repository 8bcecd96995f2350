"""Native code opens files without Python, so each of its entry points is handed a path that the view has chosen."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import stat
import sys
import types
from collections.abc import Callable
from typing import Any

from . import view
from .notes import SCRATCH, refusal, system
from .patching import Around, on_import, wrap

_SQLITE_ATTACH = 24


def _temporary() -> str:
    system.mkdir(folder := f"{SCRATCH}/tmp/{os.urandom(6).hex()}")
    return folder


def _read(path: str) -> str:
    """The path itself wherever that gives the same, since some of these arguments may be names and not paths."""
    try:
        place = view.find(path)
        if not place.own and place.content == place.path and system.path.samestat(system.stat(path), os.stat(path)):
            return path
    except OSError:
        pass
    if not os.path.exists(path):
        return f"{SCRATCH}/removed/{path}" if system.access(path, os.F_OK) else path
    if not (place.own and stat.S_ISDIR(place.mode)):
        return place.content
    gathered = _temporary()  # the folder's entries lie in two places
    for name in view.entries(place):
        system.symlink(_read(f"{place.path}/{name}"), f"{gathered}/{name}")
    return gathered


def _write(path: str) -> str:
    return view.writable(path, keep=False)


def _update(path: str) -> str:
    return view.writable(path, keep=True)


def _create(path: str) -> str:
    with view.changing():
        return view.create(path).slot


def _with_suffixes(path: str) -> str:
    """dbm adds its own."""
    for existing in filter(os.path.isfile, (path + suffix for suffix in ("", ".db", ".dir", ".pag"))):
        _update(existing)
    with view.changing():
        return view.vacancy(path, follow=True).slot


def _by_mode(mode: Any) -> Callable[[str], str]:
    mode = mode.decode() if isinstance(mode, bytes) else str(mode)
    if mode in ("r", "rb"):
        return _read
    return _create if mode in ("x", "w-") else _write if mode.startswith("w") else _update


class _Argument:
    """A parameter, by its position and the names that it has had."""

    def __init__(self, position: int, names: str) -> None:
        self.position, self.names = position, names.split()

    def get(self, args: tuple[Any, ...], kwargs: dict[str, Any], default: Any = None) -> Any:
        named = (kwargs[name] for name in self.names if name in kwargs)
        return args[self.position] if self.position < len(args) else next(named, default)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], choose: Callable[[str], str]) -> Any:
        expands = str(getattr(function, "__module__", "")).startswith(("pyarrow", "polars"))  # torch takes `~` as it is

        def chosen(value: Any) -> Any:
            if isinstance(value, list):
                return [chosen(item) for item in value]
            if not isinstance(value, (str, os.PathLike)) or not (path := os.fsdecode(value).removeprefix("file://")):
                return value
            if "://" in path:
                raise refusal(f"reaching {path}")
            return value if (new := choose(os.path.expanduser(path) if expands else path)) == path else new

        args = tuple(chosen(value) if index == self.position else value for index, value in enumerate(args))
        return function(*args, **{name: chosen(item) if name in self.names else item for name, item in kwargs.items()})


def _path(position: int, names: str, choose: Callable[[str], str]) -> Around:
    return lambda original, *args, **kwargs: _Argument(position, names).call(original, args, kwargs, choose)


def _path_and_mode(position: int, names: str) -> Around:
    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        mode = _Argument(position + 1, "mode").get(args, kwargs) or "r"
        return _Argument(position, names).call(original, args, kwargs, _by_mode(mode))

    return around


def _mapped(original: Any, *args: Any, **kwargs: Any) -> Any:
    shared = _Argument(1, "shared").get(args, kwargs)
    return _Argument(0, "filename").call(original, args, kwargs, _update if shared else _read)


def _into_folder(position: int, names: str) -> Around:
    """For code that chooses its files' names: it fills an empty folder, and they are then moved."""

    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        argument, empty = _Argument(position, names), _temporary()
        result = argument.call(original, args, kwargs, lambda path: empty)
        folder = os.fspath(argument.get(args, kwargs))
        for inner, _, files in os.walk(empty):
            os.makedirs(destination := folder + inner[len(empty) :], exist_ok=True)
            for name in files:
                os.replace(f"{inner}/{name}", f"{destination}/{name}")
        return [path.replace(empty, folder) for path in result] if isinstance(result, list) else result

    return around


def _memmap(original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """numpy's default mode is for writing, though most jobs only read. A large file is mapped copy-on-write."""
    path, mode = _Argument(0, "filename").get(args, kwargs), _Argument(2, "mode").get(args, kwargs, "r+")
    if mode in ("r+", "readwrite") and isinstance(path, (str, os.PathLike)) and view.is_large(view.find(path)):
        args, kwargs = ((*args[:2], "c", *args[3:]), kwargs) if args[2:] else (args, {**kwargs, "mode": "c"})
    return original(cls, *args, **kwargs)


def _sqlite(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    from urllib.parse import quote, unquote, urlsplit

    path, query = os.fsdecode(database), ""
    if path.startswith("file:"):
        path, query = unquote(urlsplit(path).path), urlsplit(path).query
    if path not in ("", ":memory:") and "mode=memory" not in query:
        with contextlib.suppress(OSError):  # sqlite words the error
            database, place = f"{SCRATCH}/nowhere/database", view.find(path)
            if view.is_large(place, view.COPY_LIMIT):
                database = f"file:{quote(place.content)}?immutable=1"
            elif place.mode or not {"mode=ro", "mode=rw"} & set(query.split("&")):
                database = f"file:{quote(_update(path))}?{query}"  # even a reader leaves files beside a database
                if os.path.exists(f"{place.path}-wal"):
                    _update(f"{place.path}-wal")
        args, kwargs = args[:6], {**kwargs, "uri": True}
    connection = original(database, *args, **kwargs)
    # ATTACH and VACUUM INTO name their files in SQL.
    connection.set_authorizer(lambda action, file, *_: int(action == _SQLITE_ATTACH and file not in ("", ":memory:")))
    return connection


def _lmdb(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    path, in_folder = os.fsdecode(path), _Argument(1, "subdir").get(args, kwargs, True)
    data = f"{path}/data.mdb" if in_folder else path
    if _Argument(2, "readonly").get(args, kwargs) or view.is_large(view.find(data), view.COPY_LIMIT):
        return original(_read(data), **{**kwargs, "subdir": False, "readonly": True, "lock": False})
    if in_folder:
        os.makedirs(path, exist_ok=True)
    return original(os.path.dirname(_update(data)) if in_folder else _update(data), *args, **kwargs)


def _arrow_disk(original: Any, *args: Any, **kwargs: Any) -> Any:
    """pyarrow's own file system, whose class cannot be changed in place."""

    def opening(name: str, choose: Callable[[str], str]) -> Any:
        return lambda *args, **kwargs: _Argument(1, "path").call(getattr(original, name), args, kwargs, choose)

    def delete_dir_contents(disk: Any, path: str, **options: Any) -> None:
        shutil.rmtree(path, ignore_errors=True)
        os.makedirs(path, exist_ok=True)

    methods = {
        **{name: opening(name, _read) for name in ("get_file_info", "open_input_file", "open_input_stream")},
        "open_output_stream": opening("open_output_stream", _write),
        "open_append_stream": opening("open_append_stream", _update),
        "create_dir": lambda disk, path, recursive=True: os.makedirs(path, exist_ok=True),
        "delete_dir": lambda disk, path: shutil.rmtree(path),
        "delete_dir_contents": delete_dir_contents,
        "delete_file": lambda disk, path: os.remove(path),
        "move": lambda disk, src, dest: os.replace(src, dest),
        "copy_file": lambda disk, src, dest: shutil.copyfile(src, dest),
    }
    return type(original.__name__, (original,), methods)(*args, **kwargs)


def _refused(original: Any, *args: Any, **kwargs: Any) -> None:
    raise refusal(f"{original.__name__}, whose writes cannot be redirected")


def _without_tensorflow(compat: Any) -> None:
    """Where this module exists, TensorBoard writes from Python even if TensorFlow is installed."""
    compat.notf = sys.modules["tensorboard.compat.notf"] = types.ModuleType("tensorboard.compat.notf")


def _extension(original: Any, spec: Any, *args: Any) -> Any:
    if view.written(spec.origin):
        spec = copy.copy(spec)
        spec.origin = _read(spec.origin)
    return original(spec, *args)


_ENTRY_POINTS: list[tuple[str, str, Around]] = [
    ("_imp", "create_dynamic", _extension),
    ("_sqlite3", "connect Connection", _sqlite),
    ("_dbm", "open", _path(0, "", _with_suffixes)),
    ("_gdbm", "open", _path(0, "", _with_suffixes)),
    ("ctypes", "CDLL.__init__", _path(1, "name", lambda path: _read(path) if "/" in path else path)),
    ("numpy", "memmap.__new__", _memmap),
    ("torch", "_C.PyTorchFileWriter.__init__", _path(1, "", _write)),
    ("torch", "_C.PyTorchFileReader.__init__", _path(1, "", _read)),
    ("torch", "_C.ScriptModule.save _C.ScriptFunction.save", _path(1, "filename", _write)),
    ("torch", "_C.ScriptModule._save_for_mobile _C._autograd._ProfilerResult.save", _path(1, "filename", _write)),
    ("torch", "_C.import_ir_module", _path(1, "", _read)),
    ("torch", "_C._distributed_c10d.FileStore.__init__", _path(1, "file_name", _update)),
    ("torch", "from_file UntypedStorage.from_file", _mapped),
    ("safetensors._safetensors_rust", "serialize_file", _path(1, "filename", _write)),
    ("safetensors._safetensors_rust", "safe_open _safe_open_handle", _path(0, "filename", _read)),
    ("tokenizers", "Tokenizer.save", _path(1, "path", _write)),
    ("tokenizers", "Tokenizer.from_file", _path(0, "path", _read)),
    ("tokenizers", "Tokenizer.train", _path(1, "files", _read)),
    ("tokenizers", "models.Model.save", _into_folder(1, "folder")),
    ("sentencepiece", "SentencePieceProcessor.LoadFromFile", _path(1, "arg filename", _read)),
    ("sentencepiece", "SentencePieceTrainer._Train", _refused),
    ("pyarrow.lib", "OSFile memory_map", _path_and_mode(0, "path")),
    ("pyarrow.lib", "create_memory_map output_stream", _path(0, "path source", _write)),
    ("pyarrow.lib", "input_stream", _path(0, "source", _read)),
    ("pyarrow.ipc", "RecordBatchStreamWriter.__init__ RecordBatchFileWriter.__init__", _path(1, "sink", _write)),
    ("pyarrow.ipc", "RecordBatchStreamReader.__init__ RecordBatchFileReader.__init__", _path(1, "source", _read)),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", _path(1, "where", _write)),
    ("pyarrow.parquet.core", "ParquetFile.__init__ ParquetDataset.__init__", _path(1, "source path_or_paths", _read)),
    ("pyarrow.parquet.core", "read_schema", _path(0, "where", _read)),
    ("pyarrow._feather", "write_feather", _path(1, "dest", _write)),
    ("pyarrow._feather", "FeatherReader", _path(0, "source", _read)),
    ("pyarrow._csv", "write_csv", _path(1, "output_file", _write)),
    ("pyarrow._csv", "CSVWriter", _path(0, "sink", _write)),
    ("pyarrow._csv", "read_csv open_csv", _path(0, "input_file", _read)),
    ("pyarrow._json", "read_json open_json", _path(0, "input_file", _read)),
    ("pyarrow.orc", "ORCWriter.__init__", _path(1, "where", _write)),
    ("pyarrow.dataset", "write_dataset", _into_folder(1, "base_dir")),
    ("pyarrow.dataset", "dataset", _path(0, "source", _read)),
    ("pyarrow.fs", "LocalFileSystem", _arrow_disk),
    ("pyarrow.fs", "copy_files", _refused),
    ("polars", "DataFrame.write_csv DataFrame.write_ipc DataFrame.write_ipc_stream", _path(1, "file", _write)),
    ("polars", "DataFrame.write_json DataFrame.write_ndjson DataFrame.write_parquet", _path(1, "file", _write)),
    ("polars", "LazyFrame.sink_csv LazyFrame.sink_ipc", _path(1, "path", _write)),
    ("polars", "LazyFrame.sink_ndjson LazyFrame.sink_parquet", _path(1, "path", _write)),
    ("polars", "read_csv read_ipc read_json read_ndjson read_parquet", _path(0, "source", _read)),
    ("polars", "scan_csv scan_ipc scan_ndjson scan_parquet", _path(0, "source", _read)),
    ("h5py", "File.__init__", _path_and_mode(1, "name")),
    ("lmdb", "open Environment", _lmdb),
    ("cv2", "imwrite VideoWriter", _path(0, "filename", _write)),
    ("cv2", "imread", _path(0, "filename", _read)),
    ("soundfile", "SoundFile.__init__", _path_and_mode(1, "file")),
]


def install() -> None:
    for entry_point in _ENTRY_POINTS:
        wrap(*entry_point)
    on_import("tensorboard.compat", _without_tensorflow)
