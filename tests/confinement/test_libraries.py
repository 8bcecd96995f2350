"""The real writers and trackers. Those that the stack lacks are tested if PYTHONPATH has them."""

import os
import shutil
import subprocess

import pytest

from support import cpu_stack
from support.confined import rehearse, server

pytestmark = pytest.mark.stack


def rehearse_with(library, project, code, wall=None, **variables):
    env = {**cpu_stack.environment(), "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables}
    env |= {"HOME": str(project.parent / "home"), "PYTHONDONTWRITEBYTECODE": "1"}
    found = f"import importlib.util; exit(not importlib.util.find_spec({library!r}))"
    if subprocess.call([cpu_stack.python(), "-c", found], env=env):
        pytest.skip(f"{library} is not installed")
    return rehearse(project, code, wall, python=cpu_stack.python(), env=env)


def test_torch_and_its_companions(project, wall):
    with open(project / "tokens.bin", "wb") as file:
        file.truncate(2**31)
    output, _ = rehearse_with(
        "torch",
        project,
        """
        import os, pathlib, shutil
        import filelock, numpy, safetensors.torch, tokenizers, torch
        weights = {"w": torch.ones(2)}
        torch.save(weights, "out/model.pt")
        torch.save(weights, pathlib.Path("store/best.pt").absolute())
        assert torch.load("out/model.pt", mmap=True)["w"].sum() == torch.load("store/best.pt")["w"].sum() == 2
        safetensors.torch.save_file(weights, "out/latest/model.safetensors")
        os.rename("out/checkpoint-500", "out/checkpoint-1")
        assert safetensors.torch.load_file("out/checkpoint-1/model.safetensors")["w"].sum() == 2
        torch.from_file("out/train.log", shared=True, size=4, dtype=torch.uint8).fill_(65)
        assert open("out/train.log").read() == "AAAA 500\\n"
        torch.distributed.FileStore("out/store", 1).set("a", "b")
        assert torch.distributed.TCPStore("localhost", 0, is_master=True).host == "127.0.0.1"
        torch.jit.script(torch.nn.Linear(1, 1)).save("out/scripted.pt")
        torch.jit.load("out/scripted.pt")

        shutil.rmtree("out")
        os.mkdir("out")
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        tokenizer.save("out/tokenizer.json")
        assert tokenizers.Tokenizer.from_file("out/tokenizer.json").get_vocab() == {"a": 0}
        assert tokenizer.model.save("out") == ["out/vocab.json", "out/merges.txt"]
        assert open("out/vocab.json").read() == '{"a":0}'

        numpy.memmap("tokens.bin")[0] = 1
        numpy.memmap("out/small.bin", mode="w+", shape=2)[:] = 1
        numpy.ones(2).tofile("out/model.pt")
        assert numpy.fromfile("out/model.pt").sum() == numpy.memmap("out/small.bin").sum() == 2
        with filelock.FileLock("out/lock"):
            assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4
        torch.multiprocessing.set_sharing_strategy("file_system")
        shared = torch.ones(2).share_memory_()
        print(shared.untyped_storage()._share_filename_cpu_()[1].decode(), flush=True)
        os._exit(0)
        """,
        wall,
    )
    assert output.startswith("/torch_") and not os.path.exists(f"/dev/shm{output.strip()}")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_torch_can_still_build_compile_and_profile(project):
    (project / "kernel.cpp").write_text("int answer() { return 42; }")
    _, notes = rehearse_with(
        "torch",
        project,
        """
        import os, torch, torch.utils.cpp_extension
        torch.utils.cpp_extension.load("kernel", ["kernel.cpp"], is_python_module=False)
        with torch.profiler.profile() as profile:
            torch.compile(lambda x: (x + 1, os.path.exists("out")), backend="eager")(torch.ones(1))
        profile.export_chrome_trace("out/model.pt")
        assert "traceEvents" in open("out/model.pt").read()
        """,
        PATH=os.path.dirname(cpu_stack.python()) + os.pathsep + os.environ["PATH"],
    )
    assert notes == []


def test_a_trainer_that_saves_rotates_and_pushes(project):
    with server() as (url, connections):
        _, notes = rehearse_with(
            "transformers",
            project,
            """
            import os, huggingface_hub, transformers
            huggingface_hub.login("token")
            config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8)
            arguments = transformers.TrainingArguments(
                "out", max_steps=2, save_steps=1, save_total_limit=1, push_to_hub=True, report_to=[]
            )
            rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
            trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)
            trainer.train()
            assert not os.path.exists("out/checkpoint-500")
            trainer.push_to_hub()
            transformers.AutoModelForCausalLM.from_pretrained("out").push_to_hub("me/model")
            huggingface_hub.HfApi().upload_folder(repo_id="me/model", folder_path="out")
            """,
            HF_ENDPOINT=url,
        )
    assert connections == []
    assert [note.line for note in notes if note.kind == "upload"] == [10, 12, 13, 14]


WRITERS = {
    "datasets": """
        import datasets
        open("rows.jsonl", "w").write('{"x": 1}\\n{"x": 2}\\n')
        rows = datasets.load_dataset("json", data_files="rows.jsonl")["train"]
        rows = rows.map(lambda row: {"y": open("out/train.log").read()}, num_proc=2)
        assert rows.cache_files
        rows.save_to_disk("out/checkpoint-500")
        rows.to_parquet("out/model.pt")
        assert datasets.load_from_disk("out/latest")[1]["x"] == datasets.Dataset.from_parquet("out/model.pt")[1]["x"]
        rows.push_to_hub("me/rows")
        """,
    "pyarrow": """
        import os, pyarrow as pa, pyarrow.csv, pyarrow.dataset, pyarrow.feather, pyarrow.fs, pyarrow.parquet as pq
        table, path = pa.table({"x": [1, 2]}), "out/model.pt"
        for write, read in [
            (pq.write_table, pq.read_table),
            (pa.feather.write_feather, pa.feather.read_table),
            (pa.csv.write_csv, pa.csv.read_csv),
        ]:
            write(table, path)
            assert read(path) == table
        for sink in (path, pa.OSFile(path, "wb"), pa.output_stream(path)):
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write(table)
        assert isinstance(pa.memory_map(path), pa.MemoryMappedFile)
        assert pa.ipc.open_stream(pa.memory_map(path)).read_all() == table
        os.makedirs(os.path.expanduser("~"))
        pq.write_table(table, "~/rows"), pa.OSFile("~/raw", "w"), pa.csv.write_csv(table, "~/csv")
        assert sorted(os.listdir(os.path.expanduser("~"))) == ["csv", "raw", "rows"]
        pq.write_to_dataset(table, "out/rows")
        assert pq.read_table("out/rows") == table
        disk = pa.fs.LocalFileSystem()
        pq.write_table(table, "store/best.pt", filesystem=disk)
        assert pq.read_table("store/best.pt") == table
        disk.delete_dir("out/checkpoint-500")
        disk.open_output_stream("out/train.log").close()
        assert not os.path.exists("out/checkpoint-500") and not os.path.getsize("out/train.log")
        """,
    "h5py": """
        import h5py
        for path, mode in (("out/model.pt", "w"), ("out/a.h5", "a"), ("out/x.h5", "x")):
            with h5py.File(path, mode) as file:
                file["x"] = [1]
            assert h5py.File(path)["x"][0] == 1
        """,
    "lmdb": """
        import lmdb
        with lmdb.open("out/cache") as cache, cache.begin(write=True) as change:
            change.put(b"a", b"b")
        assert lmdb.open("out/cache", readonly=True).begin().get(b"a") == b"b"
        """,
    "polars": """
        import polars
        rows = polars.DataFrame({"x": [1]})
        for kind in ("csv", "ipc", "ndjson", "parquet"):
            getattr(rows, f"write_{kind}")("out/model.pt")
            getattr(getattr(polars, f"scan_{kind}")("out/model.pt"), f"sink_{kind}")("store/best.pt")
            assert getattr(polars, f"read_{kind}")("store/best.pt").equals(rows)
        """,
    "cv2": """
        import cv2, numpy
        assert cv2.imwrite("out/sample.png", numpy.ones((2, 2), "uint8"))
        assert cv2.imread("out/sample.png").all()
        """,
    "soundfile": """
        import soundfile
        soundfile.write("out/sample.wav", [0.0], 8000)
        assert soundfile.read("out/sample.wav")[1] == 8000
        """,
    "tensorboard": """
        import glob
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("out") as writer:
            writer.add_scalar("loss", 1, 1)
        assert glob.glob("out/events*")
        """,
}
TRACKERS = {
    "wandb": """
        import os, wandb
        os.environ["WANDB_MODE"] = "online"
        wandb.login(key="k" * 40)
        run = wandb.init(project="p", mode="online", config={"lr": 2})
        assert wandb.config.lr == 2 and f"out/{run.name}"
        wandb.log({"loss": 1})
        wandb.save("out/model.pt")
        artifact = wandb.Artifact("model", "model")
        artifact.add_dir("out")
        run.log_artifact(artifact)
        wandb.finish()
        """,
    "mlflow": """
        import os, mlflow
        mlflow.set_tracking_uri(os.environ["SERVER"])
        mlflow.set_experiment("e")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact("out/model.pt")
            mlflow.MlflowClient(os.environ["SERVER"]).log_param(run.info.run_id, "lr", 2)
        """,
    "comet_ml": """
        import comet_ml
        comet_ml.login()
        for experiment in (comet_ml.Experiment("key", disabled=False), comet_ml.start(project_name="p")):
            experiment.log_metric("loss", 1)
            experiment.log_model("model", "out")
            experiment.end()
        """,
    "neptune": """
        import neptune
        run = neptune.init_run(project="me/p", mode="sync")
        run["loss"].append(1)
        run["model"].upload("out/model.pt")
        run.stop()
        """,
    "clearml": """
        import clearml
        task = clearml.Task.init("p", "t")
        assert task.connect({"lr": 2})["lr"] == 2
        task.execute_remotely("queue")
        task.get_logger().report_scalar("loss", "train", 1, 1)
        task.upload_artifact("model", "out/model.pt")
        task.close()
        """,
    "swanlab": """
        import swanlab
        swanlab.login("key")
        swanlab.init(project="p", mode="cloud", config={"lr": 2})
        swanlab.log({"loss": swanlab.config["lr"]})
        swanlab.finish()
        """,
}
ADDRESSES = [
    *("SERVER", "HF_ENDPOINT", "WANDB_BASE_URL", "COMET_URL_OVERRIDE", "SWANLAB_API_HOST", "SWANLAB_WEB_HOST"),
    *("CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"),
]


@pytest.mark.parametrize("library", [*WRITERS, *TRACKERS])
def test_a_library_runs_on_and_sends_nothing(project, library):
    with server() as (url, connections):
        _, notes = rehearse_with(library, project, (WRITERS | TRACKERS)[library], **dict.fromkeys(ADDRESSES, url))
    assert connections == []
    assert [note for note in notes if note.kind == "blocked"] == []
    assert library in WRITERS or "upload" in [note.kind for note in notes]
