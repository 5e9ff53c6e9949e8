"""The learning algorithms, one in each file."""
