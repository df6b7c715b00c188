r"""The supervisor. It compares a desired state with an observed one, and acts on the difference.

    commands  ->  Desired   \
                              reconcile(desired, observed, now)  ->  actions  ->  processes
    events    ->  Observed  /

Start with state.py and reconcile.py, which do no I/O. controller.py is the only writer of both states, and
supervisor.py connects it to real processes, sockets and signals. start.py and upgrade/ each set one up.
"""
