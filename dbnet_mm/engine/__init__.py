"""What mmengine's Runner needs: the loop, the optimizer, the schedule, checkpoints and hooks."""
