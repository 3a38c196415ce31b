"""Packages the Python code and the kernel sources, which compile on first use.

torch is not imported here: an isolated build stays small, and no ABI can mismatch.
"""

from setuptools import find_namespace_packages, find_packages, setup

SOURCES = "bayes_kernels._csrc"

setup(
    packages=[
        *find_packages(include=["bayes_kernels*"]),
        *find_packages("python"),
        *(f"{SOURCES}.{name}" for name in find_namespace_packages("csrc")),
    ],
    package_dir={"bayesian_transformer": "python/bayesian_transformer", SOURCES: "csrc"},
    package_data={"": ["*.h", "*.cpp", "*.cu", "*.cuh", "py.typed"]},
    include_package_data=False,
)
