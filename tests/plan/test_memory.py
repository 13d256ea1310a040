import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_fused.plan import sizing
from trl_fused.plan.facts import Workload
from trl_fused.plan.memory import Budget, Footprint, MemoryOptions

GIB = 2**30
# Llama-3-8B with LoRA, in bf16.
FOOTPRINT = Footprint(32, 110_000, 57_344, 8192, 8320, 70_000)


def test_savings_come_in_order_of_their_cost():
    def saving(gib, host=90):
        return Budget(FOOTPRINT, gib * GIB, gib * GIB, host * GIB).memory_options(28_672, 32, packed=True)

    assert saving(math.inf) == MemoryOptions()
    assert saving(60) == MemoryOptions(saving(60).recomputed) and 0 < saving(60).recomputed < saving(30).recomputed < 32
    assert saving(19).tile_tokens and not saving(19).offloaded
    assert saving(6).offloaded > saving(12).offloaded > 0 and saving(6).keeps_attention
    assert not saving(6, host=9).keeps_attention and saving(6, host=0).offloaded == 0


@given(st.integers(1, 300_000), st.floats(0.1, 100), st.floats(0, 100), st.integers(0, 32))
def test_saving_keeps_to_its_bounds_and_does_no_more_than_it_must(tokens, gib, host, permitted):
    budget = Budget(FOOTPRINT, gib * GIB, gib * GIB, host * GIB)
    saving = budget.memory_options(tokens, permitted, packed=True)
    assert saving.offloaded <= saving.recomputed <= permitted
    assert saving.offloaded * budget.pinned(tokens, saving) <= budget.host
    assert budget.fits(tokens, saving) or saving.recomputed == permitted
    assert saving.recomputed == 0 or not budget.fits(tokens, MemoryOptions(saving.recomputed - 1))


@pytest.mark.parametrize(
    ("kib_a_token", "step", "longest", "expected"),
    [(800, 5800, 1900, 4096), (800, 5200, 1900, 2944), (800, 5000, 1900, 2560), (800, 4700, 1700, 2048)]
    + [(1600, 6000, 1900, 2560), (3700, 6000, 1500, 2048), (3700, 3600, 1024, 1792), (800, 6000, 5000, 5008)],
)
def test_passes_from_graphs_are_sized_by_their_activations(kib_a_token, step, longest, expected):
    footprint, workload = Footprint(1, 0, 0, 0, 0, 1024 * kib_a_token), Workload(100, step, longest)
    assert sizing._wanted_from_graphs(workload, footprint) == expected


@pytest.mark.parametrize(
    ("top", "expected"),
    [(3344, (640, 1280, 1792, 2176, 2816, 3200, 3344)), (80, (16, 32, 48, 64, 80))],
)
def test_graphs_hold_whole_tiles_unless_passes_are_tiny(top, expected):
    assert sizing._graph_sizes(top, sizing._MANY_SIZES) == expected
