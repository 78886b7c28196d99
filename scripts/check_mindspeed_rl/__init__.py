"""Runs MindSpeed-RL's own training scripts under the launcher, on a CPU, and checks the rewards and their timing."""
