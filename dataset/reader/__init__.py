"""PaddlePaddle readers."""
