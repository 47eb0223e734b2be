# Copy this to .github/workflows/. In your repository, replace `uses: ./` with the place of
# pytest-kernopt's, as OWNER/pytest-kernopt@COMMIT, and name your own kernel or tests.
name: Kernels

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  gpu:
    # A pull request from a fork would run its code on your machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The gate needs the earlier commit.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: ./
        with:
          name: kernels-gpu
          kernel: examples/sum/sum.py
          # A pull request is tested as a merge commit, whose first parent can be newer than base.sha.
          baseline: git:${{ github.event_name == 'pull_request' && 'HEAD^1' || github.event.before }}
          max-regression: 5%

  # Triton kernels run in the interpreter, and .cu files compile if the runner has nvcc.
  no-gpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: ./
        with:
          name: kernels-no-gpu
          kernel: examples/sum/sum.py
          require-gpu: false
