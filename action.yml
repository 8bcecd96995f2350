name: trainlint
description: Annotates the training runs that will crash, with why, and which line to change.
branding:
  icon: alert-triangle
  color: orange

inputs:
  paths:
    description: Files and folders to check, separated by spaces. Write one on each line if any holds a space.
    default: .
  fail-on:
    description: The least severity that fails the step (error, warning or note), or never. By default, the project's setting.
    default: ""
  strict:
    description: Whether the step also fails when a training run could not be followed (true or false). By default, the project's setting.
    default: ""
  baseline:
    description: A file from `trainlint check --write-baseline`, whose findings are left out.
    default: ""
  sarif-file:
    description: Where to write a SARIF report as well. It is written even when findings fail the step.
    default: ""
  working-directory:
    description: The folder that the other inputs are relative to.
    default: .

runs:
  using: composite
  steps:
    - name: Install trainlint
      shell: bash
      # An environment of its own leaves the job's packages alone, and -I keeps the checkout's modules out.
      run: |
        python3 -I -m venv "$RUNNER_TEMP/trainlint"
        "$RUNNER_TEMP/trainlint/bin/python" -I -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"

    - name: Check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs reach the script only as variables, so none is ever read as shell code.
      env:
        INPUT_PATHS: ${{ inputs.paths }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_SARIF_FILE: ${{ inputs.sarif-file }}
      run: bash "$GITHUB_ACTION_PATH/scripts/action-check" "$RUNNER_TEMP/trainlint/bin/python"
