"""Train PyTorch models by gossip."""
