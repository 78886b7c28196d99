"""Hybrid models, such as Qwen3.5 and Qwen3-Next, in which most layers are recurrent."""
