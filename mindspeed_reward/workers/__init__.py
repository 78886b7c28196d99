"""The Ray actors that drain an orchestrator's transfer dock."""
