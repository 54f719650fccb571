#!/usr/bin/env bash
# The study of docs/curricula.md. Run it from the repository's root. Finished runs are skipped.
# To keep every model's numbers, add:  | grep -E '^(==|  )' > experiments/curricula.txt
set -e
m=runs/modexp
# The study's models, like those in pretrained/, use this recipe and not the faster default.
recipe=(--layers 4 --mlp 2 --nearby 2 --smear false --qk-norm 0 --squared-relu false
    --optimizer muon --lr 2e-3 --weight-decay 0.02 --schedule hold --steps 12000 --batch-size 48
    --zero-init false --weight-average 0 --mixed-precision false --train-goal=
    --eval-every 500 --eval-size 2000)
train() { python train.py --task modexp --resume "${recipe[@]}" "$@"; }
decode() { python probe.py decode --protocol paper "$@"; }

for s in 0 3 4; do
    train --curriculum 10-10-4 --seed $s --out $m-10-10-4-seed$s
    train --curriculum 0-0-24 --seed $s --out $m-0-0-24-seed$s
done
train --curriculum 11-11-2 --steps 20500 --out $m-11-11-2
train --curriculum 8-8-8 --steps 8500 --batch-size 96 --weight-decay 0 --out $m-8-8-8
train --curriculum 6-6-12 --steps 12000 --batch-size 96 --weight-decay 0 --out $m-6-6-12
train --curriculum 4-4-16 --steps 27500 --batch-size 96 --weight-decay 0 --out $m-4-4-16
curricula=($m-{11-11-2,10-10-4-seed{0,3,4},8-8-8,6-6-12,4-4-16}) vanilla=($m-0-0-24-seed{0,3,4})

echo "==== Claims 1 and 2: zero-shot accuracy, and the hard a"
python probe.py shots "${curricula[@]}" "${vanilla[@]}" --out $m-shots.png
python plots.py $m-shots.json --only 'share*' --line model --out runs/zero-shot.png
python probe.py shots "${curricula[@]}" "${vanilla[@]}" --where a=30,block=2 --out $m-hard.png
python plots.py $m-hard.json --line a=30,block=2 --out runs/hard.png

echo "==== Claims 3 and 5: probes"
decode "${curricula[@]}" "${vanilla[@]}" --latents inner,b --out $m-decode.png
python plots.py $m-decode.json --line 'layer 2' --out runs/graded.png
decode $m-{10-10-4,0-0-24}-seed0 --latents inner,b --out runs/decode.png

echo "==== Claims 4 and 5: mismatched subtasks"
mismatch=(--split mismatch --where block=2)
python probe.py shots "${curricula[@]}" "${mismatch[@]}" --out $m-mismatch.png
python probe.py shots "${curricula[@]}" "${mismatch[@]}" --against composed --out $m-mix.png
python plots.py $m-{mismatch,mix}.json --only 'share*' --line block=2 --out runs/mismatch.png

echo "==== Claim 6: the order of learning"
short=$m-10-10-4-seed0 long=$m-4-4-16
python plots.py $short $long $m-0-0-24-seed0 --only '*by shot' --out runs/order.png
decode $short{/snapshots/step-0002400.pt,} --latents y,inner,b --out $m-short.png
decode $long{/snapshots/step-0008???.pt,} --latents y,inner,b --out $m-long.png
python plots.py $m-{short,long}.json --line 'layer 2' --out runs/stages.png

adam=(--p 23 --optimizer adamw --nearby 0 --width 64 --eval-every 250 --eval-size 1000)
train "${adam[@]}" --curriculum 10-10-4 --steps 10000 --out runs/adam-10-10-4
train "${adam[@]}" --curriculum 4-4-16 --steps 20000 --out runs/adam-4-4-16
python plots.py runs/adam-{10-10-4,4-4-16} --only '*by shot' --out runs/adam.png

echo "==== Claim 7: attention"
python probe.py attention "${curricula[@]}" --out $m-attention.png
python probe.py attention $m-{10-10-4,0-0-24}-seed0 --out $m-heads.png
python plots.py $m-heads.json --only '*head 2*' --columns 4 --out runs/attention.png

echo "==== Claim 8: fewer pairs with a = 30, and other primes"
for c in 10-10-4 0-0-24; do
    for k in 4 16; do train --curriculum $c --hard-pairs $k --out runs/pairs$k-$c; done
    for p in 37 41; do train --curriculum $c --p $p --steps 6000 --out runs/p$p-$c; done
done
pairs=({runs/pairs4,runs/pairs16}-{10-10-4,0-0-24} $m-{10-10-4,0-0-24}-seed0)
python probe.py shots "${pairs[@]}" --where a=30 --size 20000 --last 1 --out runs/pairs-all.png
python probe.py shots "${pairs[@]}" --where a=30,x=0 --size 20000 --last 4 --out runs/pairs-x0.png
python plots.py runs/pairs-all.json --only 'share*' --line a=30 --out runs/pairs.png
python probe.py shots runs/p{37,41}-{10-10-4,0-0-24} --where x=0-1 --last 4 --out runs/p-all.png
python plots.py runs/p-all.json --only 'share*' --line x=0-1 --out runs/primes.png

echo "==== Beyond the paper: ablation and patching"
python probe.py ablate $m-10-10-4-seed{0,3,4} --out $m-ablate.png
for v in a b; do
    donor=(--split mismatch-$v --against composed)
    python probe.py patch "${curricula[@]}" "${donor[@]}" --out $m-patch-$v.png
    python plots.py $m-patch-$v.json --only '*shot 20,*shot 16' --columns 4 --out runs/patch-$v.png
done
