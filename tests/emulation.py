"""CPU stand-ins for flash attention and CUDA graphs, so that the code around them is tested without a GPU."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_fused.plan import planner
from trl_fused.runtime import attention, compiler, graphs


def segments(query, key, query_starts, key_starts, scale, window_size_left):
    """Each segment's queries, keys and attention probabilities [heads, queries, keys]."""
    for index in range(len(query_starts) - 1):
        rows, keys = (slice(*starts[index : index + 2].tolist()) for starts in (query_starts, key_starts))
        logits = torch.einsum("qhd,khd->hqk", query[rows], key[keys]) * scale
        distance = torch.arange(-logits.shape[1], 0)[:, None] - torch.arange(-logits.shape[2], 0)
        visible = (distance >= 0) & (distance <= (len(key) if window_size_left is None else window_size_left))
        yield rows, keys, logits.masked_fill(~visible, -torch.inf).softmax(-1)


def flash_forward(query, key, value, query_starts, key_starts, *_, scale, window_size_left=None, **__):
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    out = torch.full_like(query, torch.nan)
    for rows, keys, weights in segments(query, key, query_starts, key_starts, scale, window_size_left):
        out[rows] = torch.einsum("hqk,khd->qhd", weights, value[keys])
    return out, torch.zeros(query.shape[1], len(query)), *[torch.empty(0)] * 3


def flash_backward(grad, query, key, value, out, _, query_starts, key_starts, *__, scale, window_size_left=None, **___):
    group = query.shape[1] // key.shape[1]
    key, value = (part.repeat_interleave(group, 1) for part in (key, value))
    # The kernel leaves keys outside every segment uninitialised.
    query_grad, key_grad, value_grad = (torch.full_like(part, torch.nan) for part in (query, key, value))
    for rows, keys, weights in segments(query, key, query_starts, key_starts, scale, window_size_left):
        centred = torch.einsum("qhd,khd->hqk", grad[rows], value[keys]) - (grad * out)[rows].sum(-1).t()[..., None]
        query_grad[rows] = torch.einsum("hqk,khd->qhd", weights * centred * scale, key[keys])
        key_grad[keys] = torch.einsum("hqk,qhd->khd", weights * centred * scale, query[rows])
        value_grad[keys] = torch.einsum("hqk,qhd->khd", weights, grad[rows])
    return query_grad, *(part.unflatten(1, (-1, group)).sum(2) for part in (key_grad, value_grad))


KERNELS = torch.library.Library("aten", "IMPL")
KERNELS.impl("_flash_attention_forward", flash_forward, "CPU")
KERNELS.impl("_flash_attention_backward", flash_backward, "CPU")


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, changes nothing while it records, and replays on the very tensors that it recorded."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        result = args[0] if operation._schema.is_mutable else operation(*args, **kwargs or {})
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def capture_begin(self, *args, **kwargs):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.data.copy_(new)


def emulate_gpu(monkeypatch):
    obstacles = planner._obstacles

    def on_gpu(request, run, *others):
        return obstacles(request, planner.Run(**vars(run) | {"device": torch.device("cuda")}), *others)

    monkeypatch.setattr(planner, "_obstacles", on_gpu)
    monkeypatch.setattr(attention, "fits_flash", lambda query, value: True)
    monkeypatch.setattr(compiler, "COMPILE_OPTIONS", {"backend": "aot_eager"})
    monkeypatch.setattr(graphs, "sync_mode", lambda mode: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(graphs, "_capture_stream", lambda device: None)
