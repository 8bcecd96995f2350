"""Where one process stands for a whole node: try each GPU that the runs use, and NCCL between them."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from trainlint.model import Run, Truth
from trainlint.runtime.doctor.job import LOOPBACK, Job
from trainlint.runtime.doctor.needs import needs_gpu, processes_on_a_node
from trainlint.runtime.doctor.probe import Result
from trainlint.runtime.doctor.stack import Stack
from trainlint.runtime.doctor.worker import Answer, Worker
from trainlint.triage.wording import spell_ranks

NODE_ALL_REDUCE = "node-all-reduce"


def node_results(job: Job, stack: Stack, runs: Sequence[Run], limit: int) -> list[Result]:
    runs_on_gpus = [run for run in runs if needs_gpu(run) is not Truth.NO]
    counts = [processes_on_a_node(run) for run in runs_on_gpus] if runs else [None]
    count = min(len(stack.gpus), max((count or len(stack.gpus) for count in counts), default=0))
    if count < 2 or not job.alone_on_node or stack.obstacle():
        return []
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        ranks = job.local_ranks(count, listener.getsockname()[1])
    # The workers end first, which frees the threads after Ctrl-C.
    with ThreadPoolExecutor(count) as threads, ExitStack() as ending:
        workers = [
            ending.enter_context(Worker(stack.interpreter, rank.rendezvous_environment(), limit)) for rank in ranks
        ]
        answers = list(threads.map(_sum, workers))
    failed = [rank for rank, answer in enumerate(answers) if not answer.passed]
    answer = answers[min(failed, default=0)]
    detail = f"local {spell_ranks(failed)}: {answer.value}" if failed else answer.value
    certain = any(
        (processes_on_a_node(run) or 0) >= count and run.sharding.is_("none") is Truth.NO for run in runs_on_gpus
    )
    return [Result(NODE_ALL_REDUCE, answer.status, detail, severity="error" if certain else "warning")]


def _sum(worker: Worker) -> Answer:
    seconds = {"seconds": worker.limit}
    joined = worker.call("collective.join", seconds, limit=2 * worker.limit)
    if not joined.passed:
        return joined
    return worker.call("collective.all_reduce", {"topic": "node", **seconds}, limit=2 * worker.limit)
