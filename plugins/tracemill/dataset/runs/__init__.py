"""One run's folder: its settings, and the documents through which its steps meet."""
