"""The check: compares each shortcut with the model's own pass on a small batch, as training will run it.

In half precision a comparison of values misses small faults, so the checks are exact wherever they can be.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trl_fused.batch import Examples, Layout, TokenTree, lay_out, to_device
from trl_fused.check.footprint import measure_footprint
from trl_fused.check.heads import known_values, logp_head, reward_head
from trl_fused.check.images import ImageTrial
from trl_fused.check.probe import cut_before, equal_tokens, parameters_on_trial, probe_examples
from trl_fused.check.warming import warm_kernels
from trl_fused.compat.devices import (
    drew_numbers,
    random_state,
    runs_triton,
    set_random_state,
    uses_tf32,
    without_cudnn_attention,
    without_onednn,
)
from trl_fused.compat.patching import in_mode, patched, sync_mode, without_gradients
from trl_fused.compat.peft import no_repacking
from trl_fused.compat.recurrent import without_broken_fla
from trl_fused.compat.transformers import PLAIN_CHECKPOINT, no_checkpointing, plain_checkpointing
from trl_fused.kernels.head import Detail, backend_for
from trl_fused.model.adapters import adapter_configs, adapter_dropouts
from trl_fused.model.anatomy import Anatomy
from trl_fused.model.mixers import find_mixers
from trl_fused.plan.facts import Findings, SetUp
from trl_fused.plan.memory import MemoryOptions
from trl_fused.plan.plan import describe
from trl_fused.runtime.heads.tap import FusedHead, Head, HeadCall, tapped_head
from trl_fused.runtime.layers.attention import Audit, Obstacle
from trl_fused.runtime.mixers import Mixer, ways_to_mix
from trl_fused.runtime.packed import LayerOptions, run_packed
from trl_fused.runtime.padded import predicting_rows, run_padded, score_output

_COMPARED_PARAMETERS = 16  # spread over the model: all gradients twice over might not fit

Agree = Callable[[Any], Any]  # this process's finding -> the first true one of any process
_T = TypeVar("_T")


class Checked(NamedTuple):
    findings: Findings
    head: Head | None = None
    attention_bytes: int = 0  # of all layers' outputs, for each token
    mixer: type[Mixer] = Mixer


def check(
    model: nn.Module,
    anatomy: Anatomy,
    set_up: SetUp,
    rows: Examples | None,
    *,
    may_pack: bool,
    trains: bool,
    differentiable: bool,
    agree: Agree,
) -> Checked:
    """Leaves the model and the random state as they were.

    A sharded model is checked without gradients and with its adapters as they are, as its engine owns both.
    """

    def attempt(trial: Callable[[], _T]) -> tuple[_T | None, str | None]:
        try:
            result, obstacle = trial(), None
        except torch.OutOfMemoryError:
            raise
        except Obstacle as error:
            result, obstacle = None, str(error)
        except Exception as error:
            result, obstacle = None, f"a trial pass raised {describe(error)}"
        return result, agree(obstacle)

    with _without_a_trace(anatomy, set_up.device, trains) as stack, without_cudnn_attention():
        trained = (
            stack.enter_context(parameters_on_trial(anatomy.model)) if set_up.weights_stay and differentiable else []
        )
        silenced = adapter_dropouts(anatomy.model) if set_up.any_adapter_noise else []
        stack.enter_context(patched((each, "p", 0.0) for each in silenced))
        trials = _Trials(model, anatomy, set_up, probe_examples(anatomy, rows), trained)
        kind, obstacle = attempt(trials.read_head)
        if obstacle is not None or kind is None:
            return Checked(Findings(head_obstacle=obstacle))
        head = FusedHead(anatomy, kind)
        name = backend_for(set_up.device).name if anatomy.projections else "module"
        noisy, draws = bool(agree(trials.noisy)), bool(agree(trials.draws_numbers)) or bool(silenced)
        found = Findings("reward" if anatomy.gives_rewards else name, noisy=noisy, draws_numbers=draws)
        for mixer in ways_to_mix(anatomy) if may_pack and not found.noisy else ():
            # A sharding engine's collectives must not depend on what a rehearsal leaves in memory.
            if set_up.weights_stay and runs_triton(set_up.device):
                warm_kernels(model, head, trials.packed, LayerOptions(mixer=mixer(anatomy)), trained, set_up.detail)
            waits, obstacle = attempt(partial(trials.check_packed, head, mixer(anatomy)))
            if obstacle is None and set_up.images:
                images, obstacle = attempt(partial(trials.with_images(head, mixer(anatomy)).run, rows))
                found = replace(found, images=images)
            if obstacle is None:
                lacks, waits = bool(agree(trials.audit.lacks_kernel)), bool(agree(waits))
                found = replace(found, lacks_attention_kernel=lacks, waits_for_device=waits, unfolds=mixer.unfolds)
                found = replace(found, attention_needs_segments=bool(agree(trials.audit.needs_segments)))
                return Checked(replace(found, packing_obstacle=None), kind, trials.audit.output_bytes, mixer)
            found = replace(found, packing_obstacle=obstacle)
        found = replace(found, head_obstacle=attempt(partial(trials.check_padded, head))[1])
        if found.head_obstacle is None and not found.noisy:
            found = replace(found, cutting_obstacle=attempt(partial(trials.check_cut, head))[1])
        return Checked(found, kind)


def with_footprint(
    checked: Checked,
    model: nn.Module,
    anatomy: Anatomy,
    set_up: SetUp,
    packed: bool,
    trains: bool,
    backward: Callable[[Tensor], None] | None,
) -> Checked:
    assert checked.head is not None
    head, device = FusedHead(anatomy, checked.head), set_up.device

    def score(examples: Examples) -> Tensor:
        layout = lay_out(examples, device, packed)
        return _score(model, head, layout, LayerOptions(mixer=checked.mixer(anatomy)), detail=set_up.detail)

    with _without_a_trace(anatomy, device, trains), torch.enable_grad():
        token = int(probe_examples(anatomy, None).sequences.input_ids[0, 0])
        footprint = measure_footprint(anatomy, token, score, checked.attention_bytes, backward)
    if packed and checked.mixer.unfolds:
        # A pair's mixers see its prompt twice.
        footprint = replace(footprint, layer=2 * footprint.layer - footprint.mlp)
    return checked._replace(findings=replace(checked.findings, footprint=footprint))


def _without_a_trace(anatomy: Anatomy, device: torch.device, trains: bool) -> ExitStack:
    stack = ExitStack()
    stack.callback(set_random_state, device, random_state(device))
    # In training mode, a batch norm or a router would add the trial batch to its statistics.
    for buffer in anatomy.model.buffers() if trains or anatomy.model.training else ():
        stack.callback(_restore, buffer, buffer.clone() if buffer.nbytes < 2**20 else buffer)
    stack.enter_context(torch.inference_mode(False))
    # In the middle of a run checkpointing is on, and activated LoRA then leaves hooks for a backward pass.
    stack.enter_context(patched(no_checkpointing(anatomy.layers)))
    stack.enter_context(patched(no_repacking(anatomy.model)))
    stack.enter_context(patched(without_broken_fla(find_mixers(anatomy.layers), device)))
    stack.enter_context(in_mode(anatomy.model, True) if trains else nullcontext())
    stack.enter_context(without_gradients())
    return stack


def _restore(buffer: Tensor, before: Tensor) -> None:
    buffer.data.copy_(before)


def _score(
    model: nn.Module,
    head: FusedHead,
    layout: Layout,
    options: LayerOptions,
    audit: Audit | None = None,
    detail: Detail = Detail.LOGPS,
) -> Tensor:
    sequences, packing = layout.sequences, layout.packing
    if packing is None:
        forward, pick = partial(run_padded, model, sequences), partial(predicting_rows, sequences=sequences)
    else:
        forward, pick = partial(run_packed, model, head.anatomy, packing.tree, options, audit), partial(packing.pick)
    return head.during(forward, pick, sequences.targets, detail)[0].logps


class _Trials:
    def __init__(
        self, model: nn.Module, anatomy: Anatomy, set_up: SetUp, examples: Examples, trained: list[Tensor]
    ) -> None:
        self.model, self.anatomy, self.set_up, self.device = model, anatomy, set_up, set_up.device
        self.trained = trained[:: -(-len(trained) // _COMPARED_PARAMETERS) or 1]
        self.padded, self.packed = (lay_out(examples, self.device, packed) for packed in (False, True))
        self.audit, self.random_state = Audit(), random_state(self.device)

    def read_head(self) -> Head:
        """Feeds known values in place of the head's output, and sees what the model makes of them."""
        rewards = self.anatomy.gives_rewards
        if self.anatomy.head is None:
            raise Obstacle("it has no score layer" if rewards else "the model names no output embedding")
        self._run_own()
        sequences, fed = self._part(2).sequences, []

        def replacement(projection: HeadCall, hidden: Tensor) -> Tensor:
            sample = projection.forward(hidden[..., :1, :])
            self.exact = sample.dtype == torch.float32 and not (sample.is_cuda and uses_tf32())
            fed.append(known_values(hidden, sample))
            torch.set_grad_enabled(True)  # so that a parameter used after the head shows
            return fed[-1].clone()

        # FSDP's mixed precision rounds the output of each unit. The values survive the head's rounding and are widened
        # again, and the logits are read before the root's.
        outputs: list[Tensor] = []
        with (
            torch.no_grad(),
            tapped_head(self.anatomy, replacement),
            self.anatomy.head.register_forward_hook(lambda module, inputs, output: output.float()),
            self.anatomy.model.register_forward_hook(lambda *call: outputs.append(call[2].logits), prepend=True),
        ):
            logits = run_padded(self.model, sequences).logits
        if hasattr(self.anatomy.model, "reshard"):
            logits = outputs[0]
        if len(fed) != 1:
            raise Obstacle(f"the model calls its head {len(fed)} times in a pass")
        if logits.requires_grad:
            raise Obstacle("the model has trained parameters after its head")
        head = reward_head(fed[0], logits, sequences) if rewards else logp_head(fed[0], logits)
        self._look_for_noise()
        return head

    def check_padded(self, head: FusedHead) -> None:
        set_random_state(self.device, self.random_state)
        logps = _score(self.model, head, self.padded, LayerOptions())
        if not self._close(logps, self.expected):
            raise Obstacle("the fused head's log-probs differ from the model's own")

    def check_cut(self, head: FusedHead) -> None:
        logps = _score(self.model, head, self._part(2), LayerOptions())
        if not self._close(logps, self.expected[: len(logps)]):
            raise Obstacle("a sequence's log-probs depend on the rest of its batch")

    def check_packed(self, head: FusedHead, mixer: Mixer) -> bool:
        """Raises if packing is wrong. Returns whether a pass waits for the device."""
        packing, sequences = self.packed.packing, self.packed.sequences
        assert packing is not None
        self.audit, options = Audit(), LayerOptions(mixer=mixer)
        # All but every second sequence of the row becomes NaN, which spreads to whatever sees it.
        watched = packing.places.amax(1).argsort()[1::2]
        poisoned = torch.ones_like(packing.tree.ends, dtype=torch.bool)
        poisoned[packing.places[watched][sequences.attention_mask[watched] > 0]] = False
        clean = torch.isin(sequences.scored // sequences.input_ids.shape[1], watched)

        # A scan in chunks multiplies later tokens by 0, so it must not get NaN after the tokens that it computes.
        apart = self._with_tree(cut_before(packing.tree, poisoned.tolist()))

        def poison(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            return output.masked_fill(poisoned[:, None].to(output.device), torch.nan)

        # On some processors, a NaN reaches other sequences in half precision unless oneDNN is off.
        rows_apart = nullcontext if self.exact or self.device.type != "cpu" else without_onednn
        with rows_apart(), self.anatomy.model.get_input_embeddings().register_forward_hook(poison):
            try:
                logps = _score(self.model, head, apart, options, self.audit)
            except (TypeError, AttributeError) as error:
                if "PackedMask" not in str(error):
                    raise
                raise Obstacle("it works on the attention mask itself") from None
        if self.audit.calls == 0:
            raise Obstacle("it doesn't use transformers' attention interface")
        if logps[clean].isnan().any():
            raise Obstacle("it carries state from one sequence to the next")
        if not self._close(logps[clean], self.expected[clean]):
            raise Obstacle("its packed log-probs differ from its padded ones")

        moved = self._with_tree(replace(packing.tree, position_ids=packing.tree.position_ids // 2))
        with rows_apart(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with sync_mode("warn") if self.device.type == "cuda" else nullcontext():
                other = _score(self.model, head, moved, options)
        if torch.equal(other[clean], logps[clean]) and self._follows_the_row(options):
            raise Obstacle("it ignores position ids")
        if self.trained:
            self._check_gradients(head, options)
        return any("synchronizing" in str(warning.message) for warning in caught)

    def with_images(self, head: FusedHead, mixer: Mixer) -> ImageTrial:
        gradients = self._compare_gradients if self.trained else None
        return ImageTrial(self.model, head, LayerOptions(mixer=mixer), self.device, self.exact, self._close, gradients)

    def _follows_the_row(self, options: LayerOptions) -> bool:
        """A model without any positions is safe. One that counts the row's tokens treats equal sequences unequally."""
        audit, tree = Audit(), equal_tokens(int(self.packed.sequences.input_ids[0, 0]))
        run_packed(self.model, self.anatomy, to_device(tree, self.device), options, audit)
        return audit.uneven

    def _check_gradients(self, head: FusedHead, options: LayerOptions) -> None:
        """Where training may recompute layers, both passes here do."""
        layers = self.anatomy.layers if self.set_up.checkpointing else []
        options = replace(
            options, memory=MemoryOptions(len(layers)), checkpoints=dict.fromkeys(layers, PLAIN_CHECKPOINT)
        )
        packed = partial(_score, self.model, head, self.packed, options, detail=self.set_up.detail)
        with plain_checkpointing(layers):
            self._compare_gradients(lambda: self._own_logps()[0], packed)

    def _compare_gradients(self, padded: Callable[[], Tensor], packed: Callable[[], Tensor]) -> None:
        with torch.enable_grad():
            own, ours = self._gradient(padded()), self._gradient(packed())
        error, size = (sum(each.float().square().sum() for each in part) for part in (map(torch.sub, ours, own), own))
        if (
            error > (1e-2 if self.exact else 0.5) ** 2 * size
            or not torch.as_tensor(error).isfinite()
            and size < torch.inf
        ):
            raise Obstacle("its packed gradients differ from its padded ones")

    def _gradient(self, logps: Tensor) -> tuple[Tensor, ...]:
        # On autograd's own thread, cuBLAS would allocate one more workspace, and keep it for the whole run.
        with torch.autocast(self.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(logps.mean(), self.trained, materialize_grads=True)

    def _own_logps(self) -> tuple[Tensor, Tensor]:
        output = run_padded(self.model, self.padded.sequences)
        return score_output(output, self.padded.sequences, Detail.LOGPS).logps, output.logits

    def _run_own(self) -> None:
        self.expected, logits = self._own_logps()
        self.logit_size = logits.float().nan_to_num(0, 0, 0).square().mean().sqrt().item()
        self.draws_numbers = drew_numbers(self.device, self.random_state)

    def _look_for_noise(self) -> None:
        """Some models draw a number for each layer although their rate is 0, and a low rate may not show here."""
        settings = [*self.anatomy.configs, *adapter_configs(self.anatomy.model).values()]
        rare = ("layerdrop", "decoder_layerdrop", "module_dropout", "rank_dropout")
        self.noisy = self.draws_numbers and (
            any(getattr(each, name, 0) for each in settings for name in rare)
            or (not self.set_up.weights_stay and bool(adapter_configs(self.anatomy.model)))
            or not torch.equal(self._own_logps()[0], self.expected)
        )

    def _part(self, count: int) -> Layout:
        examples = Examples.gather([self.padded.examples], [(0, index) for index in range(count)])
        return lay_out(examples, self.device, packed=False)

    def _with_tree(self, tree: TokenTree) -> Layout:
        assert self.packed.packing is not None
        return replace(self.packed, packing=replace(self.packed.packing, tree=tree))

    def _close(self, logps: Tensor, expected: Tensor) -> bool:
        tolerance = (1e-4 if self.exact else 0.1) * self.logit_size + 1e-6
        return (logps - expected.to(logps.device)).abs().mean().item() <= tolerance
