import zipfile

from tables.archive import Archive
from tables.audit import disagreements
from tables.surfaces import surface_table


def wheel(folder, version, files):
    with zipfile.ZipFile(path := folder / f"peft-{version}.whl", "w") as archive:
        for name, source in files.items():
            archive.writestr(f"peft/{name}", source)
    return Archive(version, path)


def test_only_changes_are_stored(tmp_path):
    sources = ["def tune(model): ...", "def tune(model): ...  # the same", "def tune(model, rank=8): ...", ""]
    releases = [wheel(tmp_path, str(number), {"__init__.py": source}) for number, source in enumerate(sources, 1)]
    assert surface_table("peft", releases, tmp_path)["peft"]["tune"] == {
        "1": "def model",
        "3": "def model,rank=",
        "4": None,
    }


def test_the_audit_finds_what_a_table_denies(tmp_path):
    files = {"__init__.py": "def novel(): ...\ndef get_peft_model(model, novel): ..."}
    assert list(disagreements("peft", wheel(tmp_path, "0.17.1", files))) == [
        "peft.novel is called absent",
        "peft.get_peft_model() got an unexpected keyword argument 'novel'",
    ]
