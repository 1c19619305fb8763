"""Step 2: from phrases to the vectors that the head turns into classifiers."""
