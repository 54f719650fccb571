#!/usr/bin/env bash
# The study of docs/transfer.md. Run it from the repository's root. Finished runs are skipped.
# To keep every seed's numbers, add:  | grep -E '^(==|  )' > experiments/transfer.txt
set -e
m=runs/markov r=runs/regression

echo "==== Claims 1 to 3: Markov chains"
python transfer.py compare --source n=2 --source n=2,parents=free --target n=3 \
    --seeds 0,1,2,3,4 --out $m.png
for s in 0 1 2 3 4; do
    python transfer.py graft $m-n2-free-seed$s --save $m-graft2-seed$s.pt
    python transfer.py graft $m-n2-free-seed$s --target n=3,parents=diag --save $m-graft3-seed$s.pt
    python train.py --n 3 --init $m-graft3-seed$s.pt --steps 3000 --eval-every 25 \
        --seed $s --resume --out $m-n3-from-graft-seed$s
done
python transfer.py report $m-n3{,-from-{markov-n2,markov-n2-free,graft}}-seed? --out $m-n3.png
python transfer.py drift $m-n3{,-from-{markov-n2,markov-n2-free,graft}}-seed? --out $m-drift.png
python transfer.py circuits $m-n2-free-seed? $m-graft2-seed?.pt --out $m-n2-all.png
python transfer.py circuits $m-n2-free-seed0 $m-graft2-seed0.pt --out $m-n2-qk.png
python transfer.py circuits $m-n3{,-from-markov-n2-free,-from-markov-n2}-seed0 --out $m-n3-qk.png
python plots.py $m-n2-qk.json --only '*free*true*,*free*QK*,*graft2' --columns 4 --out runs/fig1.png
python plots.py $m-n3.json --only loss,accuracy,kl --out runs/fig2-curves.png
python plots.py $m-n3-qk.json --only '*head 0*,*head 1*' --out runs/fig2-circuits.png

echo "==== The same, from small initial weights"
python transfer.py compare --source n=2,weight_decay=0.1 --target n=3 --init-scale 0.25 \
    --seeds 0,1,2,3,4 --out $m-small.png

echo "==== Claims 4 and 5: regression"
for link in quad cube; do
    python transfer.py compare --task regression --source link=lin --target link=$link \
        --seeds 0,1,2,3,4 --out $r-$link.png
done
python transfer.py drift $r-{lin,{quad,cube}{,-from-regression-lin}}-seed? --out $r-drift.png
python transfer.py circuits $r-{lin,quad,cube,{quad,cube}-from-regression-lin}-seed0 --out $r-qk.png
python plots.py $r-qk.json --only '*QK*' --out runs/fig3.png
python plots.py $r-{quad,cube,drift}.json --only 'loss,layer 1 FFN norm*' --out runs/fig4.png

echo "==== Would other settings help quad from scratch?"
for setting in init-scale=0.25 init-scale=2 lr=6e-3; do
    python train.py --task regression --link quad --$setting --resume --out runs/quad-$setting
done
python transfer.py report runs/quad-*=* --out $r-settings.png

echo "==== Only the first layer's QK trains; true parents above a random second layer"
for s in 0 1 2; do
    python train.py --n 3 --init $m-n2-seed$s --freeze 'blocks.0.attn.[VO],blocks.1.*,unembed' \
        --steps 6000 --seed $s --resume --out $m-n3-only-qk-seed$s
    python transfer.py graft $m-n2-free-seed$s --target n=3,parents=diag \
        --reset 'blocks.1.*,unembed' --save runs/reset-seed$s.pt
    python train.py --n 3 --init runs/reset-seed$s.pt --steps 3000 --eval-every 25 \
        --seed $s --resume --out $m-n3-from-reset-seed$s
done
python transfer.py report $m-n3-{only-qk,from-reset}-seed? --out $m-controls.png

echo "==== (3, diag) to (4, diag)"
python transfer.py compare --source n=3,steps=6000 --target n=4 --heads 3 --out $m-n4.png

echo "==== (2, free) to (3, free)"
python transfer.py compare --source n=2,parents=free --target n=3,parents=free,steps=6000 \
    --out $m-free.png

echo "==== The standard architecture"
python transfer.py compare --source n=2 --target n=3 --arch standard --width 32 --init-scale 1 \
    --steps 4000 --out $m-standard.png

echo "==== Similarity"
python transfer.py compare --source n=2 --source n=2,parents=free \
    --source n=2,parents=free,keep=0.5 --target n=3 --out $m-similarity.png
python plots.py $m-similarity.json --only 'loss,*speed-up*' --out runs/similarity.png

echo "==== The paper's own budget and optimiser"
python transfer.py compare --source n=2 --target n=3 --preset paper --seeds 0 --out $m-diag-paper.png
python train.py --n 2 --parents free --preset paper --resume --out $m-n2-free-paper-seed0
python train.py --n 3 --init $m-n2-free-paper-seed0 --preset paper --resume \
    --out $m-n3-paper-from-markov-n2-free-paper-seed0
python transfer.py report $m-n3-paper*-seed0 --out $m-paper.png
for link in quad cube; do
    python transfer.py compare --task regression --source link=lin --target link=$link \
        --preset paper --seeds 0 --out $r-$link-paper.png
done
python transfer.py circuits $m-n2-free-paper-seed0 --out $m-paper-qk.png
python transfer.py drift $m-n3-paper*-seed0 $r-*-paper-seed0 --out runs/paper-drift.png
python plots.py $m-paper.json $r-{quad,cube}-paper.json --only loss --out runs/paper.png
