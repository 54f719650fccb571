"""Train and measure the runs of Curricula that have no results yet.

python experiments/curricula.py                   # all of them
python experiments/curricula.py "deep-*-seed1"    # some, so that cores can share them
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from experiments.curricula_paper.runs import main

if __name__ == "__main__":
    main()
