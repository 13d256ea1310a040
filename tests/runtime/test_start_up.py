"""What a run waits for before its steps are fast."""

from unittest import mock

import emulation
import pytest
import tiny

from trl_fused.compat.rehearsal import rehearsal
from trl_fused.kernels.head import Detail
from trl_fused.kernels.head.torch_backend import TorchBackend


@pytest.mark.parametrize(
    ("method", "settings", "detail"),
    [("DPO", {}, Detail.METRICS), ("DPO", dict(use_weighting=True), Detail.COLLISION), ("SFT", {}, Detail.METRICS)],
)
def test_check_and_training_share_the_heads_kernel_for_gradients(method, settings, detail, tmp_path, monkeypatch):
    variants, own = set(), TorchBackend.scan

    def scan(self, slab, state, detail, exps):
        variants.add((detail, exps is not None))
        return own(self, slab, state, detail, exps)

    monkeypatch.setattr(TorchBackend, "scan", scan)
    trainer = tiny.trainer(method, "fused", tmp_path, **settings)
    assert variants == {(Detail.LOGPS, False), (detail, True)}
    trainer.train()
    assert len(variants) == 2


@pytest.mark.parametrize("shown", [True, False])
def test_each_wait_is_named_where_progress_is_shown(shown, tmp_path, monkeypatch, capsys):
    emulation.emulate_gpu(monkeypatch)
    tiny.run("ORPO", "fused", tmp_path, fused_cuda_graphs=True, fused_compile=True, disable_tqdm=not shown)
    said = capsys.readouterr().err
    assert [each in said for each in ("checking the model", "compiling a layer", "capturing CUDA")] == [shown] * 3


def test_interrupted_rehearsal_leaves_triton_able_to_compile(monkeypatch):
    compiling = pytest.importorskip("triton.runtime._async_compile")
    monkeypatch.setattr(compiling, "as_completed", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt), rehearsal():
        pass
    assert compiling.active_mode.get() is None
