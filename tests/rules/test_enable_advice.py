"""TL103 speaks only where its advice can be followed, and names the place that decides the mode."""

import pytest

from support.projects import case, edited, lint

OLD = case("use-checkpoint-mode-cannot-be-set-on-4-34", "healthy")
LAUNCH = "deepspeed train.py --output_dir out --bf16 True --deepspeed configs/zero3.json"
BARE = edited(OLD, "requirements.txt", "4.34.0", "4.57.6") | {"run.sh": LAUNCH}
STATED = edited(BARE, "train.py", "_enable()", '_enable(gradient_checkpointing_kwargs={"use_reentrant": True})')


def advice(root, files):
    return [finding.help for finding in lint(root, files) if finding.code == "TL103"]


@pytest.mark.parametrize(
    ("files", "start"),
    [
        (BARE, 'pass `{"use_reentrant": True}` to the call'),
        (
            STATED | {"run.sh": f"{LAUNCH} --gradient_checkpointing"},
            "set the trainer's `gradient_checkpointing_kwargs`",
        ),
    ],
)
def test_the_advice_names_the_last_to_enable_checkpointing(tmp_path, files, start):
    (text,) = advice(tmp_path, files)
    assert text.startswith(start)


def test_no_upgrade_reverses_kwargs_that_only_omit_the_mode(tmp_path):
    assert advice(tmp_path, edited(BARE, "train.py", "_enable()", '_enable({"preserve_rng_state": False})')) == []


def test_a_call_that_a_later_one_replaces_gets_no_advice(tmp_path):
    twice = "_enable(); model.gradient_checkpointing_enable()"
    assert len(advice(tmp_path, edited(BARE, "train.py", "_enable()", twice))) == 1


def test_no_upgrade_reverses_a_mode_on_transformers_5(tmp_path):
    files = edited(edited(BARE, "train.py", "_enable()", "_enable({})"), "requirements.txt", "4.57.6", "5.0.0")
    assert advice(tmp_path, files) == []


def test_no_upgrade_reverses_a_mode_that_the_models_code_chooses(tmp_path):
    model = "models/glm-4-9b-chat/modeling_chatglm.py"
    files = edited(case("glm4-lora-zero3"), model, "use_reentrant=False", "use_reentrant=None")
    files = BARE | {name: text for name, text in files.items() if name.startswith("models/")}
    files = edited(files, "train.py", '"base"', '"models/glm-4-9b-chat", trust_remote_code=True')
    assert advice(tmp_path, edited(files, "train.py", '"q_proj", "v_proj"', '"query_key_value"')) == []
