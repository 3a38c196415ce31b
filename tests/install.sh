#!/bin/sh
# Installs the committed tree from a path, a wheel and a git URL, and uses each outside the checkout.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
for source in ./clone wheels/*.whl "git+file://$work/clone"; do
    rm -rf site
    "$python" -m pip install --quiet --no-deps --target site "$source"
    diff -r clone/csrc site/bayes_kernels/_csrc
    PYTHONPATH=$work/site BAYES_KERNELS_BACKEND=cpu "$python" - <<'PYTHON'
import importlib.metadata, os, torch, bayes_kernels, bayesian_transformer

for package in (bayes_kernels, bayesian_transformer):
    assert package.__file__.startswith(os.environ["PYTHONPATH"]), package.__file__
layer = bayesian_transformer.BayesianExpectationTransformerLayer({"d_model": 32, "n_heads": 4})
out = layer(torch.randn(2, 64, 32), return_uncertainty=True)
assert out["spread"].min() > 0
(installed,) = importlib.metadata.distributions(path=[os.environ["PYTHONPATH"]])
assert installed.entry_points and all(entry.load() for entry in installed.entry_points)
PYTHON
    echo "installed and ran: $source"
done
