"""Checkpoint and flash-attn calls in one Python file, found without any run."""

from trainlint.sites.patches import may_replace
from trainlint.sites.scan import scan_file
from trainlint.sites.targets import may_have_sites

__all__ = ["may_have_sites", "may_replace", "scan_file"]
