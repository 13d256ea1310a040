from bench import bench  # noqa: F401
