name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y dataset-fashion-mnist
      - run: .ci/run
        env:
          HCAPSNET_CUDA: pypi

  lowest-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install -y dataset-fashion-mnist
      - run: pipx install uv
      - run: .ci/lowest
        env:
          UV_PYTHON_PREFERENCE: only-managed # these come with their headers

  neon:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: ./run hcapsnet doctor
      # On ARM, the build called "baseline" is the NEON one.
      - run: ./run pytest tests/kernels/test_{accuracy,blocks,cpu,em}.py -k baseline

  windows:
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install .
      - name: Run the reference, outside the checkout
        working-directory: ${{ runner.temp }}
        shell: python
        run: |
          import torch
          from hcapsnet_ext import RoutingCapsules

          layer = RoutingCapsules(5, 4, 3, 2)
          layer(torch.randn(2, 5, 4)).sum().backward()
          assert layer.weight.grad.isfinite().all()
