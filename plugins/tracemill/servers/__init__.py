"""Inference servers: launching them, proving them right, and keeping them busy."""
