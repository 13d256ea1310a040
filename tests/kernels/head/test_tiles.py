import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# By default, those with the least shared memory and with the most.
CHIPS = [(86, 99), (90, 227)] + [(80, 163), (89, 99)] * bool(os.environ.get("TRL_FUSED_ALL_CHIPS"))


@pytest.mark.parametrize(("architecture", "limit_kib"), CHIPS)
def test_every_tile_choice_compiles_within_the_chips_shared_memory(architecture, limit_kib):
    # In a process of its own: kernels defined under the interpreter can't be compiled.
    script = Path(__file__).with_name("compile_tiles.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, script, str(architecture)], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    used = json.loads(run.stdout)
    assert 16 * 1024 < max(used.values()) <= limit_kib * 1024, used
