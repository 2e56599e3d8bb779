name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  # The runners have no GPU, and torch_npu needs a CPU build of torch.
  UV_TORCH_BACKEND: cpu

jobs:
  sessions:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, short_matrix, installs(wheel), oldest_and_newest, torch_npu(2.13.0)]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./dev '${{ matrix.session }}'

  weekly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session:
          - version(2.11)
          - version(2.12)
          - version(2.13)
          - version(2.14)
          - version(2.15)
          - version(2.16)
          - matrix
          - installs
          - no_compiler
          - last_release
          - torch_npu(2.14.0)
          - opinfo
          - sanitizers
          - arm
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for last_release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.session == 'arm'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - if: matrix.session == 'arm'
        run: |
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
          sudo apt-get update
          sudo apt-get install --yes qemu-user
      - run: ./dev '${{ matrix.session }}'
