"""The agents that can be played: loading each kind, and telling when one has changed."""
