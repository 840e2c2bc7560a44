"""What a trained table model says about new rows: predictions, intervals, decisions and explanations."""
