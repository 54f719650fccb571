#!/usr/bin/env bash
# The study of docs/transfer.md. Run it from the repository's root. Finished runs are skipped.
# Every seed's numbers:  bash experiments/transfer.sh | grep -E '^(==|  )' > experiments/transfer.txt
set -e
free=runs/markov-n2-free tuned=runs/markov-n3-from

# Markov chains: Figs. 1 and 2, and the probing model.
python transfer.py compare --source n=2 --source n=2,parents=free --target n=3 --seeds 0,1,2,3,4 \
    --out runs/markov.png
for s in 0 1 2 3 4; do
    python transfer.py graft $free-seed$s --save runs/grafted-2-seed$s.pt
    python transfer.py graft $free-seed$s --target n=3,parents=diag --save runs/grafted-3-seed$s.pt
    python train.py --n 3 --init runs/grafted-3-seed$s.pt --eval-every 50 --seed $s --resume \
        --out $tuned-graft-seed$s
done
python transfer.py circuits $free-seed? runs/grafted-2-seed?.pt --out runs/circuits-2.png
python transfer.py report runs/markov-n3-seed? $tuned-{markov-n2,markov-n2-free,graft}-seed? \
    --out runs/graft.png
python transfer.py drift runs/markov-n3-seed? $tuned-{markov-n2,markov-n2-free,graft}-seed? \
    --out runs/markov-drift.png
