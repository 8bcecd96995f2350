"""Make seeded random changes under each given folder, and print each outcome and what the folder then holds."""

import os
import random
import shutil
import sys
from pathlib import Path


def write(path, mode):
    with open(path, mode) as file:
        file.write(f"{path} {mode}")


CHANGES = [
    *(lambda a, b, mode=mode: write(a, mode) for mode in ("w", "a", "x", "r+")),
    lambda a, b: Path(a).read_text(),
    lambda a, b: sorted(os.listdir(a)),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.makedirs(a, exist_ok=True),
    lambda a, b: os.remove(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: os.truncate(a, 3),
    lambda a, b: Path(a).touch(),
    lambda a, b: os.path.relpath(os.path.realpath(a)),
    lambda a, b: os.symlink(os.path.abspath(a), b),
    lambda a, b: os.symlink(os.path.basename(a), b),
    lambda a, b: shutil.copy2(a, b),
    *[os.rename] * 4,
]


def contents():
    for folder, folders, files in os.walk("."):
        for path in (os.path.join(folder, name) for name in folders + files):
            if os.path.islink(path):
                yield path, "link", os.path.exists(path)
            else:
                yield path, "folder" if os.path.isdir(path) else Path(path).read_text(), True


if __name__ == "__main__":
    for seed, folder in enumerate(sys.argv[1:]):
        os.chdir(folder)
        chance = random.Random(seed)
        for _ in range(60):
            paths = ["/".join(chance.choices("abc", k=chance.choice([1, 1, 2, 2, 3]))) for _ in range(2)]
            change = chance.choice(CHANGES)
            try:
                outcome = change(*paths)
            except OSError as error:
                # Of two things that are wrong with a rename, either may be named.
                outcome = "refused" if change is os.rename else (type(error).__name__, error.filename)
            print(seed, CHANGES.index(change), paths, str(outcome).replace(folder, ""), sorted(contents()))
