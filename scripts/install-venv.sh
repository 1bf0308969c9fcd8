#!/bin/sh
# Create .venv if it is missing, and install the given requirement ("." or ".[dev]") into it.
set -eu
cd "$(dirname "$0")/.."

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        set -- "$PYTHON"
    else
        set -- python3 python3.13 python3.12 python3.11 python3.14 python
    fi
    for candidate; do
        if is_supported "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    found=$("$1" --version 2>&1) || found="not found"
    fail "forkpoint needs Python 3.11 or newer, and $1 is $found." \
        "Install a newer one, or name it: make demo PYTHON=/path/to/python3.11"
}

# An interrupted set-up can leave an interpreter without pip, so check for both.
if ! is_supported .venv/bin/python || ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    python=$(find_python)
    "$python" -c 'import ensurepip, venv' 2>/dev/null ||
        fail "$python cannot create a virtual environment: its venv or ensurepip module is missing." \
            "On Debian or Ubuntu: sudo apt-get install python3-venv"
    "$python" -m venv --clear .venv
fi

echo "Installing forkpoint and its dependencies into .venv ..." >&2
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-input \
    --constraint constraints.txt --editable "$1"
