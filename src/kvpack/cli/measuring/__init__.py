"""The commands that run text through a model to measure it: eval, calibrate and tune."""
