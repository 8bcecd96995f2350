import sys

import pytest

from support.projects import write
from trainlint.model import Span, Versions
from trainlint.sources.pins import parse_target, resolve_versions, site_packages, with_framework_ranges
from trainlint.sources.workspace import Workspace

REQUIREMENTS = "requirements.txt"


@pytest.fixture(autouse=True)
def no_active_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "active"))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)


def resolved(root, files, start=".", **options):
    return resolve_versions(Workspace(), str(write(root, files) / start), str(root), **options)


def spelt(versions):
    return "; ".join(sorted(map(str, versions.libraries.values())))


def installed(prefix, *names):
    return {f"{prefix}/lib/python3.11/site-packages/{name}.dist-info/METADATA": "" for name in names}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("requests==2.0\n# torch==1.0\ntorch\ntorchvision==0.1\n--index-url x", ""),
        ("torch>2,<1\npeft=0.5\ntrl==x", ""),
        ("Torch[x] == 2.1.0+cu121  # why", "torch 2.1.0+cu121"),
        ("torch==2.1.0 \\\n    --hash=sha256:00", "torch 2.1.0"),
        ("# a comment \\\npeft==0.5.0", "peft 0.5.0"),
        ("flash_attn==2.7.4.post1 --no-build-isolation", "flash-attn 2.7.4.post1"),
        ("llmtuner==0.7.1\nms_swift==3.0.0", "llamafactory 0.7.1; ms-swift 3.0.0"),
        ("pytorch-lightning>=2,!=2.1,<=2.2", "lightning >=2.0.0,<=2.2.0"),
        ("torch~=2.1.1\npeft~=0.5\ntrl==0.9.*", "peft >=0.5.0,<1.0.0; torch >=2.1.1,<2.2.0; trl >=0.9.0,<0.10.0"),
        ("flash-attn>2.5.9.post1", "flash-attn >=2.5.9"),
        ("pytorch=2.1.0=py3.10_cuda12", "torch 2.1.0"),
        ("git+https://github.com/huggingface/peft.git@v0.5.0", "peft 0.5.0"),
        ("-e git+ssh://git@example.org/me/fork@v0.5.0#egg=peft", "peft 0.5.0"),
        ("trl[x] @ git+https://github.com/huggingface/trl@v0.9.6", "trl 0.9.6"),
        ("git+https://github.com/huggingface/peft.git@13e53fc", ""),
        ("git+https://github.com/huggingface/transformers@v4.49.0-Gemma-3", ""),
        ("https://example.org/v2/flash_attn-2.6.3+cu123torch2.4-cp310-cp310-linux_x86_64.whl", "flash-attn 2.6.3"),
        ("deepspeed==0.15.4; sys_platform != 'darwin'", "deepspeed 0.15.4"),
        ("torch==2.1.0; os_name == 'a'\ntorch==2.4.0; os_name != 'a'", "torch >=2.1.0,<=2.4.0"),
        ("torch==2.1.0; os_name == 'a'\ntorch; os_name != 'a'", ""),
    ],
)
def test_requirement_lines(tmp_path, line, expected):
    assert spelt(resolved(tmp_path, {REQUIREMENTS: line})) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {REQUIREMENTS: "-r a/b.txt\ntorch", "a/b.txt": "-c c.txt", "a/c.txt": "torch==2.1.0\n-r b.txt"},
            "torch 2.1.0",
        ),
        ({"requirements/base.txt": "torch==2.1.0"}, "torch 2.1.0"),
        ({REQUIREMENTS: "torch==2.1.0\r\n".encode("utf-16")}, "torch 2.1.0"),
        ({"uv.lock": '[[package]]\nname = "torch"\nversion = "2.1.0"', REQUIREMENTS: "torch>=2"}, "torch 2.1.0"),
        ({"pylock.toml": '[[packages]]\nname = "trl"\nversion = "0.9.6"'}, "trl 0.9.6"),
        ({"Pipfile.lock": '{"default": {"torch": {"version": "==2.1.0"}}}'}, "torch 2.1.0"),
        (
            {"pyproject.toml": '[project]\ndependencies = ["trl>=0.9"]\noptional-dependencies.a = ["peft==0.5.0"]'},
            "peft 0.5.0; trl >=0.9.0",
        ),
        (
            {"pyproject.toml": '[tool.poetry.dependencies]\ntorch = "^2.1"\npeft = "^0.5.1"\ntrl.version = "0.9.6"'},
            "peft >=0.5.1,<0.6.0; torch >=2.1.0,<3.0.0; trl 0.9.6",
        ),
        ({"setup.py": '_deps = ["trl==0.9.6"]\nsetup(install_requires=["torch>=2"])'}, "torch >=2.0.0; trl 0.9.6"),
        ({"setup.py": 'deps = ["torch>=2"]\nif old:\n    deps.append("torch==2.1.0")'}, "torch >=2.0.0"),
        ({"setup.cfg": "[options]\ninstall_requires =\n    torch==2.1.0\n[x]\ny =\n    trl==1.0"}, "torch 2.1.0"),
        (
            {"environment.yml": "dependencies:\n- pytorch::pytorch=2.1\n- numpy 1.26.4 py_0\n- pip:\n  - trl==0.9.6"},
            "numpy 1.26.4; torch >=2.1.0,<2.2.0; trl 0.9.6",
        ),
        ({"pyproject.toml": "[", "setup.py": "(", "Pipfile.lock": "[]", "env.yml": "dependencies: ["}, ""),
        ({REQUIREMENTS: "torch==2.1.0", "requirements-new.txt": "torch==2.4.0"}, "torch >=2.1.0,<=2.4.0"),
        ({REQUIREMENTS: "torch==2.1.0", "requirements-new.txt": "torch>=2.4"}, "torch >=2.1.0"),
        ({REQUIREMENTS: "torch>=2", "requirements-npu.txt": "torch==2.1.0"}, "torch >=2.0.0"),
        (
            {"setup.py": 'setup(name="llamafactory")', "src/llamafactory/extras/env.py": 'VERSION = "0.9.2.dev0"'},
            "llamafactory 0.9.2.dev0",
        ),
        ({"pyproject.toml": '[project]\nname = "axolotl"', "VERSION": "0.14.0\n"}, "axolotl 0.14.0"),
    ],
)
def test_manifests(tmp_path, files, expected):
    assert spelt(resolved(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("near", "far", "expected"),
    [
        ("trl==0.9.6", "trl==0.8.0\npeft==0.5.0", "peft 0.5.0; trl 0.9.6"),
        ("trl>=0.8", "trl==0.9.6", "trl 0.9.6"),
        ("trl>=0.10", "trl==0.9.6", "trl >=0.10.0"),
        ("git+https://github.com/huggingface/trl", "trl==0.9.6", ""),
    ],
)
def test_the_nearest_pin_wins(tmp_path, near, far, expected):
    assert spelt(resolved(tmp_path, {f"a/{REQUIREMENTS}": near, REQUIREMENTS: far, "a/b/x": ""}, "a/b")) == expected


def test_nothing_above_the_root_counts(tmp_path):
    write(tmp_path, {REQUIREMENTS: "trl==0.9.6"})
    assert spelt(resolved(tmp_path / "project", {"train.py": ""})) == ""


@pytest.mark.parametrize(
    ("name", "content", "source", "literal"),
    [
        (REQUIREMENTS, "numpy\ntrl==0.9.6  # why", (2, 1, 2, 11), (2, 6, 2, 11)),
        ("pyproject.toml", '[project]\n# "trl==0.9.6"\ndependencies = ["trl==0.9.6"]', (3, 18, 3, 28), (3, 23, 3, 28)),
        ("setup.py", 'setup(author="名", install_requires=["trl==0.9.6"])', (1, 38, 1, 48), (1, 43, 1, 48)),
    ],
)
def test_a_version_cites_its_pin(tmp_path, name, content, source, literal):
    version, path = resolved(tmp_path, {name: content})["trl"], str(tmp_path / name)
    assert (version.source.span, version.literal) == (Span(path, *source), Span(path, *literal))


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("", "peft 0.12.0; torch 2.4.0+cpu"),
        ("torch>=2\ntrl==0.9.6", "peft 0.12.0; torch 2.4.0+cpu; trl 0.9.6"),
        ("torch<2.2", "torch <2.2.0"),
    ],
)
def test_the_active_environment_counts_if_it_fits(tmp_path, declared, expected):
    files = {REQUIREMENTS: declared, **installed("active", "torch-2.4.0+cpu", "peft-0.12.0", "pip-24.0")}
    assert spelt(resolved(tmp_path, files)) == expected


def test_the_environment_beneath_a_hooks_own_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "hook"))
    monkeypatch.setenv("PATH", ":".join(str(tmp_path / name / "bin") for name in ("hook", "system", "env")))
    files = {"hook/pyvenv.cfg": "", "env/pyvenv.cfg": "", **installed("system", "torch-1.0.0")}
    assert spelt(resolved(tmp_path, files | installed("env", "torch-2.4.0"))) == "torch 2.4.0"


@pytest.mark.parametrize("python", ["env", "env/bin/python"])
def test_targets_beat_the_named_environment_which_beats_pins(tmp_path, python):
    files = {
        REQUIREMENTS: "torch==2.1.0\ntrl==0.9.6",
        "env/bin/python": "",
        **installed("env", "torch-2.4.0", "peft-0.5.0"),
    }
    versions = resolved(tmp_path, files, targets={"peft": parse_target("peft==0.12.0")}, python=str(tmp_path / python))
    assert spelt(versions) == "peft 0.12.0; torch 2.4.0; trl 0.9.6"


def test_an_environment_that_inherits_packages(tmp_path):
    settings = f"home = {tmp_path}/base/bin\ninclude-system-site-packages = true\n"
    files = {
        "env/pyvenv.cfg": settings,
        **installed("env", "trl-0.9.6"),
        **installed("base", "trl-0.8.0", "torch-2.4.0"),
    }
    assert spelt(resolved(tmp_path, files, python=str(tmp_path / "env"))) == "torch 2.4.0; trl 0.9.6"
    assert site_packages(Workspace(), str(tmp_path / "missing")) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deepspeed", "such as deepspeed==0.15.4"),
        ("deepspeed=0.15", "such as deepspeed==0.15.4"),
        ("deepsped==0.15", "did you mean deepspeed"),
        ("torch>2,<1", "no release fits"),
    ],
)
def test_bad_targets(text, message):
    with pytest.raises(ValueError, match=message):
        parse_target(text)


@pytest.mark.parametrize(
    ("framework", "targets", "expected"),
    [
        ("llamafactory", ["llamafactory==0.9.1"], ">=4.41.2,<=4.46.1"),
        ("llamafactory", ["llamafactory==0.9.1", "transformers>=4.45"], ">=4.45.0,<=4.46.1"),
        ("llamafactory", ["llamafactory==0.9.1", "transformers==4.50.0"], "4.50.0"),
        ("llamafactory", ["llamafactory==0.9.2.dev0"], ""),
        ("llamafactory", ["llamafactory>=0.9.1"], ""),
        ("swift", ["ms-swift==3.0"], ">=4.33.0,<4.48.0"),
        ("axolotl", ["axolotl==0.7.0"], "4.48.3"),
        ("trl", ["trl==99.0"], ""),
    ],
)
def test_a_framework_narrows_what_is_not_pinned(framework, targets, expected):
    versions = Versions({version.library: version for version in map(parse_target, targets)})
    assert with_framework_ranges(versions, framework)["transformers"].text == expected
