"""One module a format. ``source`` chooses among them."""
