"""Measures of how good a reward is, gathered one group at a time in bounded memory."""
