"""The Kubernetes back end. `backend` runs in the user's commands, and `pod` in the cluster."""
