#!/usr/bin/env bash
# The study of docs/curricula.md. Run it from the repository's root. Finished runs are skipped.
set -e

python train.py --task modexp --curriculum 10-10-4 --resume
python train.py --task modexp --curriculum 0-0-24 --resume
python train.py --task modexp --curriculum 4-4-16 --steps 27500 --batch-size 96 --weight-decay 0 \
    --out runs/modexp-4-4-16 --resume

short=runs/modexp-10-10-4 long=runs/modexp-4-4-16 vanilla=runs/modexp-0-0-24
python plots.py $short $long $vanilla --out runs/modexp-curves.png
python probe.py shots $short $long $vanilla --where a=30 --out runs/shots.png
python probe.py decode $short $long $vanilla --latents inner,b --out runs/decode.png
python probe.py shots $short $long --split mismatch --out runs/mismatch.png
python probe.py attention $short --out runs/attention.png
python probe.py patch $short --split mismatch-a --against composed --out runs/patch-a.png
python probe.py patch $short --split mismatch-b --against composed --out runs/patch-b.png
