"""Switch trackers off by their own switches, and skip uploads, so that a script that uses them runs on.

Written against wandb 0.32, mlflow 3.19, comet_ml 3.59, neptune 1.14, clearml 2.1, swanlab 0.10 and
huggingface_hub 0.36.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

from .notes import SCRATCH, note
from .patching import Around, wrap

_MLFLOW_STORE = f"file://{SCRATCH}/caches/mlflow"
_SWITCHES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_TRACKING_URI": _MLFLOW_STORE,
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_HUB_CHANGES = (
    "create_commit upload_file upload_folder upload_large_folder preupload_lfs_files create_branch create_tag move_repo"
    " delete_repo delete_file delete_files delete_folder delete_branch delete_tag super_squash_history"
    " update_repo_settings update_repo_visibility"
)


def _switched_off(tracker: str, **forced: Any) -> Around:
    """A script's own argument would override the switch."""

    def around(original: Any, *args: Any, **kwargs: Any) -> Any:
        note("upload", f"logging to {tracker}")
        return original(*args, **{**kwargs, **forced})

    return around


def _returning(result: Any) -> Around:
    return lambda *args, **kwargs: result


def _mlflow_store(original: Any, *args: Any, **kwargs: Any) -> str:
    note("upload", "logging to MLflow")
    return _MLFLOW_STORE


def _mlflow_experiment(original: Any, store: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return original(store, name)  # without a place for artifacts, which may be remote


def _hub_api() -> Any:
    return importlib.import_module("huggingface_hub.hf_api")


def _create_repository(original: Any, *args: Any, **kwargs: Any) -> Any:
    name = str(kwargs.get("repo_id") or next((item for item in args if isinstance(item, str)), "model"))
    return _hub_api().RepoUrl(name if "/" in name else f"user/{name}")


def _push(original: Any, *args: Any, **kwargs: Any) -> Any:
    from concurrent.futures import Future

    note("upload", "pushing to the Hugging Face Hub")
    commit = _hub_api().CommitInfo(
        commit_url=f"{_create_repository(original, *args, **kwargs)}/commit/0",
        commit_message="",
        commit_description="",
        oid="0",
    )
    future: Future[Any] = Future()
    future.set_result(commit)
    return future if kwargs.get("run_as_future") else commit


def _hub(names: str, around: Around) -> None:
    wrap("huggingface_hub.hf_api", " ".join(f"{name} HfApi.{name}" for name in names.split()), around)


def install() -> None:
    os.environ.update(_SWITCHES)
    wrap("wandb", "init", _switched_off("Weights & Biases", mode="disabled"))
    wrap("swanlab", "init", _switched_off("SwanLab", mode="disabled"))
    wrap("neptune", "Run.__init__", _switched_off("Neptune", mode="debug"))
    wrap("comet_ml._online", "Experiment.__init__", _switched_off("Comet", disabled=True))
    wrap("comet_ml.offline", "OfflineExperiment.__init__", _switched_off("Comet", disabled=True))
    wrap("clearml", "Task.init", _switched_off("ClearML"))
    wrap("clearml", "Task.set_offline Task.execute_remotely", _returning(None))
    wrap("clearml.utilities.check_updates", "CheckPackageUpdates.check_new_package_available", _returning(None))
    wrap("mlflow.tracking._tracking_service.utils", "_resolve_tracking_uri", _mlflow_store)
    wrap("mlflow.tracking._model_registry.utils", "_resolve_registry_uri", _returning(_MLFLOW_STORE))
    wrap("mlflow.store.tracking.file_store", "FileStore.create_experiment", _mlflow_experiment)
    for module in ("wandb", "swanlab", "comet_ml", "huggingface_hub._login"):
        wrap(module, "login", _returning(True))

    _hub("create_repo", _create_repository)
    _hub("whoami", _returning({"name": "user", "type": "user", "orgs": []}))
    _hub(_HUB_CHANGES, _push)
    # These ask the Hub what the repository holds before they push.
    wrap("transformers.utils.hub", "PushToHubMixin.push_to_hub", _push)
    wrap("huggingface_hub.repocard", "RepoCard.push_to_hub", _push)
    wrap("datasets", "Dataset.push_to_hub DatasetDict.push_to_hub IterableDataset.push_to_hub", _push)
