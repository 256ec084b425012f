"""What `roundhouse train-router` runs: fine-tuning, calibration and the report."""
