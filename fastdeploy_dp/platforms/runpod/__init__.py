"""A RunPod serverless worker. Only `worker` and `job_loop` import the SDK."""
