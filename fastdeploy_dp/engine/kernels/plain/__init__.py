"""The kernels written in stock Paddle operations. Nothing outside this package imports Paddle.

They run the model on a GPU. On a CPU (`--kernels plain`) they are the reference for the tuned kernels.
"""
