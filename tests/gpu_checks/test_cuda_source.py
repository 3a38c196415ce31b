"""The CUDA source through CMake: nvcc compiles it, and it runs on the CPU under sanitizers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def require(tool):
    if shutil.which(tool) is None:
        pytest.skip(f"{tool} is not installed")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return result.returncode, result.stdout + result.stderr


class Project:
    """A build of a copy of the sources, in which bugs can be planted."""

    def __init__(self, folder):
        self.sources, self.build = folder / "csrc", folder / "build"
        self.restore()
        options = "-DBK_SANITIZE=ON", f"-DBK_CUDA_SOURCES={self.sources}"
        status, output = run("cmake", "-S", ROOT, "-B", self.build, *options)
        assert status == 0, output

    def restore(self):
        # Fresh time stamps, or the build would keep an earlier bug.
        shutil.copytree(ROOT / "csrc", self.sources, copy_function=shutil.copy, dirs_exist_ok=True)

    def plant(self, name, sound, broken):
        (path,) = (x for x in self.sources.glob(f"*/cuda/{name}") if sound in x.read_text())
        assert path.read_text().count(sound) == 1
        path.write_text(path.read_text().replace(sound, broken))

    def make(self, target):
        return run("cmake", "--build", self.build, "--target", target)

    def emulate(self):
        status, output = self.make("test_cuda")
        assert status == 0, output
        return run(self.build / "test_cuda")


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    require("cmake")
    require(os.environ.get("CXX", "c++"))
    return Project(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def project(configured):
    configured.restore()
    return configured


def test_the_kernels_pass_under_sanitizers(project):
    status, output = project.emulate()
    assert status == 0 and "passed" in output, output


BUGS = {
    "missing barrier": (
        ("solver.cuh", "__syncthreads();  // the matching is whole again", ""),
        ("FAILED", "ERROR: AddressSanitizer"),
    ),
    "one board for every turn": (
        ("solver.cuh", "boards_ + turn % 2 * kMostWarps", "boards_"),
        ("FAILED", "ERROR: AddressSanitizer"),
    ),
    "shared overrun": (("solver.cuh", "32 * columns", "29 * columns"), ("use-after-poison",)),
    "global overrun": (("kernels.cu", "if (i < n) noisy", "noisy"), ("heap-buffer-overflow",)),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_on_the_emulator(project, bug):
    change, symptoms = BUGS[bug]
    project.plant(*change)
    status, output = project.emulate()
    assert status != 0 and any(symptom in output for symptom in symptoms), output


def test_nvcc_compiles_without_warnings_or_spills(project):
    require("nvcc")
    status, output = project.make("cuda_kernels")
    assert status == 0, output
    assert output.count("for 'sm_80'") == output.count("for 'sm_90'") == 10


def test_nvcc_refuses_a_planted_call_of_host_code(project):
    require("nvcc")
    project.plant("noise.cuh", "__device__ inline float gumbel", "inline float gumbel")
    status, output = project.make("cuda_kernels")
    assert status != 0 and "calling a __host__ function" in output, output
