"""Users' files as TRL's rows, and the checks that rows pass before training."""

from trl_fused.data.checks.rows import check_rows
from trl_fused.data.checks.tokens import ROW_NUMBER, check_tokens
from trl_fused.data.load import load_preferences

__all__ = ["ROW_NUMBER", "check_rows", "check_tokens", "load_preferences"]
