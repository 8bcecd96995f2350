"""Custom model code is found in the hub caches, or a table entry stands in for it."""

import pytest

from support.projects import case, edited, lint, write

FOLDER = "models/glm-4-9b-chat"


@pytest.fixture
def by_hub_id(tmp_path, monkeypatch):
    """The GLM-4 project as its author had it, and the model's files."""
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
    files = edited(case("glm4-lora-zero3"), "glm4_lora_sft_ds3.yaml", FOLDER, "THUDM/glm-4-9b-chat")
    model = {name.removeprefix(f"{FOLDER}/"): files.pop(name) for name in list(files) if name.startswith(FOLDER)}
    return files, model


def crash(findings):
    (finding,) = (finding for finding in findings if finding.code == "TL102")
    assert finding.severity == "error"
    return finding


@pytest.mark.parametrize(
    "place",
    [
        "hf/hub/models--THUDM--glm-4-9b-chat/snapshots/abc",
        "hf/hub/models--zai-org--glm-4-9b-chat/snapshots/abc",
        "modelscope/hub/ZhipuAI/glm-4-9b-chat",
        "modelscope/models/ZhipuAI--glm-4-9b-chat/snapshots/master",
    ],
)
def test_the_cached_file_is_cited(tmp_path, by_hub_id, place):
    files, model = by_hub_id
    write(tmp_path / place, model)
    finding = crash(lint(tmp_path / "project", files))
    assert finding.span.path == str(tmp_path / place / "modeling_chatglm.py")


def test_the_cached_file_beats_the_table(tmp_path, by_hub_id):
    files, model = by_hub_id
    mended = edited(model, "modeling_chatglm.py", "use_reentrant=False", "use_reentrant=True")
    write(tmp_path / "hf/hub/models--THUDM--glm-4-9b-chat/snapshots/abc", mended)
    assert not [finding for finding in lint(tmp_path / "project", files) if finding.code == "TL102"]


def test_a_table_entry_stands_in_and_says_so(tmp_path, by_hub_id):
    finding = crash(lint(tmp_path / "project", by_hub_id[0]))
    assert any("table entry" in reason.text for reason in finding.related)
