#!/usr/bin/env bash
# The study of docs/transfer.md. Run it from the repository's root. Finished runs are skipped.
# To keep every seed's numbers, add:  | grep -E '^(==|  )' > experiments/transfer.txt
set -e
five=0,1,2,3,4 m=runs/markov r=runs/regression

echo "==== Markov chains (Figs. 1 and 2)"
python transfer.py compare --source n=2 --source n=2,parents=free --target n=3 --seeds $five --out $m.png
for s in 0 1 2 3 4; do
    python transfer.py graft $m-n2-free-seed$s --save runs/grafted-2-seed$s.pt
    python transfer.py graft $m-n2-free-seed$s --target n=3,parents=diag --save runs/grafted-3-seed$s.pt
    python train.py --n 3 --init runs/grafted-3-seed$s.pt --steps 3000 --eval-every 25 \
        --seed $s --resume --out $m-n3-from-graft-seed$s
done
python transfer.py circuits $m-n2-free-seed? runs/grafted-2-seed?.pt --out runs/circuits-2.png
