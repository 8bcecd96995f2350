import pytest

from trainlint.knowledge.renames import rename_of
from trainlint.knowledge.signatures import DISTRIBUTIONS, signature
from trainlint.knowledge.tables import coverage, load
from trainlint.model import Truth, Versions
from trainlint.sources.pins import parse_target

ARGUMENTS = "transformers.TrainingArguments"


def versions(pins):
    return Versions({version.library: version for version in map(parse_target, pins.split())})


@pytest.mark.parametrize(
    ("pin", "releases", "has_gap"),
    [
        ("transformers==4.57.6", ("4.57.6",), False),
        ("transformers==4.57.3", ("4.57.0", "4.57.6"), False),
        ("transformers>=4.56,<4.57.4", ("4.56.0", "4.56.2", "4.57.0", "4.57.6"), False),
        ("transformers>=4.57.6,<5", ("4.57.6",), False),
        ("transformers==4.20.0", ("4.26.0",), True),
        ("llamafactory==0.9.2.dev0", ("0.9.1", "0.9.2"), False),
        ("llamafactory==0.8.4.dev0", ("0.8.3", "0.9.0"), False),
        ("llamafactory>0.9.1,<=0.9.3", ("0.9.2", "0.9.3"), False),
    ],
)
def test_the_releases_that_stand_for_a_version(pin, releases, has_gap):
    version = parse_target(pin)
    covered = coverage(version.library, version)
    assert (covered.releases, bool(covered.gap)) == (releases, has_gap)


@pytest.mark.parametrize(
    ("key", "pins", "name", "expected"),
    [
        (ARGUMENTS, "transformers==4.50.3", "evaluation_strategy", Truth.YES),
        (ARGUMENTS, "transformers==4.51.0", "evaluation_strategy", Truth.NO),
        (ARGUMENTS, "transformers>=4.51", "evaluation_strategy", Truth.NO),
        (ARGUMENTS, "transformers>=4.45", "evaluation_strategy", Truth.UNKNOWN),
        (ARGUMENTS, "transformers==99.0", "evaluation_strategy", Truth.UNKNOWN),
        (ARGUMENTS, "transformers==4.40.2", "eval_strategy", Truth.NO),
        (ARGUMENTS, "transformers==5.23.0", "gradient_checkpointing", Truth.YES),
        (ARGUMENTS, "transformers==4.57.6", "_n_gpu", Truth.NO),
        (ARGUMENTS, "", "learning_rate", Truth.YES),
        (ARGUMENTS, "transformers==99.0", "learning_rate", Truth.YES),
        (ARGUMENTS, "", "learning_rte", Truth.UNKNOWN),
        ("transformers.Trainer", "transformers==4.57.6", "tokenizer", Truth.YES),
        ("transformers.Trainer", "transformers==5.0.0", "tokenizer", Truth.NO),
        ("trl.SFTTrainer", "trl==0.12.0", "dataset_text_field", Truth.YES),
        ("trl.SFTTrainer", "trl==0.13.0", "dataset_text_field", Truth.NO),
        ("trl.SFTTrainer", "trl==0.15.2", "tokenizer", Truth.YES),
        ("trl.SFTConfig", "trl==0.20.0", "max_seq_length", Truth.NO),
        ("trl.SFTConfig", "trl==0.20.0 transformers==4.54.1", "evaluation_strategy", Truth.NO),
        ("trl.SFTConfig", "trl==0.20.0", "evaluation_strategy", Truth.UNKNOWN),
        ("trl.KTOTrainer", "trl==0.26.0", "ref_model", Truth.YES),
        ("trl.GKDTrainer", "trl==0.11.0", "anything", Truth.YES),
        ("peft.LoraConfig", "peft==0.8.2", "use_dora", Truth.NO),
        ("llamafactory.train", "llamafactory==0.8.3", "enable_liger_kernel", Truth.NO),
        ("llamafactory.train", "llamafactory==0.9.2.dev0", "use_reentrant_gc", Truth.UNKNOWN),
        ("llamafactory.train", "llamafactory==0.9.2", "use_reentrant_gc", Truth.YES),
        ("swift.sft", "ms-swift==2.3.2", "sft_type", Truth.YES),
        ("swift.rlhf", "ms-swift==4.6.0", "sft_type", Truth.NO),
    ],
)
def test_accepts(key, pins, name, expected):
    assert signature(key, versions(pins)).accepts(name) is expected


def test_a_name_that_no_release_has_is_a_maybe_beyond_the_tables():
    rejected = signature(ARGUMENTS, versions("transformers==99.0")).rejects("learning_rte")
    assert rejected.holds is Truth.MAYBE
    assert "tables end at transformers" in rejected.why_unknown


@pytest.mark.parametrize(
    ("pins", "name", "values", "is_open"),
    [
        ("trl==0.21.0 transformers==4.55.0", "gradient_checkpointing", (False,), False),
        ("trl==0.22.0 transformers==4.55.0", "gradient_checkpointing", (True,), False),
        ("trl>=0.21,<0.23 transformers==4.55.0", "gradient_checkpointing", (False, True), False),
        ("trl==0.22.0", "adam_beta2", (0.999,), False),
        ("trl==0.22.0 transformers==4.55.0", "no_such_name", (), True),
    ],
)
def test_defaults(pins, name, values, is_open):
    default = signature("trl.SFTConfig", versions(pins)).default(name)
    assert (default.values, default.open) == (values, is_open)


def test_a_default_that_has_changed_before_is_not_certain_in_a_newer_release():
    newer = signature("trl.GRPOConfig", versions("trl==99.0"))
    assert not newer.default("beta").known
    assert newer.default("num_generations").value == 8


def test_kinds_order_and_deciding_library():
    config = signature("trl.SFTConfig", versions("trl==0.20.0 transformers==4.54.1"))
    assert [config.kind(name) for name in ("bf16", "max_length", "learning_rate")] == ["bool", "int", "float"]
    assert config.positional[0] == "output_dir"
    assert (config.library("evaluation_strategy"), config.library("max_seq_length")) == ("transformers", "trl")
    assert config.releases_accepting("evaluation_strategy")[-1] == "4.50.3"
    assert config.default("packing").reasons[0].text == "default in trl 0.20.0"


@pytest.mark.parametrize(
    ("key", "pins"), [("trl.GRPOConfig", "trl==0.13.0"), ("trl.Other", ""), ("numpy.array", ""), ("trl", "")]
)
def test_no_signature(key, pins):
    assert signature(key, versions(pins)) is None


def test_every_rename_is_between_tabled_names():
    tables = [load(library) for library in DISTRIBUTIONS.values()]
    tabled = {name for table in tables for key in table if key != "releases" for name in table[key]["parameters"]}
    named = {name for old in load("renames")["names"] for name in (old, *rename_of(old).to)}
    assert named - tabled == set()
