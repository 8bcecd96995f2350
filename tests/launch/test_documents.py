"""A README's plain instruction is a launch. Whatever may be a template or out of date is only an example."""

import pytest

from support.shell_project import find, launch_of, texts

COMMAND = "torchrun --nproc_per_node 2 train.py --lr 1"


def page(command=COMMAND, prose="Run:", heading="Training", language="bash"):
    return f"# Project\n\n## {heading}\n\n{prose}\n\n```{language}\n{command}\n```\n"


@pytest.mark.parametrize(
    "document",
    [
        page(),
        page(f"$ {COMMAND}", language="console"),
        page(f"git clone https://example.org/project\npip install -e .\n{COMMAND}", language=""),
        page(heading="Old way") + page(heading="Other").replace(COMMAND, "ls"),
        f"# Project\n\n1. Run:\n\n   ~~~sh\n   {COMMAND}\n   ~~~\n",
        f"# Project\n\nRun:\n\n    {COMMAND}\n",
        page("RATE=1") + "\n```sh\ntorchrun train.py --lr $RATE\n```\n",
    ],
)
def test_command_is_found(tmp_path, document):
    launch = launch_of(tmp_path, document, name="README.md")
    assert (texts(launch.arguments), bool(launch.doubt)) == (["--lr", "1"], "Old" in document)


@pytest.mark.parametrize(
    "blank", ["<rate>", "<the rate>", "{rate}", "[rate]", "YOUR_RATE", "/path/to/it", "RATE", "N", "lr_value", "$RATE"]
)
def test_blank_is_an_unknown_value(tmp_path, blank):
    launch = launch_of(tmp_path, page(f"python train.py --lr {blank} --epochs 2"), name="README.md")
    assert launch.doubt or texts(launch.arguments) == ["--lr", None, "--epochs", "2"]


@pytest.mark.parametrize(
    "document",
    [
        page(f"{COMMAND} ..."),
        page(f"{COMMAND} [--fp16]"),
        page(f"{COMMAND} --mode lora|full"),
        page(f"{COMMAND} --stage {{1,2,3}}"),
        page(f"{COMMAND} --your_flags"),
        page(f"{COMMAND} \\ # the rate\n  --epochs 2"),
        page(f"cd elsewhere\n{COMMAND}"),
        page(f"git checkout v1\n{COMMAND}"),
        page(f"# no longer works\n{COMMAND}"),
        page(language="text"),
        page(prose="Before 0.4, the command was:"),
        page(prose="This fails with an error:"),
        page(prose="Set the stage in `ds.json`, then run:"),
        page(prose="旧版本的命令:"),
        page(heading="Migrating"),
    ],
)
def test_command_is_only_an_example(tmp_path, document):
    assert launch_of(tmp_path, document, name="README.md").doubt


@pytest.mark.parametrize("name", ["docs/training.md", "legacy/README.md"])
def test_other_document_gives_examples(tmp_path, name):
    assert launch_of(tmp_path, page(), name=name).doubt


@pytest.mark.parametrize(
    "document",
    [
        f"<!--\n{page()}-->\n",
        page(f"- {COMMAND}", language="diff"),
        page("python prepare.py --out data"),
        page("torchrun gone.py"),
        page("bash train.sh"),
        page("if then ( `"),
    ],
)
def test_nothing_is_said(tmp_path, document):
    found = find(tmp_path, document, {"prepare.py": "", "train.sh": COMMAND}, "README.md")
    assert (found.launches, found.problems) == ((), ())
