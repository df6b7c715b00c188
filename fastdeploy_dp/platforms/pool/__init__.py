"""`ServerPool`, on this machine or on Ray."""
