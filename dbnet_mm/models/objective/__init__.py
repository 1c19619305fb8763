"""What training optimizes: choosing pairs, labelling them, and their losses."""
