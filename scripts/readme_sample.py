"""Writes the README's sample from the real output for the example."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"


def with_fresh_sample() -> str:
    """The README, with that output in its first `text` block."""
    command = [sys.executable, "-m", "trainlint", "check", "--no-cache", "--exit-zero", "--output-format=full"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("GITHUB_", "FORCE_COLOR"))}
    # In place, the count of files would include those of this checkout and its environment.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT / "examples" / "zero3-lora", Path(folder, "example"))
        output = subprocess.check_output(command, cwd=copy, env=plain, encoding="utf-8")
    before, after = re.split(r"(?s)```text\n.*?```", README.read_text(encoding="utf-8"), maxsplit=1)
    return f"{before}```text\n{output}```{after}"


if __name__ == "__main__":
    README.write_text(with_fresh_sample(), encoding="utf-8")
