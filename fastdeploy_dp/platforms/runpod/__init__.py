"""A RunPod serverless worker. Only `worker` imports the SDK."""
