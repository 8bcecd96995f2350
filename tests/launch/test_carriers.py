"""Commands in Dockerfiles, Kubernetes objects and SkyPilot tasks."""

import os
from textwrap import dedent

import pytest

from support.shell_project import find, launch_of, text_at, texts
from trainlint.sources.job_scripts import may_be_job

IMAGE = "FROM python:3.11\nWORKDIR /app\nCOPY . .\n"
POD = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n    - image: ours\n"
TASK = "workdir: .\nresources:\n  accelerators: A100:4\n"


def pod(container):
    return POD + "".join(f"      {line}\n" for line in dedent(container).strip().splitlines())


@pytest.mark.parametrize(
    ("ending", "arguments"),
    [
        ('CMD ["python", "train.py", "--lr", "1"]', ["--lr", "1"]),
        ("cmd python train.py \\\n  # the rate\n\n  --lr 1", ["--lr", "1"]),
        ('ENTRYPOINT ["python", "train.py"]\nCMD ["--lr", "1"]', ["--lr", "1"]),
        ('ENTRYPOINT ["python", "train.py"]', []),
        ('ENTRYPOINT python train.py --lr 1\nCMD ["--lr", "2"]', ["--lr", "1"]),
        ("CMD python train.py --lr 2\nCMD python train.py --lr 1", ["--lr", "1"]),
        ("ARG RATE=1\nENV LR=${RATE}\nCMD python train.py --lr $LR", ["--lr", "1"]),
        ("ENV LR 1\nCMD python /app/train.py --lr $LR", ["--lr", "1"]),
        ('ENV LR=1\nCMD ["python", "train.py", "--lr", "$LR"]', ["--lr", "$LR"]),
        ("RUN <<END\nCMD python train.py --lr 2\nEND\nCMD python train.py --lr 1", ["--lr", "1"]),
        ("RUN python train.py --lr 2\nCMD python train.py --lr 1", ["--lr", "1"]),
        ("FROM x AS a\nCOPY . /b\nCMD python /b/train.py --lr 1\nFROM a", ["--lr", "1"]),
        ('FROM x AS a\nCOPY . .\nCMD ["--lr", "2"]\nFROM a\nENTRYPOINT ["python", "train.py", "-x"]', ["-x"]),
    ],
)
def test_image_starts(tmp_path, ending, arguments):
    launch = launch_of(tmp_path, f"{IMAGE}{ending}\n", name="Dockerfile")
    assert (launch.script, texts(launch.arguments), launch.doubt) == (str(tmp_path / "train.py"), arguments, "")


@pytest.mark.parametrize("ending", ["", 'CMD ["bash"]', "CMD python train.py\nFROM other", "# CMD python train.py"])
def test_image_starts_no_launch(tmp_path, ending):
    assert find(tmp_path, f"{IMAGE}{ending}\n", name="Dockerfile").launches == ()


@pytest.mark.parametrize("name", ["Dockerfile.gpu", "docker/train.Dockerfile", "Containerfile"])
def test_copies_decide_which_file_is_meant(tmp_path, name):
    image = "FROM x\nCOPY src/ /opt/code/\nCOPY conf/b.json /etc/a.json\nCMD python /opt/code/train.py /etc/a.json\n"
    launch = launch_of(tmp_path, image, {"src/train.py": "", "conf/b.json": "{}"}, name)
    assert [launch.script, *texts(launch.arguments)] == [str(tmp_path / "src/train.py"), str(tmp_path / "conf/b.json")]


def test_image_without_the_projects_files_is_in_doubt(tmp_path):
    image = "FROM x\nRUN git clone https://example.org/other /app\nCMD torchrun /app/train.py --lr 1\n"
    assert launch_of(tmp_path, image, name="Dockerfile").doubt


@pytest.mark.parametrize(
    ("container", "arguments"),
    [
        ("command: [python, train.py]\nargs: ['--lr', 1]", ["--lr", "1"]),
        ("command: [python, /app/train.py, '--lr=$(LR)']\nenv: [{name: LR, value: '1'}]", ["--lr=1"]),
        ("command: [python, train.py, $(LR)]\nenv: [{name: LR, valueFrom: {secretKeyRef: {key: a}}}]", [None]),
        ("command: [python, train.py, '${LR}', '{{ rate }}']", [None, None]),
        ("command: [bash, -c]\nargs:\n  - |\n    LR=1\n    python train.py \\\n      --lr $LR", ["--lr", "1"]),
        ("command: [bash, -lc]\nargs:\n  - >-\n    python train.py\n    --lr 1", ["--lr", "1"]),
        ("args: ['--lr', '1']", ["--lr", "1"]),
    ],
)
def test_container_starts(tmp_path, container, arguments):
    files = {"Dockerfile": IMAGE + 'ENTRYPOINT ["python", "train.py"]\n'}
    launch = launch_of(tmp_path, "apiVersion: v1\nkind: Secret\n---\n" + pod(container), files, "k8s/job.yaml")
    assert (launch.script, texts(launch.arguments), launch.doubt) == (str(tmp_path / "train.py"), arguments, "")


def test_container_has_the_gpus_that_it_asks_for(tmp_path):
    job = pod("command: [deepspeed, train.py]\nresources: {limits: {nvidia.com/gpu: 4}}")
    assert launch_of(tmp_path, job, {"Dockerfile": IMAGE}, "job.yaml").processes.value == 4


@pytest.mark.parametrize(
    ("command", "more", "processes"),
    [
        ("torchrun, --nproc_per_node=2, train.py", "", 8),
        ("torchrun, train.py", "  nprocPerNode: '4'\n", 16),
        ("python, train.py", "", 4),
        ("torchrun, --nproc_per_node=2, train.py", "  elasticPolicy: {minReplicas: 1}\n", None),
    ],
)
def test_kubeflow_replicas_are_one_run(tmp_path, command, more, processes):
    template = f"template: {{spec: {{containers: [{{command: [{command}]}}]}}}}"
    job = f"apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nspec:\n{more}  pytorchReplicaSpecs:\n"
    job += f"    Master: {{{template}}}\n    Worker: {{replicas: 3, {template}}}\n"
    assert launch_of(tmp_path, job, {"Dockerfile": IMAGE}, "job.yaml").processes.value == processes


def test_task_gives_its_variables_and_its_card(tmp_path):
    run = "torchrun --nnodes $SKYPILOT_NUM_NODES --nproc_per_node $SKYPILOT_NUM_GPUS_PER_NODE train.py $LR $TOKEN"
    launch = launch_of(tmp_path, f"{TASK}num_nodes: 2\nenvs: {{LR: 1, TOKEN: }}\nrun: |\n  {run}\n", name="sky.yaml")
    assert (launch.processes.value, launch.card.text, texts(launch.arguments)) == (8, "A100", ["1", None])


@pytest.mark.parametrize(
    ("task", "is_doubted"),
    [
        (f"{TASK}run: python ~/sky_workdir/train.py", False),
        ("file_mounts: {/code: .}\nrun: cd /code && python train.py", False),
        ("setup: git clone https://example.org/other .\nrun: python train.py", True),
    ],
)
def test_task_runs_the_project_only_if_it_uploads_it(tmp_path, task, is_doubted):
    launch = launch_of(tmp_path, task, name="sky.yaml")
    assert (os.path.relpath(launch.script, tmp_path), bool(launch.doubt)) == ("train.py", is_doubted)


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Dockerfile", IMAGE + 'CMD ["python", "train.py", \\\n  "--rate", "1"]\n'),
        ("job.yaml", pod("command:\n  - python\n  - train.py\n  - '--rate'\n  - '1'")),
        ("sky.yaml", TASK + "run: |\n  python train.py \\\n    --rate 1\n"),
        ("README.md", "# Train\n\n```sh\n$ python train.py \\\n    --rate 1\n```\n"),
    ],
)
def test_words_keep_their_places_however_the_file_is_saved(tmp_path, name, content, saved):
    launch = launch_of(tmp_path, saved(content), {"Dockerfile": IMAGE}, name)
    assert (text_at(launch.arguments[0].span), launch.obstacles, launch.breaks) == ("--rate", (), ())


@pytest.mark.parametrize("content", [POD + "      command: {{ .Values.command }}\n      args: [", "run: [", "run: 1"])
def test_yaml_that_is_no_job_gives_nothing(tmp_path, content):
    assert find(tmp_path, content, name="job.yaml") == find(tmp_path, "", name="job.yaml")


@pytest.mark.parametrize(
    ("dockerfiles", "script"),
    [
        (["Dockerfile.train"], "train.py"),
        (["a/Dockerfile"], "a/train.py"),
        (["Dockerfile.a", "Dockerfile.b"], None),
    ],
)
def test_job_runs_the_only_image_near_it(tmp_path, dockerfiles, script):
    files = {"a/train.py": "", **dict.fromkeys(dockerfiles, "FROM x\nCOPY train.py /app/main.py\n")}
    launch = launch_of(tmp_path, pod("command: [torchrun, --nproc_per_node=2, /app/main.py]"), files, "job.yaml")
    assert (launch.script, launch.processes.value) == (script and str(tmp_path / script), 2)


def test_a_job_that_does_not_parse_says_where(tmp_path):
    found = find(tmp_path, f"{TASK}run: |\n\ttorchrun --standalone train.py\n", name="task.yaml")
    assert [(problem.span.line, "a tab cannot indent" in problem.reason) for problem in found.problems] == [(5, True)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_task_is_known_whatever_its_line_ends(newline):
    assert may_be_job(f"{TASK}run: python train.py\n".replace("\n", newline).encode())
