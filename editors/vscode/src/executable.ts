// Chooses the trainlint to run. Nothing is executed to find it.

import * as fs from "node:fs";
import * as path from "node:path";

export interface Search {
  /** The `trainlint.path` setting. VS Code hides an untrusted workspace's own value. */
  configured?: string;
  /** The selected Python interpreter. */
  interpreter?: string;
  /** The value of PATH. */
  searchPath: string;
  trusted: boolean;
  workspaceFolders: readonly string[];
}

const NAME = process.platform === "win32" ? "trainlint.exe" : "trainlint";

// The console script is used because `python -m` would import modules from the workspace.
export function findExecutable(search: Search): string | undefined {
  const allowed = (file: string) => search.trusted || !search.workspaceFolders.some((top) => isWithin(file, top));
  return candidates(search).find((file) => path.isAbsolute(file) && isExecutable(file) && allowed(file));
}

function candidates({ configured, interpreter, searchPath, trusted }: Search): string[] {
  if (configured) {
    return [configured];
  }
  // A workspace's settings can select the interpreter. Conda on Windows keeps it one folder above its scripts.
  const home = trusted && interpreter ? path.dirname(interpreter) : undefined;
  const environment = home ? [home, path.join(home, "Scripts")] : [];
  return [...environment, ...searchPath.split(path.delimiter)].map((folder) => path.join(folder, NAME));
}

function isExecutable(file: string): boolean {
  try {
    fs.accessSync(file, fs.constants.X_OK);
    return fs.statSync(file).isFile();
  } catch {
    return false;
  }
}

/** By its own path, or by that of the file which it links to. */
function isWithin(file: string, folder: string): boolean {
  const below = (inner: string, outer: string) => {
    const steps = path.relative(outer, inner);
    return !path.isAbsolute(steps) && steps.split(path.sep)[0] !== "..";
  };
  return below(file, folder) || (fs.existsSync(folder) && below(fs.realpathSync(file), fs.realpathSync(folder)));
}
