#!/usr/bin/env bash
# The modexp models of pretrained/, and the runs of docs/curricula.md that share their
# recipe. It is slower than the default. Run this from the repository's root.
set -e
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

echo "==== The order of learning, with Adam"
adam=(--p 23 --optimizer adamw --nearby 0 --width 64 --eval-every 250 --eval-size 1000)
train "${adam[@]}" --curriculum 10-10-4 --steps 10000 --out runs/adam-10-10-4
train "${adam[@]}" --curriculum 4-4-16 --steps 20000 --out runs/adam-4-4-16
python plots.py runs/adam-{10-10-4,4-4-16} --only '*by shot' --out runs/adam.png

echo "==== Fewer pairs with a = 30"
for c in 10-10-4 0-0-24; do
    for k in 4 16; do train --curriculum $c --hard-pairs $k --out runs/pairs$k-$c; done
done
pairs=({runs/pairs4,runs/pairs16,$m}-{10-10-4,0-0-24})
python probe.py shots "${pairs[@]}" --where a=30 --size 20000 --last 1 --out runs/pairs-all.png
python probe.py shots "${pairs[@]}" --where a=30,x=0 --size 20000 --last 4 --out runs/pairs-x0.png
python plots.py runs/pairs-all.json --only 'share*' --line a=30 --out runs/pairs.png
