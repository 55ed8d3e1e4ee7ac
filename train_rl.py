"""python train_rl.py CONFIG [key.sub=value ...] [--check]"""

import sys

from megatron_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
