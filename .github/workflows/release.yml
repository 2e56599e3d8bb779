name: Release

on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: PATH="$RUNNER_TEMP/bin:$PATH" ./dev release -- "$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ github.ref_name }}
          path: dist/${{ github.ref_name }}/
          if-no-files-found: error

  try-wheels:
    if: startsWith(github.ref_name, 'dvm-graph-fusion-v')
    needs: build
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: ${{ github.ref_name }}
          path: dist
      - run: pip install uv
      - run: uv pip install --system dist/*_"$(uname -m)".whl hypothesis numpy pytest
      - run: python -m pytest -m 'not gpu' test_op_table.py test_kernels.py test_cpu_builds.py
        working-directory: packages/dvm-graph-fusion/tests
