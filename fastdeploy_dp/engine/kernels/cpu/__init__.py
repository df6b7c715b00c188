"""The tuned CPU kernels, which are generated for the model's shapes and the host's vector width.

linear.py, attention.py and rowwise.py write them in a small language (dsl.py), and jit.py compiles them.
tuned.py offers them to the model, program.py records the model's calls, and team.py runs them on threads.
"""
