"""The built-in PaddlePaddle engine."""
