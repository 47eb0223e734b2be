name: pytest-kernopt
description: Check, time and gate GPU kernels, with a job summary and annotations.

inputs:
  kernel:
    description: The candidate. Several, one a line, or a glob, are ranked. Empty runs the tests.
    default: ""
  baseline:
    description: What the gate compares with, as git:REF or a saved JSON file. Empty is no gate.
    default: ""
  max-regression:
    description: The gate's limit, as in 5%. It has no effect without a baseline.
    default: ""
  require-gpu:
    description: Fail where there is no GPU. With false, what the CPU can check is checked.
    default: "true"
  args:
    description: More arguments for pytest, quoted as for a shell. Nothing in them is expanded.
    default: ""
  working-directory:
    description: Where to run pytest.
    default: .
  python:
    description: The Python that has the project's own packages.
    default: python
  install:
    description: Install this version of pytest-kernopt into that Python.
    default: "true"
  name:
    description: Of the artifact and the cache. Give each job of a workflow its own.
    default: kernopt

outputs:
  results:
    description: The folder that holds run/, benchmarks.json and junit.xml.
    value: ${{ steps.pytest.outputs.results }}

runs:
  using: composite
  steps:
    - name: Install pytest-kernopt
      if: inputs.install == 'true'
      shell: bash
      env:
        KERNOPT_PYTHON: ${{ inputs.python }}
      run: |
        "$KERNOPT_PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"

    - name: Restore the strategy memory and the builds
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/kernopt-cache
        key: ${{ inputs.name }}-kernopt-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ inputs.name }}-kernopt-

    # Inputs reach the script as variables. Written into it, they would be run as code.
    - name: Run pytest
      id: pytest
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        KERNOPT_PYTHON: ${{ inputs.python }}
        KERNOPT_KERNEL: ${{ inputs.kernel }}
        KERNOPT_BASELINE: ${{ inputs.baseline }}
        KERNOPT_MAX_REGRESSION: ${{ inputs.max-regression }}
        KERNOPT_REQUIRE_GPU: ${{ inputs.require-gpu }}
        KERNOPT_ARGS: ${{ inputs.args }}
      run: |
        results=$(mktemp -d "$RUNNER_TEMP/kernopt-results-XXXXXX")
        echo "results=$results" >> "$GITHUB_OUTPUT"
        cache=$RUNNER_TEMP/kernopt-cache
        mkdir -p "$cache"
        export KERNOPT_CACHE_DIR=${KERNOPT_CACHE_DIR:-$cache/builds}
        export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}

        options=(
          "--kernopt-run-dir=$results/run"
          "--kernopt-memory=$cache/global_strategy_memory.json"
          "--benchmark-json=$results/benchmarks.json"
          "--junitxml=$results/junit.xml"
        )
        while read -r kernel; do
          if [ -n "$kernel" ]; then options+=("--kernopt-kernel=$kernel"); fi
        done <<< "$KERNOPT_KERNEL"
        if [ -n "$KERNOPT_BASELINE" ]; then
          options+=("--kernopt-baseline=$KERNOPT_BASELINE")
          if [ -n "$KERNOPT_MAX_REGRESSION" ]; then
            options+=("--kernopt-max-regression=$KERNOPT_MAX_REGRESSION")
          fi
        fi
        if [ "$KERNOPT_REQUIRE_GPU" != false ]; then options+=(--kernopt-require-gpu); fi

        "$KERNOPT_PYTHON" -m pytest_kernopt github "${options[@]}" "--args=$KERNOPT_ARGS"

    - name: Save the strategy memory and the builds
      if: ${{ !cancelled() && steps.pytest.outputs.results != '' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/kernopt-cache
        key: ${{ inputs.name }}-kernopt-${{ github.run_id }}-${{ github.run_attempt }}

    - name: Upload the run
      if: ${{ !cancelled() && steps.pytest.outputs.results != '' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.name }}
        path: ${{ steps.pytest.outputs.results }}
        if-no-files-found: ignore
        overwrite: true
