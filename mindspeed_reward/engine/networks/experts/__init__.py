"""Mixtures of experts: Megatron's router, dispatcher and experts, inside our layers."""
