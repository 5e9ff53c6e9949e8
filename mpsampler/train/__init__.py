"""Trainers that learn on the samplers."""
