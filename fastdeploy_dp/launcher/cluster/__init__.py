"""Several launchers behind one endpoint: a head, and the worker nodes that join it."""
