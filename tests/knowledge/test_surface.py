import json

import pytest

from trainlint.knowledge.binding import Shape, misfits
from trainlint.knowledge.declarations import declarations
from trainlint.knowledge.namespace import Namespace
from trainlint.knowledge.renames import rename_of
from trainlint.knowledge.surface import PACKAGES, surface, table
from trainlint.knowledge.tables import DATA, load
from trainlint.model import Truth
from trainlint.sources.pins import parse_target


@pytest.mark.parametrize(
    ("pin", "name", "truth"),
    [
        ("transformers==4.49.0", "transformers.AdamW", Truth.YES),
        ("transformers==4.50.1", "transformers.AdamW", Truth.NO),
        ("transformers>=4.49,<4.51", "transformers.AdamW", Truth.UNKNOWN),
        ("transformers==9.0.0", "transformers.AdamW", Truth.UNKNOWN),
        ("transformers==4.57.6", "transformers.XLMForQuestionAnswering", Truth.YES),
        ("transformers==4.57.6", "transformers.models.xlm.modeling_xlm.anything", Truth.UNKNOWN),
        ("transformers==5.27.1", "transformers.Trainer.tokenizer", Truth.NO),
        ("torch==2.5.1", "torch.cuda.FloatTensor", Truth.UNKNOWN),
        ("torch==2.5.1", "torch.matmul", Truth.UNKNOWN),
        ("torch==2.5.1", "torch.nn.RMSNorm", Truth.YES),
        ("torch==2.3.1", "torch.nn.RMSNorm", Truth.NO),
    ],
)
def test_present_absent_or_unknown(pin, name, truth):
    version = parse_target(pin)
    assert surface(version.library, version).has(name) is truth


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("other = 1", "absent"),
        ("from .inner import *", "function"),
        ("from .listed import *", "absent"),
        ("from numpy import *", "unknown"),
        ("def __getattr__(name): ...", "unknown"),
        ("globals().update(made)", "unknown"),
        ("with safe_globals(): ...", "absent"),
        ("def load():\n    global wanted", "defined"),
        ("if fast:\n    def wanted(a): ...\nelse:\n    def wanted(b): ...", "defined"),
        ("try:\n    from .inner import wanted\nexcept ImportError:\n    wanted = None", "defined"),
        ("names = {'gone': ['wanted']}\nsys.modules[__name__] = _LazyModule(__name__, names)", "present"),
        ("sys.modules[__name__] = Proxy()", "unknown"),
        ("@overload\ndef wanted(a): ...", "present"),
        ("@overload\ndef wanted(a): ...\ndef wanted(b): ...", "function"),
        ("def broken(", "unknown"),
    ],
)
def test_what_is_dynamic_is_never_absent(source, kind):
    owners = declarations(source.encode(), "lib", is_package=True)
    owners |= declarations(b"def wanted(a): ...", "lib.inner", is_package=False)
    owners |= declarations(b"__all__ = ['other']\nother = wanted = 1", "lib.listed", is_package=False)
    names = Namespace(lambda package: lambda owner, name: owners.get(owner, {}).get(name))
    assert names.find("lib.wanted").kind == kind


@pytest.mark.parametrize("written", ["a, b=1", "a, *rest, c", "a=1, *, b, c=1", "a, **more", ""])
def test_a_call_is_refused_only_if_python_refuses_it(written):
    source = f"def function({written}): ..."
    exec(source, scope := {})
    parameters = declarations(source.encode(), "lib", is_package=False)["lib"]["function"].split(" ")[1]
    for shape in (Shape(count, tuple(keywords)) for count in range(4) for keywords in ("", "a", "b", "bc", "abc", "z")):
        try:
            scope["function"](*range(shape.positional), **dict.fromkeys(shape.keywords))
        except TypeError as error:
            assert misfits(parameters, shape) or ("**" in written and "multiple values" in str(error))
        else:
            assert not misfits(parameters, shape)


@pytest.mark.parametrize("package", PACKAGES)
def test_bisection_finds_the_lines(package):
    with open(f"{DATA}/surfaces/{package}.json", encoding="utf-8") as file:
        owners = json.load(file)
    sample = [*list(owners)[::50], *list(owners)[-2:]]
    assert [table(package).timelines(owner) for owner in sample] == [owners[owner] for owner in sample]


@pytest.mark.parametrize("old", load("renames")["definitions"])
def test_each_replaced_definition_is_in_the_tables(old):
    package, _, name = old.partition(":")
    found = table(package.partition(".")[0])
    for one in (name or old, *rename_of(old).to):
        assert found.timelines(one) if "." in one else any(found.modules_naming(one))
