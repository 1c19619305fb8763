"""Step 1: from images to boxes with features."""
