name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - python: "3.11"
          # The oldest release in `requires-python`.
          - python: "3.10"
            arguments: --quick
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
      - name: Run the checks
        run: .ci/run ${{ matrix.arguments }}

  action:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The example has a fault on purpose, so it is annotated without failing the job.
      - uses: ./
        with:
          paths: examples
          fail-on: never
          sarif-file: trainlint.sarif
      - name: Expect the example's finding
        run: jq --exit-status '.runs[0].results | any(.ruleId == "TL102")' trainlint.sarif
