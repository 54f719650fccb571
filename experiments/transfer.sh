#!/usr/bin/env bash
# The study of docs/transfer.md. Run it from the repository's root. Finished runs are skipped.
set -e

python transfer.py compare --task markov --source n=2 --target n=3 --seeds 0,1,2,3,4
python transfer.py circuits runs/markov-n{2,3,3-from-markov-n2}-seed0 --out runs/markov-circuits.png

python transfer.py compare --task regression --source link=lin --target link=quad --seeds 0,1,2,3,4
python transfer.py compare --task regression --source link=lin --target link=cube --seeds 0,1,2,3,4
python transfer.py drift runs/regression-*-seed? --out runs/regression-drift.png
