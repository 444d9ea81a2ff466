"""Input -> features -> cross-validation -> risks and tile scores; the saved model."""
