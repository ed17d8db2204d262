"""Gossip for loops that a framework owns. Each module needs the extra of its name."""
