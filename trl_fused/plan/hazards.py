"""What rules out packing and can't be seen on a short batch."""

from typing import Any

from trl_fused.model.anatomy import Anatomy

_SPARSE = "its sparse attention selects among all keys of the row"
# Settings that make a token's result depend on its place in the row, or on how many keys there are.
_LONG_INPUT_SETTINGS = {
    "attn_temperature_tuning": "its attention temperature follows the place in the row",
    "index_topk": _SPARSE,
    "indexer_budget": _SPARSE,
    "keep_window_size": _SPARSE,
}


def packing_hazard(anatomy: Anatomy, max_width: int | None) -> str | None:
    """`max_width` bounds the width of a padded batch."""
    config = anatomy.config
    if anatomy.has_virtual_tokens:
        return "prompt learning adds virtual tokens to each sequence"
    if not anatomy.layers:
        return "its decoder layers aren't transformers' own kind"
    if len(set(getattr(anatomy.model, "hf_device_map", {}).values())) > 1:
        return "it is split over several devices"
    for name, reason in _LONG_INPUT_SETTINGS.items():
        if getattr(config, name, None):
            return reason
    if any(name.endswith("indexer") for name, _ in anatomy.model.named_modules()):
        return _SPARSE
    limit = _rope_switch(config)
    if limit is not None and (max_width is None or max_width > limit):
        return f"its RoPE frequencies follow the batch's width beyond {limit} tokens; a lower max_length allows packing"
    return None


def _rope_switch(config: Any) -> int | None:
    """The width up to which the rotary frequencies are fixed, if they ever change."""
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    for rope in [parameters, *(item for item in parameters.values() if isinstance(item, dict))]:
        kind = str(rope.get("rope_type"))
        if "dynamic" in kind:
            limits.append(config.max_position_embeddings)
        elif kind == "longrope" or "long_mscale" in rope:
            limits.append(rope.get("original_max_position_embeddings", 0))
    return min(limits, default=None)
