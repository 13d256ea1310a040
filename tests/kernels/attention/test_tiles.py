import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_the_largest_heads_compile_within_the_smallest_shared_memory():
    # In a process of its own: kernels defined under the interpreter can't be compiled.
    command = [sys.executable, Path(__file__).with_name("compile_tiles.py"), "86", "bfloat16", "256"]
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "DISABLE_PTXAS_OPT": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    used = json.loads(run.stdout)
    assert 16 * 1024 < max(used.values()) <= 99 * 1024, used
