#!/bin/sh
# Runs the Triton checks on the oldest supported release. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
target=$PWD/.venv/oldest-triton

# Its interpreter cannot run loops under NumPy 2.4.
if [ ! -f "$target/installed" ]; then
    "$python" -m pip install --quiet --no-deps --upgrade --target "$target" \
        triton==3.6.0 numpy==2.3.5
    touch "$target/installed"
fi
export PYTHONPATH="$target${PYTHONPATH:+:$PYTHONPATH}"
"$python" -c "import triton; assert triton.__version__ == '3.6.0', triton.__version__"
# Releases differ in what they compile. The interpreted sweeps, the planted bugs and the count of
# compilations test our own code, so one release is enough.
export PYTEST_ADDOPTS="-k 'not planted and not varying_lengths'"
exec "$python" -m pytest tests/gpu_checks/test_triton.py \
    -k "a_few_cases or (compiled and not planted)" "$@"
