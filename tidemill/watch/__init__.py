"""What the person on call sees: metrics, status, explanations and traces."""
