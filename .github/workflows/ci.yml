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
        session: [lint, tests, short_matrix, installs(wheel), oldest_and_newest, torch_npu]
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
          - opinfo
          - sanitizers
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ./dev '${{ matrix.session }}'
