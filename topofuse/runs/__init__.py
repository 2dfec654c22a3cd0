"""What a running script needs: its output folder, loader, optimiser, log and checkpoints."""
