"""One reader a format. Each has ``read(path, finder) -> Annotations``."""
