"""The record of what is switched on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

LABELS = {"fused_head": "fused head", "packing": "packing", "cuda_graphs": "CUDA graphs", "compile": "compiled layers"}


@dataclass(frozen=True)
class Plan:
    """What is switched on, and the reason for whatever is off.

    Attributes:
        head: `"triton"`, `"pytorch"`, `"module"` (the model's own head, a few rows at a time) or `"logits"` (unfused).
        reasons: For each of `fused_head`, `packing`, `cuda_graphs` and `compile` that is off, why.
        verified: False until a sharded model has been checked, which happens on its first batch.
        reference: The plan of a separate reference model, where it differs.
    """

    head: str
    reasons: Mapping[str, str] = field(default_factory=dict)
    verified: bool = True
    reference: "Plan | None" = None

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

    def __str__(self) -> str:
        if not self.fused_head:
            parts = [f"unfused, with full logits ({self.reasons['fused_head']})"]
        else:
            parts = [f"fused head ({self.head})"] + [
                f"{label} off ({self.reasons[name]})" if name in self.reasons else f"{label} on"
                for name, label in LABELS.items()
                if name != "fused_head"
            ]
        parts += [] if self.verified else ["to be checked on the first batch"]
        parts += [] if self.reference is None else [f"reference model: {self.reference}"]
        return "; ".join(parts)


def unfused(reason: str) -> Plan:
    return Plan("logits", dict.fromkeys(LABELS, reason))


def switch_off(plan: Plan, feature: str, reason: str) -> Plan:
    return replace(plan, reasons={**plan.reasons, feature: reason})


def describe(error: BaseException) -> str:
    """An error in one short line, to stand in a reason."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
