"""What a run waits for before its steps are fast."""

from unittest import mock

import emulation
import pytest
import tiny
import torch

from trl_fused.check import trials
from trl_fused.compat.rehearsal import is_rehearsal, rehearsal
from trl_fused.kernels.head import Detail
from trl_fused.kernels.head.torch_backend import TorchBackend
from trl_fused.runtime.layers import kernels as layer_kernels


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


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rehearsal_meets_each_variant_of_the_layers_kernels(dtype, tmp_path, monkeypatch):
    functions = pytest.importorskip("trl_fused.kernels.layer.functions")
    rehearsed, launch = {}, functions.launch

    def in_float32(kernel, programs, *args, **settings):  # The interpreter has no bf16.
        forms = (each.dtype if torch.is_tensor(each) else each is None for each in args)
        rehearsed.setdefault((kernel.fn.__name__, *forms, *settings.values()), is_rehearsal())
        wide = [each.float() if torch.is_tensor(each) else each for each in args]
        launch(kernel, programs, *wide, **settings)
        for given, written in zip(args, wide, strict=True):
            if torch.is_tensor(given):
                given.data.copy_(written)

    monkeypatch.setattr(functions, "launch", in_float32)
    for module in (layer_kernels, trials):
        monkeypatch.setattr(module, "runs_triton", lambda device: True)
    tiny.trainer("DPO", "fused", tmp_path, tiny.model().to(dtype), bf16=True, max_steps=1).train()
    assert len(rehearsed) > 6 and all(rehearsed.values()), rehearsed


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
