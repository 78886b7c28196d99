"""The network that an orchestrator builds with its own `model_provider`, under our scheduler."""
