"""The child process of a build: `python -m bayes_kernels._runtime.compiler JSON`.

cpp_extension reads its settings from the process, and a build must not change the user's.
"""

import json
import os
import shlex
import sys

from torch.utils import cpp_extension


def main(arguments: str) -> None:
    # It does not quote torch's folder for the linker.
    cpp_extension.TORCH_LIB_PATH = shlex.quote(cpp_extension.TORCH_LIB_PATH)
    if toolkit := os.environ.get("CUDA_HOME"):  # which a CPU build of torch ignores
        cpp_extension.CUDA_HOME = toolkit
    try:
        cpp_extension.load(**json.loads(arguments), is_python_module=False)
    except Exception as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(sys.argv[1])
