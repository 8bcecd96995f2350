"""Plain data shared by every layer, and all that a rule needs to import."""

from trainlint.model.checkpointing import Checkpointing, CheckpointUse, EnableCall, Frozen, IgnoredSetting
from trainlint.model.conditions import Conditions
from trainlint.model.config import Document, Node, Quirk, QuirkKind, Scalar
from trainlint.model.crash import Crash, Phase
from trainlint.model.fact import Fact, Truth
from trainlint.model.finding import (
    Change,
    Erase,
    Finding,
    InsertLine,
    Remedy,
    RemoveKey,
    Replace,
    SetKey,
    SetValue,
    SetVersion,
    Severity,
    UseLfLineEnds,
)
from trainlint.model.launch import Break, Gpu, Launch, Launcher, MissingFile, Obstacle, Plan, Slurm, Tool, Word
from trainlint.model.loop import Act, Lapse
from trainlint.model.mismatch import ImportedName, Mismatch
from trainlint.model.ranks import RankFault
from trainlint.model.reach import Reach
from trainlint.model.rehearsal import Rehearsal
from trainlint.model.rule import Rule, Signature
from trainlint.model.run import Adapter, Arguments, Driver, FlashUse, Model, ModelLoad, Refusal, RejectedArgument, Run
from trainlint.model.sharding import (
    Cast,
    Ddp,
    DeepSpeed,
    DeepSpeedConfig,
    Dtype,
    Fsdp,
    Loader,
    Save,
    Sharder,
    ShardFault,
    Sharding,
)
from trainlint.model.sites import CheckpointSite, EnableSite, FlashSite, SourceFile, UnpadSite
from trainlint.model.span import Cause, Doubt, Problem, Reason, Span
from trainlint.model.trace import Event, Step
from trainlint.model.versions import Version, Versions

__all__ = [
    "Act",
    "Adapter",
    "Arguments",
    "Break",
    "Cast",
    "Cause",
    "Change",
    "CheckpointSite",
    "CheckpointUse",
    "Checkpointing",
    "Conditions",
    "Crash",
    "Ddp",
    "DeepSpeed",
    "DeepSpeedConfig",
    "Document",
    "Doubt",
    "Driver",
    "Dtype",
    "EnableCall",
    "EnableSite",
    "Erase",
    "Event",
    "Fact",
    "Finding",
    "FlashSite",
    "FlashUse",
    "Frozen",
    "Fsdp",
    "Gpu",
    "IgnoredSetting",
    "ImportedName",
    "InsertLine",
    "Lapse",
    "Launch",
    "Launcher",
    "Loader",
    "Mismatch",
    "MissingFile",
    "Model",
    "ModelLoad",
    "Node",
    "Obstacle",
    "Phase",
    "Plan",
    "Problem",
    "Quirk",
    "QuirkKind",
    "RankFault",
    "Reach",
    "Reason",
    "Refusal",
    "Rehearsal",
    "RejectedArgument",
    "Remedy",
    "RemoveKey",
    "Replace",
    "Rule",
    "Run",
    "Save",
    "Scalar",
    "SetKey",
    "SetValue",
    "SetVersion",
    "Severity",
    "ShardFault",
    "Sharder",
    "Sharding",
    "Signature",
    "Slurm",
    "SourceFile",
    "Span",
    "Step",
    "Tool",
    "Truth",
    "UnpadSite",
    "UseLfLineEnds",
    "Version",
    "Versions",
    "Word",
]
