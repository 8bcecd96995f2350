// Starts `trainlint server`, and starts it again when another one should run.

import * as vscode from "vscode";
import { LanguageClient } from "vscode-languageclient/node";

import { findExecutable } from "./executable";

const LANGUAGES = ["python", "yaml", "json", "jsonc", "shellscript", "makefile", "dockerfile", "markdown", "pip-requirements"];
const PATTERNS = ["**/*.{slurm,sbatch}", "**/{trainlint,pyproject}.toml"];

/** The part of the Python extension's API that is used. */
interface Environments {
  getActiveEnvironmentPath(): { path: string };
  resolveEnvironment(active: { path: string }): Promise<{ executable: { uri?: vscode.Uri } } | undefined>;
  onDidChangeActiveEnvironmentPath: vscode.Event<unknown>;
}

let client: LanguageClient | undefined;
let environments: Environments | undefined;
let restarts = Promise.resolve();

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  const output = vscode.window.createOutputChannel("trainlint");
  const log = (error: unknown) => output.appendLine(String(error));
  // One after another, so that two servers never run at once.
  const restart = () => (restarts = restarts.then(stop).catch(log).then(launch).catch(log));

  async function launch(): Promise<void> {
    if (!environments && vscode.workspace.isTrusted) {
      environments = await pythonEnvironments().catch((error) => void log(error));
      environments?.onDidChangeActiveEnvironmentPath(restart, undefined, context.subscriptions);
    }
    await start(output);
  }

  context.subscriptions.push(
    output,
    vscode.commands.registerCommand("trainlint.restart", restart),
    vscode.workspace.onDidGrantWorkspaceTrust(restart),
    vscode.workspace.onDidChangeConfiguration((event) => event.affectsConfiguration("trainlint.path") && restart()),
  );
  await restart();
}

export function deactivate(): Promise<void> {
  return restarts.then(stop);
}

async function pythonEnvironments(): Promise<Environments | undefined> {
  const python = vscode.extensions.getExtension<{ environments: Environments }>("ms-python.python");
  return (await python?.activate())?.environments;
}

async function start(output: vscode.OutputChannel): Promise<void> {
  const configured = vscode.workspace.getConfiguration("trainlint").get<string>("path");
  const selected = await environments?.resolveEnvironment(environments.getActiveEnvironmentPath());
  const command = findExecutable({
    configured,
    interpreter: selected?.executable.uri?.fsPath,
    searchPath: process.env.PATH ?? "",
    trusted: vscode.workspace.isTrusted,
    workspaceFolders: (vscode.workspace.workspaceFolders ?? []).map((folder) => folder.uri.fsPath),
  });
  if (!command) {
    output.appendLine(notFound(configured));
    void vscode.window.showWarningMessage(notFound(configured));
    return;
  }
  output.appendLine(`Starting ${command}`);
  client = new LanguageClient(
    "trainlint",
    { command, args: ["server"] },
    {
      documentSelector: [
        ...LANGUAGES.map((language) => ({ scheme: "file", language })),
        ...PATTERNS.map((pattern) => ({ scheme: "file", pattern })),
      ],
      initializationOptions: () => vscode.workspace.getConfiguration("trainlint"),
      synchronize: { configurationSection: "trainlint" },
      outputChannel: output,
    },
  );
  await client.start();
}

async function stop(): Promise<void> {
  const running = client;
  client = undefined;
  if (running?.isRunning()) {
    await running.dispose();
  }
}

function notFound(configured: string | undefined): string {
  if (!vscode.workspace.isTrusted) {
    return "trainlint was not found outside this workspace. Trust the workspace to use its Python environment.";
  }
  return configured
    ? "The trainlint.path setting is not the absolute path of an executable."
    : "trainlint was not found. Install it in the selected Python environment, then run 'trainlint: Restart Server'.";
}
