"""The tuned CPU kernels, which are generated for the model's shapes and the host's vector width.

tiles.py, attention.py, experts.py and rowwise.py write them in a small language (dsl.py) for jit.py.
tuned.py offers them to the model, program.py records the model's calls, and team.py runs them on threads.
"""
