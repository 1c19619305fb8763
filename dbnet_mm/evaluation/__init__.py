"""Localization and detection figures, by the rules of the DBNet authors' evaluator."""
