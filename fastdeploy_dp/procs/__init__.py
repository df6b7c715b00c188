"""Child processes: starts them, ties them to their parent, logs their output and kills their trees."""
