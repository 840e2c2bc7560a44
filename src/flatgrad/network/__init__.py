"""Networks: one executor for chains and graphs, their updaters, and the fit loop."""
