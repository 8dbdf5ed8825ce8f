"""The stages of an excavation in order, and the folder that keeps its result."""
