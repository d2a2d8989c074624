"""The step, the loss, checkpoints and the loop."""
