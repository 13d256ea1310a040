"""Every reason to switch something off, in one table. For each feature, the first rule that holds gives the reason."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from trl_fused.model.adapters import method_across_tokens
from trl_fused.plan.facts import Facts

HEAD, PACKING, PASSES, GRAPHS, COMPILE = "fused_head", "packing", "passes", "cuda_graphs", "compile"
NEEDS = {PACKING: HEAD, PASSES: HEAD, GRAPHS: PACKING, COMPILE: PACKING}
HOOKED = "hooks on its modules must run in every pass"
_NEEDS_KERNEL = "needs the attention kernel: Triton, an Ampere GPU or later, and heads of at most 256"
_MOST_UNDER_A_MASK = 3072  # tokens of a pass. Attention's cost for each of them grows with it.


class Rule(NamedTuple):
    features: tuple[str, ...]
    holds: Callable[[Facts], object]
    reason: str = "{}"  # takes what `holds` returned


def _setting(*names: str) -> Callable[[Facts], bool]:
    return lambda facts: any(getattr(facts.anatomy.config, name, None) for name in names)


def _has_sparse_attention(facts: Facts) -> bool:
    indexed = any(name.endswith("indexer") for name, _ in facts.anatomy.model.named_modules())
    return indexed or _setting("index_topk", "indexer_budget", "keep_window_size")(facts)


def rope_switch(config: Any) -> int | None:
    """The width beyond which the rotary frequencies change."""
    parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(item for item in parameters.values() if isinstance(item, dict))]:
        kind = str(rope.get("rope_type"))
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings)
        elif kind == "longrope" or "long_mscale" in rope:
            limits.append(rope.get("original_max_position_embeddings", 0))
    return min(limits, default=None)


def _passes_rope_switch(facts: Facts) -> str | None:
    limit, widest = rope_switch(facts.anatomy.config), facts.set_up.max_width
    return str(limit) if limit is not None and (widest is None or widest > limit) else None


def _normalizes_over_images(facts: Facts) -> bool:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return facts.set_up.images and any(isinstance(module, kinds) for module in facts.anatomy.model.modules())


def _images_stay_padded(facts: Facts) -> bool:
    ruled_out = (rule.holds(facts) for rule in RULES if PACKING in rule.features)
    return facts.set_up.images and (facts.request.packing is False or any(ruled_out))


def _is_too_long_for_a_mask(facts: Facts) -> bool:
    if not facts.findings.lacks_attention_kernel:
        return False
    workload, set_up = facts.workload, facts.set_up
    stays_whole = set_up.batch_objective or any(PASSES in rule.features and rule.holds(facts) for rule in RULES)
    tokens = max(workload.longest_example, workload.tokens_for_prefix, workload.largest_batch * bool(stays_whole))
    return tokens > _MOST_UNDER_A_MASK


# fmt: off
RULES = [
    Rule((HEAD,), lambda f: not f.request.fused, "use_fused_loss=False"),
    Rule((HEAD,), lambda f: f.set_up.full_logits, "{} takes the full logits"),
    Rule((HEAD,), lambda f: f.anatomy.model.config.is_encoder_decoder,
         "an encoder-decoder model trains as it does in TRL"),
    Rule((HEAD,), lambda f: not f.set_up.weights_stay and not f.anatomy.projections,
         "its head is sharded and more than a linear layer"),

    # The run's settings.
    Rule((PACKING, PASSES), lambda f: f.set_up.images and f.set_up.in_lockstep,
         "the weights are sharded, and a pass without images would leave the vision tower out"),
    Rule((PACKING,), lambda f: f.set_up.images and f.set_up.inseparable,
         "the images of a batch ({}) can't be matched to its rows' image tokens"),
    Rule((PASSES,), lambda f: f.set_up.inseparable, "the batches hold {}, which can't be divided among their rows"),
    Rule((PACKING, PASSES), lambda f: f.set_up.neftune, "NEFTune scales its noise by the padded length"),
    Rule((PACKING,), lambda f: f.set_up.fsdp_checkpointing, "FSDP's own activation checkpointing is on"),
    Rule((PASSES,), lambda f: f.set_up.override, "{} is overridden, and gets each batch as it was loaded"),
    Rule((PASSES,), lambda f: f.set_up.substep_callback, "{} has on_substep_end, which may read a batch's gradients"),
    Rule((PASSES, GRAPHS), lambda f: f.set_up.gradient_hooks, "hooks act on the gradients of each backward pass"),
    Rule((PASSES, GRAPHS), lambda f: f.set_up.static_graph, "DDP's static graph expects one backward pass a batch"),
    Rule((GRAPHS, COMPILE), lambda f: f.set_up.device.type != "cuda", "no CUDA GPU"),
    Rule((COMPILE,), lambda f: not f.set_up.weights_stay, "the weights are sharded"),
    Rule((GRAPHS,), lambda f: f.findings.gathering_obstacle, "the weights stay sharded"),
    Rule((GRAPHS, COMPILE), lambda f: f.set_up.images, "the batches hold images"),
    Rule((GRAPHS,), lambda f: f.set_up.debugging, "debugging hooks act during the passes"),
    Rule((GRAPHS,), lambda f: f.set_up.offloading, "activations are offloaded"),
    Rule((PASSES, GRAPHS), lambda f: f.set_up.models_router_loss, "the model computes its router's loss on each batch"),
    Rule((COMPILE,), lambda f: f.set_up.liger, "use_liger_kernel already replaces the layers' kernels"),

    # What a model does that the check's short batch can't show.
    Rule((PACKING,), lambda f: method_across_tokens(f.anatomy.model),
         "its adapter ({}) isn't known to work token by token"),
    Rule((PACKING,), lambda f: not f.anatomy.layers, "its decoder layers aren't transformers' own kind"),
    Rule((PACKING,), lambda f: f.anatomy.is_split, "it is split over several devices"),
    Rule((PACKING,), _setting("attn_temperature_tuning"), "its attention temperature follows the place in the row"),
    Rule((PACKING,), _has_sparse_attention, "its sparse attention selects among all keys of the row"),
    Rule((PACKING, PASSES), _passes_rope_switch,
         "its RoPE frequencies follow the batch's width beyond {} tokens; a lower max_length avoids that"),
    Rule((PACKING,), lambda f: f.set_up.images and not f.anatomy.towers, "its vision tower can't be found"),
    Rule((PACKING,), _normalizes_over_images, "its batch norm takes statistics over all images of a batch"),
    Rule((GRAPHS,), lambda f: not f.anatomy.projections, "needs a plain head"),

    # What the check found.
    Rule((HEAD,), lambda f: f.findings.head_obstacle),
    Rule((PACKING, PASSES), lambda f: f.findings.noisy, "it has dropout, whose noise follows the padded batch"),
    Rule((PACKING,), lambda f: f.findings.packing_obstacle),
    Rule((PASSES,), lambda f: f.findings.cutting_obstacle),
    Rule((COMPILE,), lambda f: f.findings.lacks_attention_kernel, _NEEDS_KERNEL),
    Rule((GRAPHS,), lambda f: f.findings.attention_needs_segments or _is_too_long_for_a_mask(f), _NEEDS_KERNEL),
    Rule((GRAPHS, COMPILE), lambda f: f.findings.unfolds, "its recurrent mixers run on whole sequences"),
    Rule((GRAPHS, COMPILE), lambda f: f.findings.waits_for_device, "its forward pass waits for the device"),
    Rule((GRAPHS, COMPILE), lambda f: f.findings.draws_numbers, "it draws random numbers"),

    Rule((GRAPHS,), lambda f: f.set_up.module_hooks, HOOKED),
    Rule((PASSES,), _images_stay_padded, "with images, needs packing"),
]
# fmt: on


def obstacles(facts: Facts) -> dict[str, str]:
    """For each feature that a rule rules out, why."""
    found: dict[str, str] = {}
    for rule in RULES:
        if HEAD in found:
            break
        if value := rule.holds(facts):
            found = dict.fromkeys(rule.features, rule.reason.format(value)) | found
    return found
