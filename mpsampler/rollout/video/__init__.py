"""Filming episodes."""
