"""Device memory: backends, pools, arenas and resources. Knows nothing of files."""
