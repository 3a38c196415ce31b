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

# The README's three commands, from the wheel.
rm -rf site
"$python" -m pip install --quiet --no-deps --target site wheels/*.whl
export PYTHONPATH="$work/site" PATH="$work/site/bin:$PATH"
commands=$(grep '^bayesian-transformer ' clone/README.md)
for file in reviews.csv new_reviews.csv; do
    awk 'BEGIN {
        print "text,label"
        for (i = 0; i < 120; i++) print (i % 2 ? "a fine film " i ",1" : "a dull film " i ",0")
    }' >"$file"
done
echo "$commands" | grep -v ' serve ' | sh -e
"$python" - "$(echo "$commands" | grep ' serve ' | sed 's/ *#.*//')" <<'PYTHON'
import csv, json, socket, subprocess, sys, time, urllib.request

with open("answers.csv", encoding="utf-8-sig") as file:
    assert [x["prediction"] for x in csv.DictReader(file)] == ["0", "1"] * 60
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
server = subprocess.Popen([*sys.argv[1].split(), "--port", str(port)])
body = json.dumps({"inputs": ["a fine film"]}).encode()
request = urllib.request.Request(
    f"http://127.0.0.1:{port}/predict", body, {"Content-Type": "application/json"}
)
direct, answers = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
try:
    while answers is None and server.poll() is None:
        try:
            answers = json.load(direct.open(request, timeout=300))
        except urllib.error.HTTPError:
            raise
        except OSError:
            time.sleep(0.5)
finally:
    server.terminate()
assert answers[0]["prediction"] == "1" and server.wait() == 0
PYTHON
echo "trained, predicted and served from the wheel"
