"""Alert definitions, the rules that evaluate them, and the lifecycle of their episodes."""
