"""`trainlint triage`: from a crash log to its cause.

`reading` cuts the log into lines, `lines` takes off what launchers add, `events` assembles exceptions and `endings`,
and `diagnosis` names and orders them.
"""
