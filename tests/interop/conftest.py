import os

# Before anything imports DeepSpeed, which otherwise looks for a GPU.
os.environ["DS_ACCELERATOR"] = "cpu"

# Importing Megatron patches torch, so `scripts/test` runs this file in a process of its own.
collect_ignore = ["test_megatron.py"]
