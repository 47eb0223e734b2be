name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    defaults:
      run:
        shell: bash -el {0} # So that the environment below is entered.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: ci
          create-args: -c conda-forge python=3.12 cuda-nvcc=13.0 actionlint shellcheck
      - run: .ci/run

  # Set the repository's variable HAS_GPU_RUNNER to true once such a runner is registered.
  gpu:
    # A pull request from a fork would run its code on that machine.
    if: >-
      vars.HAS_GPU_RUNNER == 'true' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # With no GPU, every test below would skip and the job would pass.
      - run: source scripts/setup.sh && kernopt doctor --require-gpu --ncu
      - run: scripts/test -m gpu
