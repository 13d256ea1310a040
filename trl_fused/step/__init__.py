"""One optimizer step: its passes, the reference, the objective and the metrics. Imports no TRL."""
