"""Containers in Kubernetes objects, Kubeflow's jobs among them, and KubeRay's RayJob."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial

from trainlint.launch.carriers import Job
from trainlint.launch.carriers.dockerfile import Image
from trainlint.launch.carriers.embedded import export, extent, items, read_source, scalar
from trainlint.model import Node, Span
from trainlint.shell.chars import UNKNOWN, Chars, Source
from trainlint.shell.flags import number_of
from trainlint.shell.interpreter import Interpreter
from trainlint.sources.discovery import kind_of
from trainlint.sources.ignores import folders_up
from trainlint.sources.workspace import Unreadable, Workspace

_PLAIN_KINDS = ("Job", "CronJob", "Pod", "Deployment", "StatefulSet")
"""No operator adds variables to their containers."""
_OPERATORS_SET = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_RDZV_BACKEND", "RANK", "WORLD_SIZE")
_CARD_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator")
# Kubernetes fills in the first form. The others are left for `envsubst`, unless a shell gets them.
_REFERENCE = re.compile(r"\$\$|\$\((\w+)\)")
_LEFT_FOR_ENVSUBST = r"\$\{?\w+\}?"


def jobs(document: Node, source: Source, workspace: Workspace, root: str) -> Iterator[Job]:
    if not document.entries.keys() >= {"apiVersion", "kind"}:
        return
    seen = []
    for pod, container in _containers(document):
        # The replicas of a distributed job start one run between them.
        if (command := [container.fact(key).value for key in ("command", "args", "entrypoint")]) not in seen:
            seen.append(command)
            dockerfiles = _dockerfiles(source.text.path, workspace, root)
            follow = partial(_follow, document, pod, container, source, dockerfiles)
            yield Job(follow, is_elsewhere=True, folders=tuple(map(os.path.dirname, dockerfiles[:1])))


def _containers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each with the mapping that holds it."""
    if isinstance(node.fact("entrypoint").value, str) and "templates" not in node.entries:
        yield node, node
    for key, entry in node.entries.items():
        for child in items(entry) or (entry,):
            if key in ("containers", "container", "trainer") and child.entries.keys() & {"command", "args"}:
                yield node, child
            else:
                yield from _containers(child)


def _follow(
    document: Node, pod: Node, container: Node, source: Source, dockerfiles: Sequence[str], shell: Interpreter
) -> None:
    image = Image(shell, _build_file(dockerfiles, shell.workspace))
    if folder := scalar(container.get("workingDir"), source).value:
        image.mounts.enter(folder)
    _mount_config_maps(pod, container, image, shell)
    if container.get("envFrom"):
        shell.sources_unseen = True
        for name in shell.state.environment:
            export(shell, name, UNKNOWN)
    for variable in items(container.get("env")):
        value = scalar(variable.get("value"), source).replace(_LEFT_FOR_ENVSUBST, UNKNOWN)
        export(shell, str(variable.fact("name").value), _expanded(value, shell))
    for name, value in _operators_variables(document, source).items():
        export(shell, name, value)
    resources = container.get("resources") or container.get("resourcesPerNode") or Node({})
    if gpus := resources.get("limits", "nvidia.com/gpu") or resources.get("requests", "nvidia.com/gpu"):
        shell.gpus = number_of(scalar(gpus, source).word(), "the number of GPUs")
    if limit := resources.get("limits", "memory"):
        shell.host_limit = scalar(limit, source).word()
    if card := next(filter(None, (pod.get("nodeSelector", label) for label in _CARD_LABELS)), None):
        shell.card = scalar(card, source).word()
    if entrypoint := container.get("entrypoint"):
        return shell.run_code(scalar(entrypoint, source))
    command, arguments = ([scalar(word, source) for word in items(container.get(key))] for key in ("command", "args"))
    words = [_expanded(word, shell) for word in (*command, *arguments)]
    if not any(re.fullmatch(r"-[a-z]*c", word.text) for word in words):
        words = [word.replace(_LEFT_FOR_ENVSUBST, UNKNOWN) for word in words]
    if not command:
        shell.doubt = shell.doubt or ("" if len(dockerfiles) <= 1 else "which image it runs is not known")
        words = [*image.entrypoint, *words]
    return shell.start_program(words, extent(words, container.span or Span(source.text.path)))


def _dockerfiles(path: str, workspace: Workspace, root: str) -> list[str]:
    """The nearest that may build the job's image: beside it or above it, or else in a folder beside it."""
    folder = os.path.dirname(path)
    groups = [[os.path.join(at, inner)] for at in folders_up(folder, root) for inner in ("", "docker")]
    groups.append([os.path.join(folder, name) for name in workspace.list_dir(folder) if "." not in name])
    for group in groups:
        files = (os.path.join(at, name) for at in group for name in workspace.list_dir(at) if "file" in name.lower())
        if found := [file for file in files if kind_of(file) == "dockerfile"]:
            return found
    return []


def _build_file(dockerfiles: Sequence[str], workspace: Workspace) -> Source | None:
    usual = [file for file in dockerfiles if len(dockerfiles) == 1 or os.path.basename(file) == "Dockerfile"]
    try:
        return read_source(workspace, usual[0]) if len(usual) == 1 else None
    except Unreadable:
        return None


def _mount_config_maps(pod: Node, container: Node, image: Image, shell: Interpreter) -> None:
    maps = [volume.fact("name").value for volume in items(pod.get("volumes")) if volume.get("configMap")]
    for mount in items(container.get("volumeMounts")):
        there = str(mount.fact("mountPath").value)
        if mount.fact("name").value in maps and (image.mounts.find(there) or not image.holds_project):
            shell.doubt = f"a ConfigMap supplies {there}, which may differ from the project's files"


def _expanded(word: Chars, shell: Interpreter) -> Chars:
    """`$(NAME)` stays as it is where the container has no such variable, and a shell then runs it."""
    parts, position, variables = [], 0, shell.state.environment
    for match in _REFERENCE.finditer(word.text):
        value = variables.get(match[1], UNKNOWN if match[1].isupper() else None) if match[1] else Chars.of("$")
        if value is not None:
            parts += [word.slice(position, match.start()), value.seen_at(word.slice(*match.span()).place)]
            position = match.end()
    return Chars.join([*parts, word.slice(position)])


def _operators_variables(document: Node, source: Source) -> dict[str, Chars]:
    """pkg/controller.v1/pytorch/envvar.go of Kubeflow's training operator. What others set is unknown."""
    kind, spec = document.fact("kind").value, document.get("spec") or Node({})
    if kind in _PLAIN_KINDS:
        return {}
    variables = dict.fromkeys(_OPERATORS_SET, UNKNOWN)
    trainer = spec.get("trainer") or Node({})
    if nodes := trainer.get("numNodes"):
        variables["PET_NNODES"] = scalar(nodes, source)
    if local := spec.get("nprocPerNode") or trainer.get("numProcPerNode"):
        variables["PET_NPROC_PER_NODE"] = scalar(local, source)
    replicas = [
        role.fact("replicas", default=1).value
        for role in (spec.get("pytorchReplicaSpecs") or Node({})).entries.values()
    ]
    counts = [count for count in replicas if isinstance(count, int)]
    if counts and counts == replicas and not spec.get("elasticPolicy"):
        variables["PET_NNODES"] = Chars.of(sum(counts))
        if not local and spec.get("pytorchReplicaSpecs", "Master"):
            variables["WORLD_SIZE"] = variables["PET_NNODES"]
    return variables
