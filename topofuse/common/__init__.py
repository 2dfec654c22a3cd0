"""What every other folder needs: errors and limits, files, pretrained weights, devices and ranks."""
