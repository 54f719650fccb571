"""Train and measure the runs of Transfer that have no results yet.

python experiments/task_transfer.py                   # all of them
python experiments/task_transfer.py "own-*-seed21"    # some, so that cores can share them
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from experiments.transfer_paper.runs import main

if __name__ == "__main__":
    main()
