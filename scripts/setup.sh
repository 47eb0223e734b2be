# Sourced by the other scripts: goes to the checkout's root, and makes and enters .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! cat setup.cfg scripts/constraints.txt | cmp -s - .venv/installed-from; then
    "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --upgrade pip
    .venv/bin/python -m pip install --quiet --no-compile --constraint scripts/constraints.txt \
        --editable '.[dev]'
    # Compiling all of torch takes longer than installing it, and little of it is ever imported.
    PYTHONDONTWRITEBYTECODE='' .venv/bin/python -c 'import pytest, torch, triton'
    cat setup.cfg scripts/constraints.txt > .venv/installed-from
fi
export PATH="$PWD/.venv/bin:$PATH"
