from poison import fresh_buffers_hold_nan  # noqa: F401
