"""Site-side computation, shared by the agent (one site) and the simulator (many sites)."""
