"""The HTTP model server, built on Ray Serve."""
