#!/usr/bin/env bash
# The study of docs/curricula.md. Run it from the repository's root. Finished runs are skipped.
set -e

python train.py --task modexp --curriculum 10-10-4 --resume
python train.py --task modexp --curriculum 0-0-24 --resume
python train.py --task modexp --curriculum 4-4-16 --steps 27500 --batch-size 96 --weight-decay 0 \
    --out runs/modexp-4-4-16 --resume

short=runs/modexp-10-10-4 long=runs/modexp-4-4-16 vanilla=runs/modexp-0-0-24
python plots.py $short $long $vanilla --only '*by shot' --out runs/order.png
python probe.py shots $short $long $vanilla --where a=30 --out runs/shots.png
python probe.py decode $short $long $vanilla --latents inner,b --out runs/decode.png
python probe.py shots $short $long --split mismatch --out runs/mismatch.png
python probe.py attention $short --out runs/attention.png
python probe.py patch $short --split mismatch-a --against composed --out runs/patch-a.png
python probe.py patch $short --split mismatch-b --against composed --out runs/patch-b.png

# Probes before and after the subtasks are learned.
python probe.py decode $short/snapshots/step-0002400.pt $short --latents y,inner,b --out runs/stages-10-10-4.png
python probe.py decode $long/snapshots/step-0008???.pt $long --latents y,inner,b --out runs/stages-4-4-16.png
python plots.py runs/stages-{10-10-4,4-4-16}.json --line 'layer 2' --out runs/stages.png
