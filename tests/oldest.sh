#!/bin/sh
# Runs a short set of tests on the oldest versions that pyproject.toml allows. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
venv=.venv-oldest

if [ ! "$venv/installed" -nt pyproject.toml ]; then
    # Each lower bound of a user's dependency, as a pin. Triton has a lane of its own.
    pins=$(sed -n '/^dependencies/,/^dev = /p' pyproject.toml | grep -v '^triton\|^peers' |
        grep -o '[A-Za-z-]*>=[0-9.]*' | sed 's/>=/==/')
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile $pins ninja pybind11 matplotlib pytest
    touch "$venv/installed"
fi
# Less optimisation builds sooner. The cache's key does not know of it, so the cache is apart.
printf '#!/bin/sh\nexec %s "$@" -O1\n' "${CXX:-c++}" >"$venv/quick-c++"
chmod +x "$venv/quick-c++"
export CXX="$PWD/$venv/quick-c++" BAYES_KERNELS_CACHE="$PWD/$venv/kernels"
tests=tests/transformer
exec "$venv/bin/python" -m pytest -m "not slow" tests/stored tests/test_docs.py \
    tests/kernels/test_registration.py $tests/hf $tests/test_convert.py $tests/test_layer.py \
    $tests/test_scores.py $tests/test_calibration.py $tests/test_order_averaging.py \
    --deselect $tests/test_convert.py::test_a_real_checkpoint "$@"
