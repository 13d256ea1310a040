"""The start-up check: compares each shortcut with the model's own forward pass on a small batch.

In half precision a comparison of values misses small faults, so the checks are exact wherever they can be.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from trl_fused.batch import PackedLayout, Sequences, build_sequences, pack, to_device
from trl_fused.compat.devices import uses_tf32
from trl_fused.compat.patching import in_mode, sync_mode, without_gradients
from trl_fused.kernels.head import Detail, LogitTransform, TokenScores
from trl_fused.model.anatomy import Anatomy
from trl_fused.plan.plan import describe
from trl_fused.runtime.attention import Audit, Unpackable
from trl_fused.runtime.head_tap import LogitRecipe, Projection, tapped_head
from trl_fused.runtime.packed import run_packed
from trl_fused.runtime.padded import FusedHead, predicting_rows, run_padded, score_output

# Three pairs, chosen half first: (prompt length, sequence length).
_SHAPES = [(2, 4), (3, 8), (4, 9), (2, 5), (3, 7), (4, 10)]
_TINY, _HUGE = 2.0**-10, 2.0**14

Agree = Callable[[str | None], str | None]  # this process's objection -> any process's
_T = TypeVar("_T")


class _Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Findings:
    """What the model can take. Each objection also rules out what follows it."""

    recipe: LogitRecipe | None = None
    head_objection: str | None = None
    packing_objection: str | None = None
    capture_objection: str | None = None  # to both CUDA graphs and compiling


def verify(
    model: nn.Module,
    anatomy: Anatomy,
    device: torch.device,
    *,
    sharded: bool,
    packing_objection: str | None,
    training: bool,
    agree: Agree,
) -> Findings:
    """Leaves the model and the random state as they were. `training` is the mode in which the model will run."""

    def attempt(check: Callable[[], _T]) -> tuple[_T | None, str | None]:
        try:
            result, objection = check(), None
        except torch.OutOfMemoryError:
            raise
        except (_Mismatch, Unpackable) as error:
            result, objection = None, str(error)
        except Exception as error:
            result, objection = None, f"a trial pass raised {describe(error)}"
        return result, agree(objection)

    if sharded and not anatomy.projections:
        return Findings(head_objection="its head is sharded and more than a linear layer")
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices), without_gradients(), in_mode(anatomy.model, False):
        probe = _Probe(model, anatomy, device)
        recipe, objection = attempt(probe.read_head)
        if objection is not None or recipe is None:
            return Findings(head_objection=objection)
        head = FusedHead(anatomy, recipe)
        if packing_objection is None:
            obstacle, packing_objection = attempt(lambda: probe.check_packed(head, training))
            if packing_objection is None:
                return Findings(recipe, capture_objection=agree(obstacle))
        return Findings(recipe, attempt(lambda: probe.check_padded(head))[1], packing_objection)


class _Probe:
    def __init__(self, model: nn.Module, anatomy: Anatomy, device: torch.device) -> None:
        self.model, self.anatomy, self.device = model, anatomy, device
        self.generator = torch.Generator().manual_seed(0)
        sequences = self._draw_sequences()
        self.sequences: Sequences = to_device(sequences, device)
        self.layout: PackedLayout = to_device(pack([sequences]), device)

    def read_head(self) -> LogitRecipe:
        """Feeds known values in place of the head's output, and reads the scale and the cap off the logits."""
        if self.anatomy.head is None:
            raise _Mismatch("the model names no output embedding")
        output = run_padded(self.model, self.sequences)
        self.expected = score_output(output, self.sequences, Detail.LOGPS).logps
        self.logit_size = output.logits.float().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        fed: list[Tensor] = []

        def stand_in(projection: Projection, hidden: Tensor) -> Tensor:
            sample = projection.forward(hidden[..., :1, :])
            self.precision = sample.dtype
            values = 10 * torch.randn(*hidden.shape[:-1], 1, generator=self.generator).to(sample.device)
            values = values + 5 * torch.randn(sample.shape[-1], generator=self.generator).to(sample.device)
            values = values.bfloat16().float()
            values.view(-1)[0], values.view(-1)[1] = _TINY, _HUGE
            fed.append(values)
            torch.set_grad_enabled(True)  # so that a parameter used after the head shows
            return values.clone()

        # FSDP's mixed precision rounds the output of each unit. The values survive the head's rounding and are widened
        # again, and the logits are read before the root's.
        outputs: list[Tensor] = []
        with (
            torch.no_grad(),
            tapped_head(self.anatomy, stand_in),
            self.anatomy.head.register_forward_hook(lambda module, inputs, output: output.float()),
            self.anatomy.model.register_forward_hook(lambda *call: outputs.append(call[2].logits), prepend=True),
        ):
            logits = run_padded(self.model, self.sequences).logits
        if hasattr(self.anatomy.model, "reshard"):
            logits = outputs[0]
        if len(fed) != 1:
            raise _Mismatch(f"the model calls its output embedding {len(fed)} times in a pass")
        if logits.requires_grad:
            raise _Mismatch("the model has trained parameters after its output embedding")
        scale, peak = logits.flatten()[0].item() / _TINY, logits.flatten()[1].item()
        transform = LogitTransform(scale, peak if 0 < peak < 0.5 * scale * _HUGE else None)
        expected = transform(fed[0][..., : logits.shape[-1]]).to(logits.device)
        if logits.shape != expected.shape or not torch.allclose(logits.float(), expected, rtol=1e-5, atol=1e-6):
            raise _Mismatch("the model does more to its logits than scale and cap them")
        return LogitRecipe(transform, logits.shape[-1], fed[0].shape[-1])

    def check_padded(self, head: FusedHead) -> None:
        def score(projection: Projection, hidden: Tensor) -> list[TokenScores]:
            return [head.score(projection, predicting_rows(hidden, self.sequences), self.sequences, Detail.LOGPS)]

        logps = head.during(lambda: run_padded(self.model, self.sequences), score)[0][0].logps
        if not self._close(logps, self.expected):
            raise _Mismatch("the fused head's log-probs differ from the model's own")

    def check_packed(self, head: FusedHead, training: bool) -> str | None:
        """Raises if packing is wrong. Returns what stands against CUDA graphs and compiling, if anything."""
        audit, row = Audit(), self.layout.row
        # The first pair and the last rejected answer become NaN, which spreads to whatever sees them.
        places = torch.arange(row.input_ids.shape[1], device=self.device)
        poisoned = (places < sum(row.query_lengths[:2])) | (places >= sum(row.query_lengths[:5]))

        def poison(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return output.masked_fill(poisoned[:, None].to(output.device), torch.nan)

        with self.anatomy.model.get_input_embeddings().register_forward_hook(poison):
            try:
                logps = self._score_packed(head, self.layout, audit)
            except (TypeError, AttributeError) as error:
                if "PackedMask" not in str(error):
                    raise
                raise _Mismatch("it works on the attention mask itself") from None
        owners = self.sequences.scored // self.sequences.input_ids.shape[1]
        clean = torch.isin(owners, owners.new_tensor([1, 2, 4]))
        if audit.calls == 0:
            raise _Mismatch("it doesn't use transformers' attention interface")
        if logps[clean].isnan().any():
            raise _Mismatch("it carries state from one sequence to the next")
        if not self._close(logps[clean], self.expected[clean]):
            raise _Mismatch("its packed log-probs differ from its padded ones")

        moved = replace(self.layout, row=replace(row, position_ids=row.position_ids // 2))
        with in_mode(self.anatomy.model, training):
            before = self._random_state()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                with sync_mode("warn") if self.device.type == "cuda" else nullcontext():
                    other = self._score_packed(head, moved, None)
            # Some models draw a number for each layer even when their layer dropout is 0.
            if before != self._random_state() and not torch.equal(other, self._score_packed(head, moved, None)):
                raise _Mismatch("it has dropout, and a shared prompt would share its noise")
        if torch.equal(other[clean], logps[clean]):
            raise _Mismatch("it ignores position ids")
        if self.anatomy.has_experts:
            return "its experts are routed by the data"
        if audit.by_segment:
            return "needs flash attention: bf16 or fp16, no attention soft cap, and an Ampere GPU or later"
        if any("synchronizing" in str(warning.message) for warning in caught):
            return "its forward pass waits for the device"
        return None

    def _score_packed(self, head: FusedHead, layout: PackedLayout, audit: Audit | None) -> Tensor:
        def score(projection: Projection, hidden: Tensor) -> list[TokenScores]:
            return head.score_sources(projection, hidden.squeeze(0), [self.sequences], layout.sources, Detail.LOGPS)

        return head.during(lambda: run_packed(self.model, self.anatomy, layout.row, audit=audit), score)[0][0].logps

    def _close(self, logps: Tensor, expected: Tensor) -> bool:
        exact = self.precision == torch.float32 and not uses_tf32()
        return (logps - expected.to(logps.device)).abs().mean().item() <= (
            1e-4 if exact else 0.1
        ) * self.logit_size + 1e-6

    def _random_state(self) -> list[int]:
        return (torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()).tolist()

    def _draw_sequences(self) -> Sequences:
        configs = (self.anatomy.model.config, self.anatomy.config)
        special = [item for config in configs for name, item in vars(config).items() if "token_i" in name]
        size = min(filter(None, (self.anatomy.input_size, self.anatomy.output_size, 1000)))
        ordinary = torch.tensor([token for token in range(size) if token not in special] or [0])
        prompts, lengths = torch.tensor(_SHAPES).t()[..., None]
        columns = torch.arange(int(lengths.max()))
        picks = torch.randint(len(ordinary), (len(_SHAPES) // 2, len(columns)), generator=self.generator)
        picks = torch.cat([picks, (picks + (columns >= prompts[: len(picks)])) % len(ordinary)])
        return build_sequences(ordinary[picks], columns < lengths, columns >= prompts)
