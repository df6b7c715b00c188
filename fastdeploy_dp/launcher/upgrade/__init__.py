"""`upgrade`: the launcher executes another version of this package, which takes over its state and children.

upgrader.py is the old launcher's side and takeover.py the new one's. trampoline.py runs between them.
"""
