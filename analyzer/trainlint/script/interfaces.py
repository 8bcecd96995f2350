"""Where the evaluator shows each use of an outside name, as it is written, to whoever knows the releases."""

from __future__ import annotations

from collections.abc import Set

from trainlint.script.values import Call, Site, Value


class Interfaces:
    """This one knows nothing. Any method may end the path, as the exception that it foresees would."""

    def imports(self, module: str, site: Site) -> None:
        pass

    def reads(self, owner: Value, name: str, site: Site) -> None:
        """`site` is an attribute, or the statement that imports the name."""

    def calls(self, owner: Value, name: str, call: Call) -> None:
        """With no `name`, the owner itself is called."""

    def configures(self, callee: Value, call: Call, may_be_short: Set[str] = frozenset()) -> None:
        """A call that a config describes. Some keywords may be only the start of a parameter's name."""

    def unpacks(self, site: Site) -> None:
        """An assignment, whose value has been evaluated."""

    def may_lack(self, owner: Value, name: str) -> bool:
        return False

    def lacks(self, owner: Value, name: str) -> bool:
        return False
