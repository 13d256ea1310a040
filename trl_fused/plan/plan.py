"""The record of what is switched on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

LABELS = {
    "fused_head": "fused head",
    "packing": "packing",
    "cuda_graphs": "CUDA graphs",
    "compile": "compiled layers",
    "passes": "passes",
}


@dataclass(frozen=True)
class Plan:
    """What is switched on, and the reason for whatever is off.

    Attributes:
        head: `"triton"`, `"pytorch"`, `"module"` (the model's own head, a few rows at a time) or `"logits"` (unfused).
        reasons: For each of `fused_head`, `packing`, `cuda_graphs`, `compile` and `passes` that is off, why.
        verified: False until the model has been checked. A sharded one is checked on its first batch.
        reference: The plan of a separate reference model, where it differs.
        pass_tokens: The most tokens that examples are merged up to.
        activation_mib: What a pass's activations may take before layers are recomputed.
        notes: What else was chosen, in words: what is recomputed, and whether the reference is remembered.
    """

    head: str
    reasons: Mapping[str, str] = field(default_factory=dict)
    verified: bool = True
    reference: "Plan | None" = None
    pass_tokens: int | None = None
    activation_mib: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def fused_head(self) -> bool:
        return "fused_head" not in self.reasons

    @property
    def packing(self) -> bool:
        return "packing" not in self.reasons

    @property
    def cuda_graphs(self) -> bool:
        return "cuda_graphs" not in self.reasons

    @property
    def compile(self) -> bool:
        return "compile" not in self.reasons

    @property
    def passes(self) -> bool:
        return "passes" not in self.reasons

    def __str__(self) -> str:
        if not self.fused_head:
            parts = [f"unfused, with full logits ({self.reasons['fused_head']})"]
            if self.reasons["fused_head"] == "use_fused_loss=False":
                parts.append("set use_fused_loss=True, as this takes more memory than stock TRL and is no faster")
        else:
            parts = [f"fused head ({self.head})", *map(self._state, list(LABELS)[1:])]
        parts += [] if self.activation_mib is None else [f"activations within {self.activation_mib:,.0f} MiB"]
        parts += self.notes
        parts += [] if self.verified else ["to be checked on the first batch"]
        parts += [] if self.reference is None else [f"reference model: {self.reference}"]
        return "; ".join(parts)

    def _state(self, feature: str) -> str:
        if feature in self.reasons:
            return f"{LABELS[feature]} off ({self.reasons[feature]})"
        if feature == "passes" and self.pass_tokens is not None:
            return f"passes of up to {self.pass_tokens:,} tokens"
        return f"{LABELS[feature]} on"


def switch_off(plan: Plan, feature: str, reason: str) -> Plan:
    return replace(plan, reasons={**plan.reasons, feature: reason})


def describe(error: BaseException) -> str:
    """An error in one short line, to stand in a reason."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
