"""Weights from the trainer to the explorers."""
