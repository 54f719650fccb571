#!/usr/bin/env bash
# The models of pretrained/ that no study makes. Run this from the repository's root.
set -e
python train.py --task markov --answers all --resume --save markov-n2-all.pt
python train.py --task markov --n 3 --answers all --resume --save markov-n3-all.pt
python train.py --task regression --answers all --resume --save regression-lin-all.pt

# The four-layer modexp models, whose recipe is slower than the default.
recipe=(--layers 4 --mlp 2 --nearby 2 --smear false --qk-norm 0 --squared-relu false
    --optimizer muon --lr 2e-3 --weight-decay 0.02 --schedule hold --steps 12000 --batch-size 48
    --zero-init false --weight-average 0 --mixed-precision false --train-goal=
    --eval-every 500 --eval-size 2000)
train() { python train.py --task modexp --resume "${recipe[@]}" "$@"; }
m=runs/pretrained

train --curriculum 10-10-4 --out $m-10-10-4
train --curriculum 0-0-24 --out $m-0-0-24
train --curriculum 11-11-2 --steps 20500 --out $m-11-11-2
train --curriculum 8-8-8 --steps 8500 --batch-size 96 --weight-decay 0 --out $m-8-8-8
train --curriculum 6-6-12 --steps 12000 --batch-size 96 --weight-decay 0 --out $m-6-6-12
train --curriculum 4-4-16 --steps 27500 --batch-size 96 --weight-decay 0 --out $m-4-4-16

# Vanilla with 16 hard pairs, which docs/curricula.md compares with the three-layer model.
train --curriculum 0-0-24 --hard-pairs 16 --out runs/pairs16
python probe.py shots runs/pairs16 --where a=30 --size 20000 --last 1 --out runs/pairs16.png
