"""Internal. From samples to a network's inputs."""
