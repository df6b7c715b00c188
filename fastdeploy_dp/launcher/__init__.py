"""The supervisor. Commands edit a declared spec, and rules move the processes towards it.

    an event  ->  step(context, event, now)  ->  effects  ->  processes and sockets  ->  more events

Start with state.py and step.py, which do no I/O. controller.py runs them in the controller's process, whose
parent (start.py, parent.py) holds the sockets and the children.
"""
