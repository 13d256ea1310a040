"""DeepSpeed's ZeRO, whose engine owns the backward pass and the update."""

import math
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_fused.compat.engines import holding_back_the_update
from trl_fused.compat.modules import Place, hook_tables, is_shard, places_of, whole_shape
from trl_fused.compat.patching import patched
from trl_fused.compat.sharding import in_whole_shapes, let_go_of, overflow_found_at_once, without_engine_hooks
from trl_fused.engine.parallel.handing import empty_pass
from trl_fused.engine.parallel.sharded import Sharded, Unit
from trl_fused.engine.parallel.single import STATE_BYTES, Pending

_GATHERED_TOGETHER = 2**27  # elements
# Sections of a config that act in the engine's forward pass, or split the model in other ways.
_OF_THE_FORWARD_PASS = ("torch_autocast", "compile", "tensor_parallel", "expert_parallel", "flops_profiler")


class ZeRO(Sharded):
    def begin_run(self) -> None:
        """A leaf module's gradients are reduced from a hook on its positional inputs, too early if it has none."""
        if self.accelerator is None:
            return
        engine = self._engine
        leaves = {name: each for name, each in engine.module.named_parameters() if hasattr(each, "ds_z3_leaf_module")}

        def step(*args: Any, **kwargs: Any) -> Any:
            if name := next((name for name, each in leaves.items() if each.grad is not None), None):
                raise ValueError(
                    f"DeepSpeed would drop the gradient of {name}, as its config makes a leaf module of "
                    f"{type(leaves[name].ds_z3_leaf_module).__name__}. Leave that out of leaf_module, or lower "
                    "stage3_module_granularity_threshold."
                )
            return type(engine).step(engine, *args, **kwargs)

        if leaves and engine.zero_optimization_stage() == 3:
            engine.step = step

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.accelerator is None:
            raise ValueError("DeepSpeed keeps gradients out of .grad. Use a trainer for it, or DDP or FSDP2.")
        with nullcontext() if last else holding_back_the_update(self.accelerator):
            self.accelerator.backward(loss, scale_wrt_gas=False)

    def pending_bytes(self, model: nn.Module, pending: Pending) -> Counter[torch.device]:
        """The engine has its float32 weights already, and at stage 3 its gradients and buckets."""
        if self.accelerator is None:
            return Counter()
        engine, trained = self._engine, [each for each in model.parameters() if each.requires_grad]
        stage, count = engine.zero_optimization_stage(), sum(math.prod(whole_shape(each)) for each in trained)
        own = count / (self.accelerator.num_processes if stage else 1)
        buckets = (1 + engine.zero_overlap_comm()) * engine.zero_reduce_bucket_size() * (stage in (1, 2))
        size = trained[0].itemsize * (count * (stage < 2) + own * (stage == 2) + buckets)
        if not engine.zero_use_cpu_optimizer():
            size += own * (4 + STATE_BYTES * pending.optimizer_state)  # It updates with float32 gradients.
        return Counter({self.accelerator.device: int(size)})

    def obstacle(self, model: nn.Module, device: torch.device) -> str | None:
        engine = self._engine
        if not engine.zero_optimization_stage() or not hasattr(engine, "scale"):
            return "DeepSpeed runs without ZeRO, or is too old"
        if engine.zero_offload_param() is not None and engine.zero_offload_param().device != "none":
            return "they are offloaded"
        sections = {name: engine.config.get(name) or {} for name in _OF_THE_FORWARD_PASS}
        if name := next((name for name, each in sections.items() if each and each.get("enabled", True)), None):
            return f"DeepSpeed's config has {name}"
        if any(each.requires_grad and hasattr(each, "ds_z3_leaf_module") for each in model.parameters()):
            return "DeepSpeed reduces its leaf modules, such as experts, within their own backward pass"
        return super().obstacle(model, device)

    def units(self, model: nn.Module, trains: bool) -> list[Unit]:
        by_parameter: dict[Tensor, list[Place]] = {}
        for table, name in places_of(model.modules()):
            if is_shard(table[name]) or trains and table[name].requires_grad:
                by_parameter.setdefault(table[name], []).append((table, name))
        # Frozen ones apart, as they aren't gathered for each step.
        groups: dict[tuple[bool, torch.dtype, int], list[Tensor]] = {}
        sizes: Counter[bool] = Counter()
        for each in by_parameter:
            sizes[each.requires_grad] += math.prod(whole_shape(each))
            key = (each.requires_grad, each.dtype, sizes[each.requires_grad] // _GATHERED_TOGETHER)
            groups.setdefault(key, []).append(each)
        return [
            Unit([place for each in group for place in by_parameter[each]], partial(_gathered, group))
            for group in groups.values()
        ]

    def backward_round(self, loss: Tensor) -> None:
        self._engine.scale(loss).backward()

    def reduce(self, model: nn.Module, twins: dict[Tensor, Tensor]) -> None:
        """Also takes the update, as accelerate's backward pass would."""
        engine = self._engine
        engine.set_gradient_accumulation_boundary(True)
        # At stage 3, the hooks would empty the parameters again.
        with in_whole_shapes(twins), without_engine_hooks(hook_tables(engine.module)):
            loss = empty_pass(engine, engine.module, {each: twin.grad for each, twin in twins.items()})
            engine.backward(loss, scale_wrt_gas=False)
        if engine.zero_optimization_stage() == 3 and any(each.grad is not None for each in twins):
            raise RuntimeError("DeepSpeed left a gradient unreduced, and would drop it. Set use_fused_loss=False.")
        with patched(overflow_found_at_once(engine.optimizer)):
            engine.step()

    @property
    def _engine(self) -> Any:
        return self.accelerator.deepspeed_engine_wrapped.engine


def _gathered(parameters: list[Tensor]) -> Any:
    """Does nothing before stage 3."""
    import deepspeed

    let_go_of(parameters)
    return deepspeed.zero.GatheredParameters(parameters)
