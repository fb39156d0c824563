import os

# Before anything imports DeepSpeed, which otherwise looks for a GPU.
os.environ["DS_ACCELERATOR"] = "cpu"
