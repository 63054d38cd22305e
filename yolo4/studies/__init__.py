"""Ablation studies and hyperparameter tuning."""
