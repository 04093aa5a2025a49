"""The propagation and redistribution engine. Nothing in here is public."""
