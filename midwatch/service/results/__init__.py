"""What a run has produced: checked against `expect`, and sent by `deliver`."""
