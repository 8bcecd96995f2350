import io
import json
import tarfile
import textwrap
import zipfile

import pytest
from packaging.version import Version

from tables.archive import Archive
from tables.arguments import Library, argument_table, classes
from tables.deepspeed import schema_table
from tables.download import sample
from tables.layers import layer_table
from tables.timeline import timeline, write_table


def wheel(folder, version, files):
    path = folder / f"library-{version}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, source in files.items():
            archive.writestr(name, textwrap.dedent(source))
    return Archive(version, path)


def read_class(folder, source, other=""):
    release = wheel(folder, "1.0", {"lib/a.py": source, "lib/experimental/b.py": other})
    entry = argument_table(Library(".*", classes("lib", "A")), [release])["lib.A"]
    return entry["shape"]["1.0"], {name: changes["1.0"] for name, changes in entry["parameters"].items()}


def test_dataclass_fields(tmp_path):
    source = """
        from transformers import TrainingArguments as Base
        raise SystemExit("this file is never run")
        @dataclass
        class A(Base):
            rate: Optional[float] = field(default=1e-4, metadata={"aliases": ["--learning-rate"]})
            names: list[str] | str = field(default_factory=list)
            mode: Literal["a", "b"] = choose()
            derived: int = field(default=0, init=False)
            shared: ClassVar[int] = 1
    """
    shape, parameters = read_class(tmp_path, source)
    assert shape == {"base": "transformers.TrainingArguments", "open": False, "positional": ["rate", "names", "mode"]}
    assert parameters == {
        "learning_rate": {"kind": "float"},
        "mode": {"kind": "str", "flag": ["a", "b"]},
        "names": {"kind": "list", "default": []},
        "rate": {"kind": "float", "default": 1e-4, "flag": "float"},
    }


def test_enums_and_what_the_parser_demands(tmp_path):
    source = """
        class Mode(ExplicitEnum):
            ON = "on"
            OFF = "off"
        @dataclass
        class A:
            mode: Union[Mode, str] = "on"
            switch: bool = False
            needs_value: Optional[bool] = None
            own_nargs: Optional[bool] = field(default=None, metadata={"nargs": "?"})
            listed: str = field(default="a", metadata={"choices": ["a", "b"]})
            mixed: Union[int, str, None] = None
    """
    _, parameters = read_class(tmp_path, source)
    demands = {name: one.get("enum") or one.get("flag") for name, one in parameters.items()}
    expected = {"mode": ["on", "off"], "switch": "switch", "needs_value": "bool", "listed": ["a", "b"]}
    assert demands == expected | {"own_nargs": None, "mixed": None}


def test_a_removed_parameter_may_live_on_as_an_attribute(tmp_path):
    old = wheel(tmp_path, "1", {"lib/a.py": "class A:\n def __init__(self, x, y): ..."})
    new = wheel(tmp_path, "2", {"lib/a.py": "class A:\n def __init__(self):\n  self.x = 1"})
    assert argument_table(Library(".*", classes("lib", "A")), [old, new])["lib.A"]["kept"] == {"1": [], "2": ["x"]}


@pytest.mark.parametrize(
    ("source", "names", "is_open"),
    [
        (
            "class A:\n @deprecate_kwarg('old', '2.0')\n def __init__(self, new, *, k=1): ...",
            {"old", "new", "k"},
            False,
        ),
        ("class A:\n def __init__(self, x, **kwargs): self.rest = kwargs", {"x"}, True),
        ("from elsewhere import Base\n@dataclass\nclass A(Base):\n x: int = 1", {"x"}, True),
        (
            "with quiet():\n from .experimental.b import A as _A\n"
            "class A(_A):\n def __init__(self, *args, **kwargs): super().__init__(*args, **kwargs)",
            {"moved"},
            False,
        ),
    ],
)
def test_constructors(tmp_path, source, names, is_open):
    shape, parameters = read_class(tmp_path, source, other="class A:\n def __init__(self, moved): ...")
    assert (set(parameters), shape["open"]) == (names, is_open)


def test_deepspeed_models(tmp_path):
    files = {
        "deepspeed/runtime/constants.py": 'DUMP = "dump_state"',
        "deepspeed/runtime/config.py": "_REMOVED_TOP_LEVEL_CONFIG_KEYS = {'amp': ''}\nget(param_dict, DUMP, 0)",
        "deepspeed/runtime/lr_schedules.py": "class WarmupLR:\n def __init__(self, optimizer, total, low=0): ...",
        "deepspeed/runtime/zero/config.py": """
            class Stage(int, Enum):
                off = 0
                on = 1
            class DeepSpeedZeroConfig(DeepSpeedConfigModel):
                stage: Stage = 0
                size: int = Field(5, ge=0, alias="stage3_size")
                old: bool = Field(None, json_schema_extra={"deprecated": True, "new_param": "size"})
        """,
    }
    table = schema_table([wheel(tmp_path, version, files) for version in ("0.14.0", "0.15.0")])
    keys = table["keys"]
    assert keys["zero_optimization.stage3_size"] == {
        "0.14.0": {"$ref": "#/$defs/number", "minimum": 0},
        "0.15.0": {"$ref": "#/$defs/int", "minimum": 0},
    }
    assert keys["zero_optimization.stage"] == {"0.14.0": {"enum": [0, 1]}}
    assert keys["zero_optimization.old"]["0.14.0"]["x-excludes"] == ["size", "stage3_size"]
    assert ["x-nullable" in fragment for fragment in keys["zero_optimization.old"].values()] == [True, False]
    assert (keys["dump_state"], keys["amp"]) == ({"0.14.0": {}}, {"0.14.0": {"not": {}}})
    assert table["schedulers"]["WarmupLR"]["0.14.0"]["required"] == ["total"]


def test_layers_are_a_union_over_releases(tmp_path):
    def model(name, code):
        folder = f"transformers/models/{name}"
        return {
            f"{folder}/configuration_{name}.py": f'class C:\n    model_type = "{name}"',
            f"{folder}/modeling_{name}.py": code,
        }

    old = model("a", "\nclass Old(nn.Module):\n ...\nclass Out(ModelOutput):\n ...")
    new = model("a", "\nclass New(nn.Module):\n ...")
    new |= model("b", "from ..a.modeling_a import New\nclass B(nn.Module):\n tower = AutoModel.from_config(c)")
    assert layer_table([wheel(tmp_path, "1", old), wheel(tmp_path, "2", new)]) == {
        "a": {"types": ["a"], "classes": ["New", "Old"], "uses": [], "open": False},
        "b": {"types": ["b"], "classes": ["B"], "uses": ["a"], "open": True},
    }


def test_reads_an_sdist(tmp_path):
    path = tmp_path / "lib-1.0.tar.gz"
    with tarfile.open(path, "w:gz") as sdist:
        member = tarfile.TarInfo("lib-1.0/src/lib/a.py")
        member.size = 5
        sdist.addfile(member, io.BytesIO(b"x = 1"))
    assert Archive("1.0", path).sources(lambda name: True) == {"lib/a.py": "x = 1"}


@pytest.mark.parametrize(
    ("ends", "expected"), [(False, "1.0.0.post1 1.0.1 1.0.2 1.1.0"), (True, "1.0.0.post1 1.0.2 1.1.0")]
)
def test_sampling(ends, expected):
    versions = [Version(text) for text in ["1.0.0", "1.0.0.post1", "1.0.1", "1.0.2", "1.1.0"]]
    assert " ".join(map(str, sample(versions, ends))) == expected


def test_a_timeline_keeps_only_changes(tmp_path):
    changes = timeline({"1": None, "2": 0, "3": 0, "4": False, "5": None})
    write_table(tmp_path / "table.json", {"name": changes}, depth=1)
    assert (tmp_path / "table.json").read_text() == '{\n"name":{"2":0,"4":false,"5":null}\n}\n'
    assert json.loads((tmp_path / "table.json").read_text()) == {"name": changes}
