from commands import flags, no_plots  # noqa: F401
