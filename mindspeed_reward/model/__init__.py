"""Megatron: parallel state, network, attention, checkpoints and devices."""
