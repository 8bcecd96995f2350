import assert from "node:assert/strict";
import * as fs from "node:fs";
import * as os from "node:os";
import * as path from "node:path";
import { after, test } from "node:test";

import { findExecutable, Search } from "./executable";

const top = fs.mkdtempSync(path.join(os.tmpdir(), "trainlint-"));
after(() => fs.rmSync(top, { recursive: true }));

function install(folder: string): string {
  const file = path.join(top, folder, "trainlint");
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, "", { mode: 0o755 });
  return file;
}

const [own, system, custom] = ["project/.venv/bin", "system", "custom"].map(install);
const linked = path.join(top, "linked");
fs.symlinkSync(path.dirname(own), linked);
process.chdir(path.dirname(own));

const onPath = (...folders: string[]) => [...folders, path.dirname(system)].join(path.delimiter);
const usual: Search = {
  interpreter: path.join(path.dirname(own), "python"),
  searchPath: onPath(),
  trusted: true,
  workspaceFolders: [path.join(top, "project")],
};

const cases: [string, Partial<Search>, string | undefined][] = [
  ["the selected environment beats PATH", {}, own],
  ["an environment without trainlint falls back to PATH", { interpreter: path.join(top, "python") }, system],
  ["the setting beats both", { configured: custom }, custom],
  ["a wrong setting is not papered over", { configured: path.join(top, "absent") }, undefined],
  ["relative PATH entries are passed over", { interpreter: undefined, searchPath: onPath("", ".") }, system],
  ["untrusted: the selected environment is not used", { trusted: false }, system],
  ["untrusted: nor is the workspace on PATH", { trusted: false, searchPath: onPath(path.dirname(own)) }, system],
  ["untrusted: nor a link into it", { trusted: false, searchPath: onPath(linked) }, system],
  ["untrusted: nor a setting that points into it", { trusted: false, configured: own }, undefined],
];

for (const [name, changes, expected] of cases) {
  test(name, () => assert.equal(findExecutable({ ...usual, ...changes }), expected));
}
