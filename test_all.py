"""Every test, in sections that follow the files.

pytest test_all.py                            # about two minutes
pytest test_all.py -m "slow or not slow"      # and the slow ones
"""

import argparse
import errno
import glob
import itertools
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plots
import probe
import tasks
import train
import transfer
from model import Config, Transformer
from tasks import Batch, Markov, Modexp, Regression, Task

ROOT = Path(__file__).parent
TINY = "--steps 6 --eval-every 2 --eval-size 16 --batch-size 8 --device cpu"
SMALL_MODEXP = "--task modexp --p 11 --curriculum 3-3-2 --width 16 --layers 2"
EVERY_TASK = ["--task markov", "--task regression", SMALL_MODEXP]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and file locks")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


def rng(seed=0):
    return np.random.default_rng(seed)


def tiny(flags, *more):
    """Run train.py for a few steps."""
    train.main([*TINY.split(), *flags.split(), *more])


def refusal(function, *args):
    """The message with which a script exits, which must be one line."""
    with pytest.raises(SystemExit) as stop:
        function(*args)
    assert isinstance(stop.value.code, str)
    assert "\n" not in stop.value.code
    return stop.value.code


def command(script, flags):
    return [sys.executable, str(ROOT / script), *flags.split()]


def shell(script, flags, **env):
    return subprocess.run(
        command(script, flags), env=os.environ | env, capture_output=True, text=True, timeout=600
    )


def log(folder):
    """A run's log, without the clock."""
    rows = [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def weights(path):
    return train.load(path)[0].state_dict()


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert log(a) == log(b)


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def fresh_run(task, preset="quick", **flags):
    return train.new_run(task, argparse.Namespace(preset=preset, init=None, **flags))


# tasks.py: Markov chains -------------------------------------------------------------------------


def test_equation_3_1_against_a_hand_count():
    task = Markov(n=2, context=7)
    # 0 is followed by 1, 0 and 1. The root, and the step into the query, are no transitions.
    batch = Batch(torch.tensor([[0, 1, 0, 0, 1, 2, 0, 0]]), None, None, None)
    assert task.counts(batch).tolist() == [[[1, 2, 0]]]
    assert task.ideal(batch).exp()[0, 0].tolist() == pytest.approx(
        [1.1 / 3.3, 2.1 / 3.3, 0.1 / 3.3]
    )

    task = Markov(n=3, context=8)  # "0 1" is followed by 2 and 2; "1 0" is another query
    batch = Batch(torch.tensor([[0, 1, 2, 1, 0, 1, 2, 0, 0, 1]]), None, None, None)
    assert task.counts(batch).tolist() == [[[0, 0, 2]]]


@pytest.mark.parametrize(("n", "parents"), list(itertools.product([2, 3, 4], ["diag", "free"])))
def test_markov_counts_against_a_loop(n, parents):
    task = Markov(n=n, parents=parents)
    batch, graph = task.sample(rng(), 20), task.graph()
    for x, counts in zip(batch.x.tolist(), task.counts(batch)[:, 0].tolist(), strict=True):
        query = x[41:][::-1]
        children = [x[t] for t in range(n - 1, 41) if [x[s] for s in graph[:, t]] == query]
        assert counts == [children.count(symbol) for symbol in range(3)]


@pytest.mark.parametrize(("n", "parents"), [(2, "diag"), (2, "free"), (3, "diag"), (3, "free")])
def test_the_ideal_predictor_is_calibrated(n, parents):
    """It could not be, if the sampler used other parents or another table than the label does."""
    task = Markov(n=n, parents=parents)
    batch = task.sample(rng(), 8000)
    confidence, guess = task.ideal(batch).exp().max(-1)
    assert confidence.mean() > 0.5
    assert (guess == batch.y).float().mean() == pytest.approx(confidence.mean().item(), abs=0.02)
    assert np.bincount(batch.latents["query"][:, 0]) / 8000 == pytest.approx(
        1 / task.rows, abs=0.02
    )


def test_an_unseen_query_gets_a_finite_uniform_guess():
    task = Markov(context=4)
    batch = Batch(torch.tensor([[0, 0, 0, 0, 2]]), None, None, None, soft_y=torch.eye(3)[None, :1])
    assert task.ideal(batch).exp()[0, 0].tolist() == pytest.approx([1 / 3] * 3)
    metrics = task.metrics(torch.tensor([[[0.5, 0.25, 0.25]]]).log(), batch)
    assert metrics["accuracy"].item() == pytest.approx(0.5)
    assert metrics["kl"].item() == pytest.approx(0.5 * math.log(1.5) + 0.5 * math.log(0.75))
    assert metrics["cosine"].item() == pytest.approx(1 / math.sqrt(3 * 0.375))


@pytest.mark.parametrize("alpha", [0.1, 0.01])
def test_stationary_distribution_of_nearly_deterministic_chains(alpha):
    table = rng().dirichlet([alpha] * 3, (20_000, 3))
    mu = Markov(alpha=alpha).stationary(table)
    assert np.isfinite(mu).all()
    assert mu.min() >= 0
    for P, ours in zip(table[:2000], mu, strict=False):  # the tree theorem, in exact arithmetic
        P = [[Fraction(p) + Fraction(1e-100) for p in row] for row in P]
        trees = [
            P[j][i] * P[k][i] + P[j][k] * P[k][i] + P[k][j] * P[j][i]
            for i, j, k in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
        ]
        assert ours == pytest.approx([float(tree / sum(trees)) for tree in trees], abs=1e-6)


def test_stationary_distribution_of_a_3_gram_against_a_long_run():
    table = rng().dirichlet([1] * 3, 9)
    pairs = np.full((3, 3), 1 / 9)  # [older, newer]
    for _ in range(500):
        pairs = np.einsum("on,ons->ns", pairs, table.reshape(3, 3, 3))
    assert Markov(n=3).stationary(table[None])[0] == pytest.approx(pairs.sum(0))


def test_roots_are_stationary():
    """Then the first two tokens are alike, and repeat more often than uniform roots would."""
    x = Markov().sample(rng(), 20_000).x
    early, late = (x[:, 0] == x[:, 1]).float().mean(), (x[:, 39] == x[:, 40]).float().mean()
    assert early == pytest.approx(late.item(), abs=0.015)
    assert early > 0.5


@pytest.mark.parametrize("alpha", [0.01, 0.1, 1])
def test_table_rows_are_dirichlet(alpha):
    rows = Markov(alpha=alpha).sample(rng(), 10_000).soft_y
    assert rows.square().sum(-1).mean() == pytest.approx((alpha + 1) / (3 * alpha + 1), abs=0.01)


def test_parent_graphs():
    assert Markov(n=3, context=5).graph().tolist() == [
        [-1, -1, 1, 2, 3, -1, 5],
        [-1, -1, 0, 1, 2, -1, -1],
    ]
    free = Markov(parents="free").graph()[0] + 1  # Eq. D.1 counts from 1
    assert (free[1:9].tolist(), free[40]) == ([1, 2, 3, 1, 4, 4, 7, 8], 9)
    for t, parents in enumerate(Markov(n=4, parents="free").graph().T[3:41], start=3):
        assert t > parents[0] > parents[1] > parents[2] >= 0
    assert Markov(n=2).shape == Markov(n=3).shape == Markov(n=4).shape


@pytest.mark.parametrize("n", [2, 3])
def test_keep_moves_a_free_graph_to_the_diagonal(n):
    diag, free = Markov(n=n).graph(), Markov(n=n, parents="free").graph()
    half, whole = (Markov(n=n, parents="free", keep=keep).graph() for keep in (0.5, 1))
    on_diag = (half == diag).all(0)
    assert (whole == diag).all()
    assert (half == free)[:, ~on_diag].all()
    assert 20 <= on_diag[n - 1 : 41].sum() <= 20 + (free == diag).all(0)[n - 1 : 41].sum()


# tasks.py: regression and modular exponentials ---------------------------------------------------


@pytest.mark.parametrize(("link", "power"), [("lin", 1), ("quad", 2), ("cube", 3)])
def test_regression_labels_come_from_one_beta(link, power):
    linear, batch = (Regression(name, 4, 9).sample(rng(), 10) for name in ("lin", link))
    assert (batch.x[:, 1::2, 1:] == 0).all()
    for reference, x, y in zip(linear.x.double(), batch.x.double(), batch.y, strict=True):
        beta = torch.linalg.lstsq(reference[:-1:2], reference[1::2, :1]).solution
        labels = torch.cat([x[1::2, 0], y[0]])
        torch.testing.assert_close((x[::2] @ beta)[:, 0] ** power, labels, rtol=1e-3, atol=1e-4)


def test_regression_scale():
    task = Regression(d=4)
    batch = task.sample(rng(), 20_000)
    assert batch.y.square().mean() == pytest.approx(4, rel=0.05)
    assert task.metrics(0 * batch.y, batch)["relative_loss"].mean() == pytest.approx(1)
    assert Regression(d=4, examples=3).ideal(batch) is None


@pytest.mark.parametrize(("p", "m", "n"), [(59, 10, 4), (59, 4, 16), (37, 8, 8), (5, 2, 5)])
def test_modexp_labels_against_pow(p, m, n):
    task = Modexp(p, f"{m}-{m}-{n}")
    batch = task.sample(rng(), 200)
    for i, sequence in enumerate(batch.x.tolist()):
        a, b = (int(batch.latents[name][i, 0]) for name in "ab")
        xs, ys = sequence[::2], sequence[1::2]
        blocks = xs[:m], xs[m : 2 * m], xs[2 * m :]
        assert all(len(set(block)) == len(block) for block in blocks)
        singles = [pow(a, x, p) for x in blocks[0]] + [pow(b, x, p) for x in blocks[1]]
        assert ys == batch.y[i].tolist() == singles + [pow(b, a**x, p) for x in blocks[2]]
        assert batch.latents["inner"][i, 2 * m :].tolist() == [a**x % (p - 1) for x in blocks[2]]
    assert [part.sum() for part in batch.weights.split([m, m, n])] == pytest.approx([1 / 3] * 3)
    assert Modexp().answer(0, 30, 2, 20) == 19


@pytest.mark.parametrize("p", [5, 7, 23, 59, 83])
def test_modexp_split(p):
    task = Modexp(p, "2-2-2")
    roots = {g for g in range(p) if len({pow(g, e, p) for e in range(1, p)}) == p - 1}
    assert sorted(task.train_pairs + task.test_pairs) == sorted(itertools.product(roots, roots))
    assert len(task.test_pairs) == round(0.2 * len(roots) ** 2)
    assert {a for a, _ in task.train_pairs} == {b for _, b in task.train_pairs} == roots
    for split, pairs in [("train", task.train_pairs), ("test", task.test_pairs)]:
        latents = task.sample(rng(), 500, split).latents
        assert set(zip(latents["a"][:, 0], latents["b"][:, 0], strict=True)) <= set(pairs)


@pytest.mark.parametrize("count", [1, 4, 21, 28])
def test_hard_pairs_change_the_split_only_at_30(count):
    usual, task = Modexp(), Modexp(hard_pairs=count)
    assert [a for a, _ in task.train_pairs].count(30) == count
    assert {a for a, _ in set(task.test_pairs) ^ set(usual.test_pairs)} <= {30}
    assert {b for _, b in task.train_pairs} == set(usual.roots)
    assert {pow(30, x, 58) for x in range(1, 59)} == {30}


def test_vanilla_mixes_two_to_one_in_training_only():
    task = Modexp(curriculum="0-0-24")
    batch = task.sample(rng(), 3000)
    assert np.bincount(batch.latents["block"][:, 0]) / 3000 == pytest.approx(1 / 3, abs=0.03)
    for i in range(30):
        a, b, block = (int(batch.latents[name][i, 0]) for name in ("a", "b", "block"))
        wanted = [
            (pow(a, x, 59), pow(b, x, 59), pow(b, a**x, 59)) for x in batch.x[i, ::2].tolist()
        ]
        assert batch.y[i].tolist() == [each[block] for each in wanted]
    assert (task.sample(rng(), 100, "test").latents["block"] == 2).all()


@pytest.mark.parametrize(("split", "changed"), [("", "ab"), ("-a", "a"), ("-b", "b")])
def test_mismatch_changes_only_the_subtasks(split, changed):
    clean, other = (Modexp().sample(rng(), 50, name) for name in ("test", "mismatch" + split))
    assert torch.equal(clean.x[:, ::2], other.x[:, ::2])
    assert torch.equal(clean.y[:, 20:], other.y[:, 20:])
    for name in "ab":
        assert ((clean.latents[name][:, 0] != other.latents[name][:, 0]) == (name in changed)).all()
    for i in range(50):
        a, b, x = (int(other.latents[k][i, shot]) for k, shot in [("a", 0), ("b", 10), ("x", 20)])
        assert other.latents["composed"][i, 20] == pow(b, a**x, 59)


def test_the_ideal_solves_vanillas_single_exponentials_too():
    task = Modexp(curriculum="0-0-24")
    batch = task.sample(rng(), 200, "train")
    assert (task.ideal(batch).argmax(-1) == batch.y)[:, -1].float().mean() > 0.95


def test_modexp_ideal_against_a_vote_by_hand():
    task = Modexp(11, "1-1-2")
    batch = task.sample(rng(), 20, "test")
    for sequence, ideal in zip(batch.x.tolist(), task.ideal(batch).exp(), strict=True):
        x = sequence[::2]
        stories = [
            [pow(a, x[0], 11), pow(b, x[1], 11), pow(b, a ** x[2], 11), pow(b, a ** x[3], 11)]
            for a, b in itertools.product([2, 6, 7, 8], repeat=2)
        ]
        for shot in range(4):
            votes = [ys[shot] for ys in stories if ys[:shot] == sequence[1::2][:shot]]
            assert ideal[shot].tolist() == pytest.approx(np.bincount(votes, None, 11) / len(votes))


@pytest.mark.parametrize("name", ["markov", "regression", "modexp"])
def test_the_example_is_seeded_and_plain_ascii(name, capsys):
    texts = []
    for seed in "001":
        tasks.main(["--task", name, "--seed", seed])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].isascii()


# model.py ----------------------------------------------------------------------------------------

CONFIGS = [
    Config("onehot", 3, 3, 9, layers=2, heads=2, init_scale=2),
    Config("onehot", 3, 1, 9, layers=2, heads=1, mlp=1, init_scale=2),
    Config("standard", 3, 5, 9, layers=3, heads=2, width=12, mlp=4, init_scale=2),
    Config("standard", 3, 5, 9, layers=2, heads=1, width=7, init_scale=2),
    Config("onehot", 3, 3, 9, layers=1, heads=2, init_scale=2),
]


def model_and_input(config, vectors=False):
    torch.manual_seed(0)
    x = torch.randn(2, 8, 3, dtype=torch.float64) if vectors else torch.randint(3, (2, 8))
    return Transformer(config).double(), x


def literally(model, sequence):
    """Eqs. 2.1, B.1 and B.2, one position and one head at a time."""
    config = model.config
    D = config.d_model

    def embed(t, item):
        content = item if item.is_floating_point() else torch.eye(config.d_in).double()[item]
        if not config.standard:
            return torch.cat([content, torch.eye(config.positions)[t]])
        waves = [(math.sin, math.cos)[i % 2](t / 120 ** (i // 2 * 2 / D)) for i in range(D)]
        return content @ model.embed.table + torch.tensor(waves)

    def norm(v):
        return (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() if config.standard else v

    scale = math.sqrt(config.heads / D) if config.standard else 1
    h = [embed(t, item) for t, item in enumerate(sequence)]
    for block in model.blocks:
        x, attn = [norm(v) for v in h], block.attn
        for t in range(len(h)):
            for Q, K, V, O in zip(attn.Q, attn.K, attn.V, attn.O, strict=True):
                e = [torch.exp(scale * (x[t] @ Q) @ (x[s] @ K)) for s in range(t + 1)]
                h[t] = h[t] + sum(e[s] / sum(e) * x[s] @ V @ O for s in range(t + 1))
            if config.mlp:
                h[t] = h[t] + (norm(h[t]) @ block.mlp.W1).clamp(min=0) @ block.mlp.W2
    return torch.stack([norm(v) @ model.unembed for v in h])


def watch(layer, site, value):
    return value


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("vectors", [False, True])
def test_every_route_equals_the_literal_equations(config, vectors):
    model, x = model_and_input(config, vectors)

    def with_gradients(output):
        return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))

    for at in (slice(None), torch.tensor([2, 7])):
        wanted = with_gradients(torch.stack([literally(model, each) for each in x])[:, at])
        for output in (model(x, at), model(x, at, watch)):
            torch.testing.assert_close(with_gradients(output), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_later_token_never_changes_an_earlier_output(config):
    model, x = model_and_input(config)
    for t, hook in itertools.product(range(8), [{}, {"hook": watch}]):
        other = x.clone()
        other[:, t] = (other[:, t] + 1) % 3
        before, after = model(x, **hook), model(other, **hook)
        assert torch.equal(before[:, :t], after[:, :t])
        assert not torch.allclose(before[:, t], after[:, t])


@pytest.mark.parametrize("config", CONFIGS[:4])
def test_circuits_explain_what_the_hooks_see(config):
    model, x = model_and_input(config)
    seen = {}
    model(x, hook=lambda layer, site, value: seen.setdefault((layer, site), value))
    attn = model.blocks[1].attn
    h = model.blocks[1].norm(seen[0, "resid"])[:, None]
    scores = (h @ attn.W_QK @ h.mT).masked_fill(torch.ones(8, 8).triu(1).bool(), -math.inf)
    torch.testing.assert_close(seen[1, "pattern"], scores.softmax(-1))
    torch.testing.assert_close(seen[1, "z"] @ attn.O, seen[1, "pattern"] @ h @ attn.W_OV)
    assert ((1, "mlp") in seen) == bool(config.mlp)


def test_nearby_starts_the_first_heads_local_everywhere():
    x = train.held_out(Modexp(), 32).x
    window = torch.ones(48, 48).tril().triu(-3)
    for nearby, low, high in [(0.0, 0, 0.25), (2.0, 0.25, 1)]:
        first = train.mean_attention(fresh_run(Modexp(), nearby=nearby).model, x)[0]
        assert all(low < share < high for share in (first * window).sum(-1)[:, 24:].flatten())


# train.py: learning ------------------------------------------------------------------------------


def test_the_owners_commands():
    for flags in ("--task markov --n 2 --save ckpt.pt", "--task markov --n 3 --init ckpt.pt"):
        result = shell("train.py", f"{flags} --steps 3", PYTHONIOENCODING="cp1252")
        assert (result.returncode, result.stderr) == (0, "")
        assert re.search(r"parameters, run folder.*plateau.*ETA.*ideal.*plots", result.stdout, re.S)
        assert result.stdout.isascii()
    runs = sorted(Path("runs").iterdir())
    assert [run.name for run in runs] == ["markov-n2-steps3", "markov-n3-steps3-from-ckpt"]
    assert [(row["step"], row["sequences"]) for row in log(runs[1])] == [(0, 0), (3, 192)]
    assert train.load(runs[1])[1] == Markov(n=3)


def test_a_short_run_finds_the_induction_circuit():
    train.main("--context 16 --steps 1500 --eval-every 1500 --eval-size 1000 --out run".split())
    first, last = log("run")
    assert first["loss"] == pytest.approx(math.log(3), abs=0.1)
    assert last["ideal_loss"] < last["loss"] < last["ideal_loss"] + 0.06
    assert np.max(last["parent_attention"]) > 0.5 > np.max(first["parent_attention"])


@pytest.mark.slow
def test_regression_learns_the_copying_head():
    train.main("--task regression --d 2 --examples 8 --steps 3000 --eval-every 3e3 --out a".split())
    assert log("a")[-1]["relative_loss"] < 0.2
    assert log("a")[-1]["parent_attention"][0][0] > 0.5


@pytest.mark.slow
def test_modexp_learns_both_subtasks_in_context():
    flags = "--p 11 --curriculum 3-3-2 --width 48 --layers 3 --steps 700 --out a"
    train.main(["--task", "modexp", *flags.split()])
    a_block, b_block = np.reshape(log("a")[-1]["accuracy_by_shot"][:6], (2, 3))
    assert min(a_block[2], b_block[2]) > 0.7 > max(a_block[0], b_block[0])


@pytest.mark.parametrize("task", ["--task markov", "--task regression", "--task modexp"])
@pytest.mark.parametrize("arch", ["onehot", "standard"])
def test_any_task_runs_on_either_architecture(task, arch):
    tiny(f"{task} --arch {arch} --out run")
    model, task = train.load("run")
    x = task.sample(rng(), 2).x
    assert model(x).shape == (2, x.shape[1], task.shape[1])
    assert log("run")[0]["loss"] != log("run")[-1]["loss"]


def test_paper_presets():
    for task, steps, heads, mlp in [
        (Markov(n=2), 1024 * 128, 2, 0),
        (Markov(n=3), 2048 * 128, 2, 0),
        (Regression(), 1024 * 128, 1, 1),
    ]:
        run = fresh_run(task, "paper")
        recipe, config = run.recipe, run.model.config
        assert (config.arch, config.layers, config.heads, config.mlp) == ("onehot", 2, heads, mlp)
        assert (recipe.steps, recipe.batch_size, recipe.labels) == (steps, 64, "sampled")
        assert [recipe.rate(s) for s in (0, steps // 2, steps)] == pytest.approx([5e-4, 2.5e-4, 0])
    run = fresh_run(Modexp(), "paper")
    recipe, config = run.recipe, run.model.config
    assert (config.layers, config.heads, config.width) == (8, 8, 128)
    assert (recipe.steps * 512, recipe.batch_size, recipe.weight_decay) == (2e8, 512, 0)
    assert (recipe.optimizer, recipe.rate(0), recipe.rate(300_000)) == ("adamw", 7.5e-4, 7.5e-4)


def test_orthogonalise_against_the_svd():
    torch.manual_seed(0)
    for shape in [(3, 24, 8), (8, 24)]:
        g = torch.randn(shape)
        U, _, Vh = torch.linalg.svd(g, full_matrices=False)
        middle = U.mT @ train.orthogonalise(g) @ Vh.mT
        torch.testing.assert_close(middle, torch.eye(8).expand_as(middle), rtol=0.35, atol=1e-4)


def test_slices_add_up_to_the_whole_batch(monkeypatch):
    gradients = []
    for size in (48, 5):
        monkeypatch.setattr(train, "slice_size", lambda model, x, size=size: size)
        run = fresh_run(Modexp())
        train.update(run, run.model, [], next(train.batches(run)))
        gradients.append([weight.grad for weight in run.model.parameters()])
    torch.testing.assert_close(*gradients)


def test_batches_differ_by_step_and_seed_but_the_evaluation_set_does_not():
    xs = [
        batch.x.numpy().tobytes()
        for seed in (0, 1)
        for batch in train.batches(fresh_run(Regression(), seed=seed, steps=150))
    ]
    assert len(set(xs)) == 300
    tiny("--out a --seed 0")
    tiny("--out b --seed 1")
    assert len({row["ideal_loss"] for row in log("a") + log("b")}) == 1


def test_the_last_snapshot_is_the_final_model():
    tiny("--steps 13 --out run")  # not a multiple of the snapshots' spacing
    assert [train.read(path).step for path in sorted(Path("run/snapshots").iterdir())][-2:] == [
        12,
        13,
    ]


def test_freeze():
    tiny("--freeze blocks.1.*,*.V --out run")
    before, after = weights("run/snapshots/step-0000000.pt"), weights("run")
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"unembed", "blocks.0.attn.Q", "blocks.0.attn.K", "blocks.0.attn.O"}


# train.py: checkpoints ---------------------------------------------------------------------------


@pytest.mark.parametrize("task", EVERY_TASK)
def test_a_checkpoint_is_plain_small_and_starts_a_fine_tune(task):
    tiny(f"{task} --out a --save a.pt")
    data = torch.load("a.pt", weights_only=True)
    assert set(data) == {"format", "model", "config", "step"}
    assert set(torch.load("a/ckpt.pt", weights_only=True)) == {*data, "resume"}
    for source in ("a.pt", "a"):
        tiny(f"{task} --init {source} --seed 5 --out from-{source}")
        assert log(f"from-{source}")[0] == log("a")[-1] | {"step": 0, "sequences": 0}


def test_the_held_out_pairs_come_from_the_checkpoint(monkeypatch):
    tiny(f"{SMALL_MODEXP} --out run")
    pairs = Modexp(11).test_pairs
    monkeypatch.setattr(Modexp, "hold_out", lambda self: [(2, 2)])
    tiny(f"{SMALL_MODEXP} --init run --out tuned")
    assert train.load("run")[1].test_pairs == train.load("tuned")[1].test_pairs == pairs != [(2, 2)]


def test_a_checkpoint_from_a_gpu_opens_on_the_cpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        tiny("--out run")
    assert b"cuda:0" in Path("run/ckpt.pt").read_bytes()
    assert train.load("run")[0].unembed.is_cpu


class Unsafe:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def edited(change):
    def damage(path):
        data = torch.load(path, weights_only=True)
        change(data)
        torch.save(data, path)

    return damage


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": (Path.unlink, "--save"),
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "half": (lambda path: path.write_bytes(path.read_bytes()[:50_000]), "damaged"),
    "one bit": (flip_a_bit, "damaged"),
    "text": (lambda path: path.write_text("hello"), "damaged"),
    "foreign": (lambda path: torch.save(torch.nn.Linear(2, 2).state_dict(), path), "not a check"),
    "tensor": (lambda path: torch.save(torch.ones(3), path), "not a checkpoint"),
    "unsafe": (edited(lambda data: data.update(extra=Unsafe())), "not a checkpoint"),
    "newer": (edited(lambda data: data.update(format=99)), "update nanoICL"),
    "lost key": (edited(lambda data: data["model"].pop("unembed")), "damaged"),
    "extra key": (edited(lambda data: data["model"].update(extra=torch.ones(1))), "damaged"),
    "nan": (edited(lambda data: data["model"]["unembed"].fill_(math.nan)), "not finite"),
    "other task": (edited(lambda data: data["config"]["task"].update(name="echo")), "tasks.py"),
    "huge": (edited(lambda data: data["config"]["model"].update(layers=10**9)), "128"),
    "bad task": (edited(lambda data: data["config"]["task"].update(n=30)), "--n"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(kind):
    damage, advice = DAMAGE[kind]
    train.save(fresh_run(Markov()), Path("bad.pt"))
    damage(Path("bad.pt"))
    message = refusal(tiny, "--init bad.pt")
    assert "bad.pt" in message
    assert advice in message
    assert set(os.listdir()) <= {"bad.pt"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--init a.pt --task regression", ["Markov", "Regression"]),
        ("--init a.pt --heads 3", ["heads", "2", "3"]),
        ("--init a.pt --init-scale 3", ["init_scale", "2.0", "3"]),
        ("--init a.pt --context 50", ["44", "53"]),
        ("--init a.pt --vocab 4", ["(3, 3", "(4, 4"]),
        ("--init a.pt --n 3 --save a.pt", ["a.pt holds another model"]),
        ("--init a --out a", ["another run"]),
        ("--init a --save a/ckpt.pt", ["own checkpoint"]),
        ("--out a --lr 1e-4 --resume", ["lr", "0.003", "0.0001"]),
        ("--out a --steps 8 --resume", ["steps", "6", "8"]),
        ("--out a --task regression", ["markov", "regression"]),
        ("--out b --save b/log.jsonl", ["part of the run"]),
        ("--out b --save notes.txt", ["notes.txt"]),
        ("--out b --save a", ["folder"]),
        ("--out b --save a/ckpt.pt", ["a run's own"]),
        ("--out notes.txt/b", ["notes.txt"]),
        ("--save notes.txt/b.pt", ["notes.txt"]),
        ("--out a/snapshots/..  --seed 1", ["seed"]),
    ],
)
def test_nothing_is_overwritten_or_ignored(flags, words, capsys):
    tiny("--out a --save a.pt")
    Path("notes.txt").write_text("mine")
    before, _ = files(), capsys.readouterr()
    message = refusal(tiny, flags)
    assert all(word in message for word in words), message
    assert files() == before
    assert "ETA" not in capsys.readouterr().out


def test_the_same_command_twice(capsys):
    tiny("--save a.pt")
    before = files()
    tiny("--save a.pt")
    assert "already finished" in capsys.readouterr().out
    assert files() == before


@posix
def test_two_runs_cannot_share_a_folder():
    with train.locked(Path("run")):
        assert "in use" in refusal(tiny, "--out run")


# train.py: stopping and resuming -----------------------------------------------------------------


def at_step(monkeypatch, step, action):
    """Call action(run) during the update that completes `step`."""
    update = train.update

    def updating(run, *args):
        update(run, *args)
        if run.step + 1 == step:
            action(run)

    monkeypatch.setattr(train, "update", updating)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("flags", [*EVERY_TASK, "--n 3 --init source --optimizer muon"])
def test_resuming_gives_the_unbroken_run(flags, number, monkeypatch):
    tiny("--out source")
    flags += " --steps 20 --eval-every 5 --batch-size 512"  # so that sampling ahead wraps round
    flags += "" if "--p" in flags else " --examples 4" if "regr" in flags else " --context 6"
    tiny(f"{flags} --out whole --resume")
    with monkeypatch.context() as patch:
        at_step(patch, 11, lambda run: signal.raise_signal(number))
        assert "step 11: add --resume" in refusal(tiny, f"{flags} --out broken")
    assert "step 11: add --resume" in refusal(tiny, f"{flags} --out broken")
    with open("broken/log.jsonl", "a") as file:
        file.write('{"step": 15, "seque')
    tiny(f"{flags} --out broken --resume")
    assert_same_run("whole", "broken")


def test_the_evaluation_settings_do_not_change_the_weights():
    tiny("--out a")
    tiny("--out b --eval-every 5 --eval-size 7")
    torch.testing.assert_close(weights("a"), weights("b"), rtol=0, atol=0)


def test_a_full_disk_at_any_write_loses_nothing(monkeypatch):
    tiny("--steps 2 --out whole")
    for failing in range(12):  # three saves of four files
        writes = itertools.count()

        def fsync(descriptor, writes=writes, failing=failing):
            if next(writes) == failing:
                os.ftruncate(descriptor, 10)
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert "No space left" in refusal(tiny, f"--steps 2 --out {failing}")
        assert failing == 0 or train.read(str(failing)).step == (failing - 1) // 4
        tiny(f"--steps 2 --out {failing} --resume")
        assert_same_run("whole", str(failing))
        assert {path.name for path in files(str(failing))} == {path.name for path in files("whole")}


def test_a_file_that_is_held_open_for_a_moment(monkeypatch):
    replace_file, attempts = os.replace, itertools.count()

    def busy(source, target):
        if next(attempts) < 2:
            raise PermissionError(errno.EACCES, "in use by another process")
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", busy)
    train.write(Path("file"), b"new")
    assert files() == {Path("file"): b"new"}


def test_saves_are_also_periodic_in_time(monkeypatch):
    monkeypatch.setattr(train, "SAVE_EVERY", -1)
    at_step(monkeypatch, 4, lambda run: sys.exit("power cut"))
    refusal(tiny, "--steps 1000 --eval-every 1000 --out run")
    assert train.read("run").step == 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_divergence_keeps_the_last_good_checkpoint(poison, monkeypatch):
    at_step(monkeypatch, 3, lambda run: run.model.unembed.data.fill_(poison))
    assert "diverged by step 4" in refusal(tiny, "--steps 100 --out run")
    assert train.read("run").step == log("run")[-1]["step"] == 2


def test_a_wild_learning_rate_is_noticed():
    assert "diverged by step 1" in refusal(tiny, "--lr 1e9 --out run")
    assert train.read("run").step == 0


@posix
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--n 3 --init source", SMALL_MODEXP])
def test_kills_at_random_moments(flags):
    """15 kills each, of a run that spends much of its time saving."""
    tiny("--out source")
    flags = f"{TINY} {flags} --steps 500 --resume"
    train.main([*flags.split(), "--out", "whole"])
    chance, reached = random.Random(0), 0
    for number in [
        signal.SIGKILL,
        signal.SIGKILL,
        signal.SIGKILL,
        signal.SIGTERM,
        signal.SIGINT,
    ] * 3:
        arguments = command("train.py", f"{flags} --out broken")
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            printed = next(line for line in process.stdout if line.startswith(b"step"))
            time.sleep(chance.uniform(0, 0.1))
            process.send_signal(number)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode != 0
        assert train.read("broken").step >= max(reached, int(re.search(rb"\d+", printed)[0]))
        reached = train.read("broken").step
    train.main([*flags.split(), "--out", "broken"])
    assert_same_run("whole", "broken")


# train.py: flags and machines --------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--n 1", "from 2 to"),
        ("--n 30", "from 2 to"),
        ("--n 8", "limit is 256"),
        ("--n 2.5", "whole number"),
        ("--n 4 --context 3", "4-gram"),
        ("--alpha 0", "--alpha"),
        ("--parents tree", "diag or free"),
        ("--task modexp --p 60", "not prime"),
        ("--task modexp --p 1000003", "1,000"),
        ("--task modexp --curriculum 10-9-4", "m-m-n"),
        ("--task modexp --curriculum 10-10-0", "m-m-n"),
        ("--task modexp --p 7", "at most"),
        ("--task modexp --n 3", "--n"),
        ("--task modexp --hard-pairs 29", "has 28 with a = 30"),
        ("--task modexp --p 23 --hard-pairs 4", "has 0 with a = 12"),
        ("--keep 0.5", "--parents free"),
        ("--task modexp --heads 5", "multiple"),
        ("--task modexp --width 4096 --layers 100", "limit"),
        ("--task modexp --eval-size 1e6", "limit"),
        ("--task regression --ex 3", "--ex"),
        ("--task sorting", "regression"),
        ("--link quad", "--link"),
        ("--width 32", "--arch standard"),
        ("--steps -1", "--steps"),
        ("--steps", "--steps"),
        ("--out=", "--out: a path is empty"),
        ("--lr nan", "--lr"),
        ("--lr inf", "--lr"),
        ("--batch-size 0", "--batch-size"),
        ("--eval-every 0", "--eval-every"),
        ("--seed 1e30", "--seed"),
        ("--freeze typo", "blocks.0.attn.Q"),
        ("--freeze *", "nothing to train"),
        ("--device cuda:99", "--device cpu"),
        ("--device tpu", "--device cpu"),
        ("--device meta", "--device cpu"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, advice):
    assert advice in refusal(tiny, flags)
    assert os.listdir() == []


def test_a_refusal_is_one_line_on_stderr():
    result = shell("train.py", "--device cuda", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        ("--task markov --parents free", "--task Markov --parents=FREE"),
        ("--steps 10 --batch-size 10", "--steps 1e1 --batch_size 1_0"),
        ("--eval-size 1000", "--Eval-Size 1,000"),
        (SMALL_MODEXP, f"{SMALL_MODEXP} --curriculum 3,3,2"),
    ],
)
def test_ordinary_ways_of_typing(plain, typed):
    tiny(f"{plain} --out a")
    tiny(f"{typed} --out b")
    assert Path("a/config.json").read_text() == Path("b/config.json").read_text()


def test_paths_with_spaces_accents_and_a_tilde(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    tiny("", "--out", "~/mes données/a", "--save", "~/π model.pt")
    tiny("--out b", "--init", "~/π model.pt")
    plots.main(["~/mes données/a"])
    assert Path("home/mes données/a/curves.png").exists()


@pytest.mark.parametrize("name", ["markov", "regression", "modexp"])
def test_help_fits_a_screen_and_shows_the_defaults(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help", "--task", name])
    text = capsys.readouterr().out
    assert text.count("\n") <= 55
    assert f"optimiser updates [{fresh_run(tasks.TASKS[name]()).recipe.steps}]" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--context 410",
        "--task regression --examples 200",
        "--task modexp --p 593",
        "--eval-size 4e4",
    ],
)
def test_ten_times_the_usual_size(flags):
    tiny(f"{flags} --steps 2 --out run")
    assert log("run")[-1]["ideal_loss"] < log("run")[-1]["loss"] < math.inf


@pytest.mark.parametrize("task", [Markov(), Regression(), Modexp()])
def test_an_update_stays_on_the_device(task):
    """The meta device has no values, so waiting for one raises. Stray CPU tensors are listed."""
    run = fresh_run(task)
    run.model.to("meta")
    batch, strays = next(train.batches(run)), []
    muon, _ = train.make_optimizers(run)  # torch's fused AdamW does not run on meta

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            strays.extend(function for x in tensors if x.is_cpu and x.ndim > 0)
            return function(*args, **kwargs or {})

    with Spy():
        train.update(run, run.model, [muon], batch)
    assert strays == []
    assert all(weight.grad.is_meta for weight in run.model.parameters())


@pytest.mark.parametrize("config", CONFIGS[1:3])
def test_the_model_compiles_without_graph_breaks(config):
    model, x = model_and_input(config)
    at = torch.tensor([2, 7])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, at), model(x, at))


@compiler
@pytest.mark.slow
@pytest.mark.parametrize("task", ["--task markov", SMALL_MODEXP])
def test_compiled_training_equals_eager(task):
    tiny(f"{task} --out eager")
    tiny(f"{task} --out compiled --compile")
    torch.testing.assert_close(weights("compiled"), weights("eager"), rtol=0, atol=2e-4)


@pytest.mark.slow
def test_without_a_compiler_only_compile_is_refused(tmp_path):
    env = dict(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    assert shell("train.py", TINY, **env).returncode == 0
    assert "needs a C++ compiler" in shell("train.py", f"{TINY} --compile", **env).stderr


@cuda
@pytest.mark.parametrize("task", EVERY_TASK)
@pytest.mark.parametrize("extra", ["", pytest.param("--compile", marks=pytest.mark.slow)])
def test_cuda_training_follows_the_cpu(task, extra):
    tiny(f"{task} --out cpu")
    tiny(f"{task} --out gpu --device cuda {extra}")
    for ours, reference in zip(log("gpu"), log("cpu"), strict=True):
        assert ours["loss"] == pytest.approx(reference["loss"], rel=0.02)
    assert all(w.is_cpu for w in torch.load("gpu/ckpt.pt", weights_only=True)["model"].values())


@cuda
@pytest.mark.parametrize("task", [Markov(), Regression(), Modexp()])
def test_cuda_updates_never_wait_for_the_gpu(task):
    run = fresh_run(task)
    run.model.cuda()
    optimizers, batch = train.make_optimizers(run), next(train.batches(run))
    before = run.model.unembed.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        train.update(run, run.model, optimizers, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(run.model.unembed, before)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("task", ["--task markov --n 3 --clip 0.01", SMALL_MODEXP])
def test_two_processes_end_where_one_does(task):
    tiny(f"{task} --out one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    flags = f"-- {TINY} {task} --out two --save two.pt"
    arguments = [sys.executable, *torchrun.split(), str(ROOT / "train.py"), *flags.split()]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("run folder") == 1
    torch.testing.assert_close(weights("two.pt"), weights("one"), rtol=0, atol=2e-4)
    assert [row["sequences"] for row in log("two")] == [0, 16, 32, 48]


# transfer.py -------------------------------------------------------------------------------------


def test_updates_to_a_goal_and_runs_that_never_get_there():
    rows = [
        dict(step=10 * i, loss=loss, chance_loss=3, ideal_loss=1)
        for i, loss in enumerate([3, 2.1, 1.9, 1.5])
    ]
    assert [transfer.updates_to(rows, share) for share in (0.5, 0.75, 0.9)] == [20, 30, math.inf]
    assert transfer.spread([30, math.inf, 10]) == "30 (30, never, 10)"


def test_report_groups_seeds_against_a_count_by_hand(capsys):
    for seed, losses in enumerate([(3, 1.9, 1.5), (3, 2.5, 2.2), (3, 2.1, 1.2)]):
        rows = [
            dict(step=10 * i, loss=loss, chance_loss=3, ideal_loss=1)
            for i, loss in enumerate(losses)
        ]
        Path(f"a-seed{seed}").mkdir()
        Path(f"a-seed{seed}/log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    transfer.main("report a-seed0 a-seed1 a-seed2".split())
    text = " ".join(capsys.readouterr().out.split())
    assert "== a updates to the goal 20 (10, never, 20)" in text
    assert "gap to the ideal loss 0.500 (0.500, 1.200, 0.200)" in text


def test_similarity_against_a_count_by_hand():
    # Of 1-0, 2-1, 3-2 and 4-3, the 3-gram lacks only the first: its position 1 is a root.
    assert transfer.similarity(Markov(n=2, context=5), Markov(n=3, context=5)) == 3 / 4
    assert transfer.similarity(Markov(n=3, context=5), Markov(n=2, context=5)) == 3 / 4
    # Eq. D.1 gives positions 2, 3, 4, 8, 9, 20, 22 and 26 the one before as a parent.
    assert transfer.similarity(Markov(parents="free"), Markov()) == 8 / 40
    assert transfer.similarity(Regression(), Regression(link="cube")) == 1


def test_speed_ups_against_a_count_by_hand(monkeypatch, capsys):
    reached = {None: [40, 60, 999], "n=2": [10, 20, 30], "parents=free": [999, 30, 999]}

    def logs(arm, folder, seeds, source=None):
        row = dict(chance_loss=3, ideal_loss=1)
        return [
            [row | dict(step=step, loss=1 if step >= goal else 3) for step in range(0, 101, 10)]
            for goal in reached[source and source.text]
        ]

    monkeypatch.setattr(transfer.Arm, "train", logs)
    transfer.main("compare --source n=2 --source parents=free --target n=3 --steps 100".split())
    text = " ".join(capsys.readouterr().out.split())
    assert "speed-up 3.00x updates, with the source's 120 (110, 120, 130)" in text
    assert "never gets there updates, with the source's never (never, 130, never)" in text
    panel = json.loads(Path("compare.json").read_text())["panels"][-1][-1]
    assert panel["series"]["fine-tuned"] == [[[0.25, 0.975], y] for y in ([0, 6], [2, 3], [0, 2])]
    assert transfer.speed_up(math.inf, 25, budget=100) == "over 4.00x"


def test_compare_trains_three_runs_a_seed_once(capsys):
    flags = f"compare --source n=2,parents=free --target n=3 --seeds 0,1 {TINY}".split()
    transfer.main(flags)
    assert re.search(r"updates to the goal +never \(never, never\)", capsys.readouterr().out)
    runs = [train.read(path.parent) for path in Path("runs").glob("*/ckpt.pt")]
    sources = {train.fingerprint(run.model): run for run in runs if run.task.n == 2}
    tuned = [run for run in runs if run.source]
    assert (len(runs), len(sources), len(tuned)) == (6, 2, 2)
    assert all(sources[run.source].recipe.seed == run.recipe.seed for run in tuned)
    before = files()
    transfer.main(flags)
    assert files() == before


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("compare", "--source"),
        ("compare --source 2 --target n=3", "n=3,parents=free"),
        ("compare --source n=2 --target n=4", "heads"),
        ("compare --source n=2 --target link=quad", "--link"),
        ("compare --source n=2 --target n=3 --seed 4", "--seeds"),
        ("compare --source n=2 --target n=3 --seeds 0,x", "whole number"),
        ("compare --source n=2 --target n=3,init=a", "--init"),
        ("compare --source n=2 --source n=4 --target n=3", "heads"),
        ("circuits nothing.pt", "nothing.pt"),
        ("drift .", "snapshots"),
        ("report .", "log.jsonl"),
        ("drift . --out a.pt", ".png"),
        ("", "command"),
        ("contrast", "compare"),
    ],
)
def test_transfer_refuses_before_any_work(flags, advice):
    assert advice in refusal(transfer.main, flags.split())
    assert os.listdir() == []


def test_a_graft_attends_to_the_true_parents_and_leaves_the_rest():
    tiny("--parents free --out a")
    transfer.main("graft a --target n=3,parents=diag --reset unembed --save b.pt".split())
    model, task = train.load("b.pt")
    pattern = train.mean_attention(model, task.sample(rng(), 4).x)[0]
    assert task == Markov(n=3)
    assert sorted((20 - pattern[:, 20].argmax(-1)).tolist()) == [1, 2]
    assert pattern[:, 2:41].amax(-1).min() > 0.99
    changed = {k for k, v in weights("a").items() if not torch.equal(v, model.state_dict()[k])}
    assert changed == {"unembed", "blocks.0.attn.Q", "blocks.0.attn.K"}
    block = transfer.position_block(model, 43).sum(0)
    torch.testing.assert_close(block[20, 17:21], torch.tensor([0.0, 10, 10, 0]))
    tiny("--n 3 --init b.pt --out c")
    assert "3 heads" in refusal(transfer.main, "graft a --target n=4 --save d.pt".split())


def test_a_frozen_circuit_does_not_drift():
    tiny("--task regression --freeze blocks.1.* --lr 0.05 --out run")
    transfer.main(["drift", "run"])
    transfer.main(["circuits", "run"])
    panels = [panel for row in plots.read_panels(Path("drift.json")) for panel in row]
    assert len(panels) == 2 * 4  # QK, OV and FFN turn, and the FFN grows
    for panel in panels:
        [(steps, values)] = panel["series"]["run"]
        assert steps == list(range(7))
        assert (values[-1] == pytest.approx(1, abs=1e-4)) == panel["ylabel"].startswith("layer 1")
    Path("circuits.png").unlink()
    plots.main(["circuits.json"])
    assert Path("circuits.png").exists()


# probe.py ----------------------------------------------------------------------------------------


def test_a_probe_finds_a_planted_feature_and_nothing_else():
    labels, noise = rng().integers(5, size=500), rng(1).standard_normal((500, 20))
    planted = noise + 3 * rng(2).standard_normal((5, 20))[labels]
    assert probe.probe_score(1e4 + planted, labels) > 0.98
    assert probe.probe_score(noise, labels) < 0.35
    assert probe.probe_score(noise, noise[:, 0] - noise[:, 3]) > 0.99
    assert probe.probe_score(noise, 0 * labels) == 1  # one class
    assert probe.probe_score(noise, np.arange(500)) == 0  # one example of each


@pytest.mark.parametrize("config", CONFIGS[:4:2])
def test_ablating_a_head_equals_zeroing_its_output_weights(config):
    model, x = model_and_input(config)
    ablated = train.predict(model, x, slice(None), probe.without_head(1, 0))
    assert not torch.allclose(ablated, model(x))
    model.blocks[1].attn.O.data[0] = 0
    torch.testing.assert_close(ablated, model(x))


@pytest.mark.parametrize("layer", [0, 2])
def test_patching_the_whole_stream_reproduces_the_donor(layer):
    model, x = model_and_input(CONFIGS[2])
    donor = (x + 1) % 3
    torch.testing.assert_close(probe.patched(model, x, donor, layer, torch.arange(8)), model(donor))
    late = probe.patched(model, x, donor, layer, torch.arange(5, 8))
    torch.testing.assert_close(late[:, :5], model(x)[:, :5])


def test_shots_against_a_count_by_hand(monkeypatch, capsys):
    y = torch.tensor([[0, 0, 0], [1, 1, 1], [1, 0, 1]])
    batch = Batch(y, y, torch.arange(3), None, latents={"a": np.array([[7] * 3, [7] * 3, [2] * 3])})
    guesses = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 0]])
    monkeypatch.setattr(train, "predict", lambda *_: torch.eye(2)[guesses])
    monkeypatch.setattr(Task, "ideal", lambda *_: torch.eye(2)[torch.ones_like(y)])
    [panels] = probe.Shots(where="a=7")(None, Task(), batch)
    numbers = [{name: list(y) for name, [(_, y)] in panel["series"].items()} for panel in panels]
    assert numbers == [
        {"a=7": [0, 0.5, 1], "others": [1, 1, 0], "ideal a=7": [0.5, 0.5, 0.5]},
        {"a=7": [2, 1, 0], "others": [0, 0, 1]},
        {"a=7": [1, 1, 0], "others": [0, 0, 1]},
    ]
    [[_, errors, _]] = probe.Shots(where="a=2-7, y=1", last=2)(None, Task(), batch)
    assert np.array(errors["series"]["a=2-7, y=1"]).tolist() == [[[1, 2], [0, 1]]]
    assert "a=2-7, y=1: 1 errors in 3 from shot 1" in capsys.readouterr().out


@pytest.mark.parametrize("task", EVERY_TASK)
def test_every_analysis_runs_on_every_task(task, capsys, monkeypatch):
    tiny(f"{task} --out run")
    monkeypatch.setattr(plots.Figure, "savefig", lambda self, path, dpi: path.touch())
    for name in ("shots", "decode", "attention", "ablate", "patch"):
        probe.main([name, "run", "--size", "20"])
        assert json.loads(Path(f"{name}.json").read_text())["panels"][0][0]["title"].startswith(
            "run"
        )
    probe.main(["look", "run"])
    assert re.search(r"\ntruth .*\nmodel ", capsys.readouterr().out)
    assert "choose from" in refusal(probe.main, "decode run --latents typo".split())
    assert "choose from" in refusal(probe.main, "shots run --split typo".split())
    assert "config.json" in refusal(probe.main, "shots run --out run/config.png".split())


# plots.py ----------------------------------------------------------------------------------------


def test_curves_group_seeds_and_show_the_ideal():
    runs = ["a-seed0", "a-seed1", "b"]
    for seed, name in enumerate(runs):
        tiny(f"--seed {seed} --out runs/{name}")
    loss = plots.curves(plots.by_name([Path("runs", name) for name in runs], plots.read_log))[0]
    assert {name: len(seeds) for name, seeds in loss["series"].items()} == {"a": 2, "b": 1}
    assert list(loss["series"]["b"][0][1]) == [row["loss"] for row in log("runs/b")]
    assert log("runs/b")[0]["ideal_loss"] in loss["levels"].values()


def test_the_order_of_learning_has_a_row_for_each_shot():
    rows = [dict(step=10 * i, loss=1, loss_by_shot=[i, 5, 7 - i]) for i in range(2)]
    panel = plots.curves({"a": [rows]})[-1]
    assert panel["values"].tolist() == [[0, 1], [5, 5], [7, 6]]
    assert panel["extent"][:2] == [0, 10]


def test_a_wild_first_evaluation_does_not_set_the_scale():
    def run(*losses):
        return [[dict(step=step, loss=loss) for step, loss in enumerate(losses)]]

    assert "limits" not in plots.curves({"a": run(90, 2, 1)})[0]
    assert 4 < plots.curves({"a": run(90, 2, 1), "b": run(4, 3, 3)})[0]["limits"][1] < 6


def test_picking_panels_and_overlaying_models(monkeypatch):
    def panel(title, ylabel, y):
        series = {"layer 0": [[[0], [y]]], "layer 1": [[[0], [-y]]]}
        return dict(kind="lines", title=title, xlabel="shot", ylabel=ylabel, series=series)

    rows = [
        [panel(f"{m}\ninner", "score", y), panel(f"{m}\nb", "errors", 9)]
        for y, m in enumerate("aab")
    ]
    Path("a.json").write_text(json.dumps({"panels": rows}))
    drawn = []
    monkeypatch.setattr(plots, "draw", lambda rows, path: drawn.append(rows))
    plots.main(["a.json", "--only", "b*inner, errors", "--columns", "2"])
    plots.main(["a.json", "--only", "score", "--line", "layer 1"])
    assert drawn[0] == [[rows[2][0], rows[0][1]], [rows[1][1], rows[2][1]]]
    [[merged]] = drawn[1]
    assert merged["series"] == {"a": [[[0], [0]], [[0], [-1]]], "b": [[[0], [-2]]]}
    assert "score, errors" in refusal(plots.main, "a.json --only typo".split())
    assert "layer 0, layer 1" in refusal(plots.main, "a.json --line typo".split())


def test_plots_need_no_display_no_torch_and_no_finished_log():
    for i, task in enumerate(EVERY_TASK):
        tiny(f"{task} --out {i}")
    text = Path("0/log.jsonl").read_text()
    Path("0/log.jsonl").write_text(text[: text.index("\n") + 30])  # a row and a bit
    Path("torch.py").write_text("raise ImportError")
    result = shell("plots.py", "0 1 2", DISPLAY=":77", MPLBACKEND="TkAgg", PYTHONPATH=".")
    assert (result.returncode, result.stdout) == (0, "Drew curves.png\n"), result.stderr
    assert Path("curves.png").stat().st_size > 10_000


@pytest.mark.parametrize("panels", [[], [[{"kind": "pie"}]], 3])
def test_plots_refuse_what_is_no_saved_figure(panels):
    Path("a.json").write_text(json.dumps({"panels": panels}))
    assert "a.json is not from" in refusal(plots.main, ["a.json"])


@pytest.mark.parametrize(
    "text",
    [None, "", "hello\nworld\n", "{}\n", '{"step":0,"loss":1}\n{"step":1,"loss":1,"kl":1}\n'],
)
def test_plots_refuse_what_is_no_log(text):
    Path("run").mkdir()
    if text is not None:
        Path("run/log.jsonl").write_text(text)
    assert "run" in refusal(plots.main, ["run"])


# experiments/ and the docs -----------------------------------------------------------------------


@pytest.fixture
def run_cheaply(monkeypatch):
    """A function that runs the words of one `python ...` command, on a tiny budget."""
    check = tasks.Settings.__post_init__

    def shrink(self):
        check(self)
        for name, most in dict(steps=2, batch_size=8, eval_size=16, size=60).items():
            if hasattr(self, name):
                setattr(self, name, min(getattr(self, name), most))

    def run(script, *words):
        words = [path for word in words for path in sorted(glob.glob(word)) or [word]]
        sys.modules[script.removesuffix(".py")].main(words)

    monkeypatch.setattr(tasks.Settings, "__post_init__", shrink)
    monkeypatch.setattr(plots, "draw", lambda rows, path: path.touch())
    shutil.copytree(ROOT / "pretrained", "pretrained")
    return run


def commands(page):
    lines = re.findall(r"python (\w+\.py [^#`\n]*)", (ROOT / page).read_text())
    return [shlex.split(line) for line in lines]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def caesar():
    """The coursework page's task, as if it had been pasted into tasks.py."""
    exec(python_blocks("docs/coursework.md")[0], dict(vars(tasks)))
    yield tasks.TASKS["caesar"]
    del tasks.TASKS["caesar"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/coursework.md", "docs/curricula.md"])
def test_a_pages_commands(page, caesar, run_cheaply):
    for words in commands(page):
        run_cheaply(*words)
    named = {word for words in commands(page) for word in words if re.search(r"^runs/|\.pt$", word)}
    assert named
    assert all(glob.glob(name) for name in named)


def test_a_new_task_is_one_class(caesar):
    train.main("--task caesar --letters 4 --steps 400 --out run".split())
    guess, *later = log("run")[-1]["accuracy_by_shot"]
    assert guess == pytest.approx(1 / 4, abs=0.05)
    assert min(later) > 0.95
    assert train.load("run")[1] == caesar(letters=4)
    plots.main(["run"])
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


def test_exercise_7_an_ideal_predictor(caesar):
    def ideal(self, batch):
        x, y = batch.x[:, 0::2], batch.y
        answer = (x + y[:, :1] - x[:, :1]) % self.letters
        probabilities = torch.eye(self.letters)[answer]
        probabilities[:, 0] = 1 / self.letters  # nothing is known before the first example
        return probabilities.log()

    caesar.ideal = ideal
    tiny("--task caesar --out run")
    assert log("run")[0]["ideal_loss"] == pytest.approx(math.log(6) / 4, abs=1e-5)


@pytest.mark.slow
def test_the_notebook_and_exercise_8_the_logit_lens(capsys):
    shutil.copytree(ROOT / "pretrained", "pretrained")
    exec(python_blocks("docs/coursework.md")[1], notebook := {})
    b_score, ablated = map(float, capsys.readouterr().out.splitlines()[-2:])
    assert b_score > 0.9
    assert ablated == pytest.approx(0.1, abs=0.05)

    model, batch, stream = notebook["model"], notebook["batch"], torch.tensor(notebook["stream"])
    guesses = (model.norm(stream[:, :, 20]) @ model.unembed).argmax(-1)
    accuracy = (guesses == batch.y[:, 20]).float().mean(1)
    assert accuracy.tolist() == pytest.approx([0.02, 0.02, 0.09, 1.0], abs=0.01)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("study", ["transfer", "curricula"])
def test_a_study_runs_to_its_figures(study, run_cheaply):
    """bash unrolls the loops, and hands each command back to us."""
    python = r'python() { printf "\t%s" "$@"; echo; };'
    text = python + (ROOT / "experiments" / f"{study}.sh").read_text()
    for line in re.findall(
        "^\t(.*)", subprocess.check_output(["bash", "-c", text], text=True), re.M
    ):
        run_cheaply(*re.sub(r"step-\S{7}", "step-0000000", line).split("\t"))
    shown = set(re.findall(r"figures/([\w-]+\.png)", (ROOT / "docs" / f"{study}.md").read_text()))
    assert shown
    assert shown <= {path.name for path in Path("runs").glob("*.png")}


@posix
@pytest.mark.parametrize("config", CONFIGS[:2])
def test_the_literal_baseline_is_the_same_model(config):
    from experiments import speed

    model, x = model_and_input(config)
    torch.testing.assert_close(speed.Literal(model)(x), model(x))


@posix
@pytest.mark.slow
def test_the_benchmark_prints_a_row_for_each_contender():
    result = shell("experiments/speed.py", "--only regression --turns 1")
    assert re.findall(r"regression \| quick \| (\w+)", result.stdout) == ["ours", "literal"]
