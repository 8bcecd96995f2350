"""From paths to findings: discovery, plans, runs, rules and remedies."""

from trainlint.engine.checker import Checker
from trainlint.engine.reporting.report import Report

__all__ = ["Checker", "Report"]
