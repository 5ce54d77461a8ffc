"""Evaluation protocols, predictors and scoring. This package does not depend on Ray."""
