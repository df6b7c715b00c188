"""Starting an external engine: its ports, its command line and its process."""
