"""A mixture of experts: routing, running the chosen experts, and balancing their loads."""
