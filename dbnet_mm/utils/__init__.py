"""What every layer needs: errors, files, limits, progress, images and weights."""
