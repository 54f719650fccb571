"""Every test, in sections that follow the files.

pytest test_all.py                            # about five minutes
pytest test_all.py -m "slow or not slow"      # and the slow ones
pytest test_all.py -m "not slow and not as_shipped"     # after you have changed the model
"""

import contextlib
import copy
import csv
import dataclasses
import errno
import glob
import importlib
import inspect
import itertools
import json
import math
import os
import random
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import symtable
import sys
import tempfile
import time
import types
from dataclasses import dataclass, replace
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
from experiments import claims, study, verdicts
from experiments.curricula_paper import claims as curricula_claims
from experiments.curricula_paper import runs as curricula
from experiments.transfer_paper import claims as transfer_claims
from experiments.transfer_paper import runs as task_transfer
from model import Config, Transformer
from nanoicl import checks, flags, folder, keeper, logs, machine, muon, shortcuts, source
from tasks import Batch, Markov, Modexp, Regression, Task, UserError, flag

ROOT = Path(__file__).parent
RELEASE = json.loads((ROOT / ".ci/release-1/release.json").read_text())
SECOND = json.loads((ROOT / ".ci/release-2/release.json").read_text())
TINY = "--steps 6 --eval-every 2 --eval-size 16 --batch-size 8 --device cpu"
SMALL_MODEXP = "--task modexp --p 11 --curriculum 3-3-2 --width 16 --layers 2"
SMALL_MODEXP += " --mixed-precision false"
EVERY_TASK = ["--task markov", "--task regression", SMALL_MODEXP]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and file locks")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
as_shipped = pytest.mark.as_shipped


@pytest.fixture(autouse=True)
def own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    known = dict(tasks.TASKS)
    checks.warn_once.cache_clear()
    yield
    tasks.TASKS.clear()  # of the tasks that the test has defined
    tasks.TASKS.update(known)


@pytest.fixture
def drawn(monkeypatch):
    """The rows of each figure that a command would draw. Drawing is slow, and tested apart."""
    figures = []
    monkeypatch.setattr(plots, "draw", lambda rows, path: figures.append(rows))
    return figures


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


def flat(weights):
    return torch.cat([weight.flatten() for weight in weights.values()])


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert log(a) == log(b)


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def fresh_run(task, preset="quick", **flags):
    return train.start(task, preset, **flags)


def fit(task, **settings):
    """train.fit for a few steps."""
    return train.fit(task, **dict(steps=2, eval_size=16, batch_size=8, device="cpu") | settings)


def ys(panel):
    """A panel's lines, by name, if each has one seed."""
    return {name: list(y) for name, [(_, y)] in panel["series"].items()}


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


def test_markov_metrics_by_hand():
    truth, output = torch.tensor([[[0.0, 0.8, 0.2]]]), torch.tensor([[[0.5, 0.25, 0.25]]]).log()
    batch = Batch(torch.tensor([[0, 1, 2, 0]]), None, None, None, soft_y=truth)
    found = {k: v.item() for k, v in Markov(context=3, alpha=1).metrics(output, batch).items()}
    # The ideal is 1/4, 1/2, 1/4.
    assert found == pytest.approx(dict(accuracy=0.25, kl=math.log(2) / 4, cosine=5 / 6))
    found = Markov(context=3, alpha=1).metrics(torch.zeros(1, 1, 3), batch)["kl"]
    assert found.item() == pytest.approx(math.log(32 / 27) / 3, rel=1e-4)  # the reverse is 0.0589


def test_parent_graphs():
    assert Regression(examples=2).graph().tolist() == [[-1, 0, -1, 2, -1]]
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


# tasks.py: an answer at every position, and pools ------------------------------------------------


def test_the_ideal_at_every_position_against_a_hand_count():
    task = Markov(context=4, answers="all", alpha=1)
    batch = Batch(torch.tensor([[0, 1, 0, 1, 1]]), None, torch.arange(5), None)
    wanted = [[0, 0, 0], [0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]]
    assert task.counts(batch).tolist() == [wanted]
    assert task.ideal(batch).exp()[0, 4].tolist() == pytest.approx([0.4, 0.4, 0.2])
    symbols = task.simpler(batch)["counting symbols"].softmax(-1)
    assert symbols[0, 4].tolist() == pytest.approx([3 / 8, 4 / 8, 1 / 8])


@pytest.mark.parametrize(("n", "parents"), [(2, "diag"), (3, "diag"), (2, "free"), (3, "free")])
def test_a_chain_runs_on_from_uniform_tokens_and_its_ideal_is_calibrated(n, parents):
    task = Markov(n, parents, answers="all")
    batch = task.sample(rng(), 6000)
    assert torch.equal(batch.y[:, :-1], batch.x[:, n - 1 :])
    assert np.bincount(batch.x[:, 0]) / 6000 == pytest.approx(1 / 3, abs=0.02)
    confidence, guess = task.ideal(batch).exp().max(-1)
    assert (guess == batch.y).float().mean(0) == pytest.approx(confidence.mean(0), abs=0.025)


def test_the_ideal_regression_is_least_squares_at_every_position():
    task = Regression(examples=6, answers="all")
    batch = task.sample(rng(), 20)
    for sequence, ideal in zip(batch.x.double().numpy(), task.ideal(batch)[..., 0], strict=True):
        x, y = sequence[0::2], sequence[1::2, 0]
        wanted = [0] + [x[k] @ np.linalg.lstsq(x[:k], y[:k], rcond=None)[0] for k in range(1, 7)]
        assert ideal.tolist() == pytest.approx(wanted, abs=1e-3)
    many = task.sample(rng(), 40_000)
    step = task.loss(task.simpler(many)["one gradient step"], many.y).mean(0)
    assert step.tolist() == pytest.approx([3 * 4 / (k + 4) for k in range(7)], rel=0.06)


@pytest.mark.parametrize("link", ["quad", "cube"])
def test_the_ideal_of_a_power_is_the_mean_of_y(link):
    """Then y rises with it at a slope of 1, which a bolder or a more timid guess would miss."""
    task = Regression(link, d=2, examples=3, answers="all")
    batch = task.sample(rng(), 60_000)
    guess, y = task.ideal(batch)[:, 1:3, 0], batch.y[:, 1:3, 0]
    weight = guess / (1 + guess**2)  # so that a few huge values do not decide
    assert (weight * y).sum(0) / (weight * guess).sum(0) == pytest.approx([1, 1], abs=0.06)


@pytest.mark.parametrize("task", [Markov(n=3, answers="all"), Regression(answers="all")])
def test_no_ideal_answer_depends_on_a_later_token(task):
    batch, other = task.sample(rng(), 50), task.sample(rng(1), 50)
    for shot in (0, 2, 9):
        cut = batch.at[shot] + 1
        mixed = replace(batch, x=torch.cat([batch.x[:, :cut], other.x[:, cut:]], 1))
        ours, theirs = ([task.ideal(b), *task.simpler(b).values()] for b in (batch, mixed))
        for a, b in zip(ours, theirs, strict=True):
            torch.testing.assert_close(a[:, : shot + 1], b[:, : shot + 1])


def test_training_keeps_to_its_pool_and_the_test_split_avoids_it():
    def betas(split, seed):
        batch = Regression(pool=4).sample(rng(seed), 200, split)
        found = torch.linalg.lstsq(batch.x[:, :-1:2].double(), batch.x[:, 1::2, :1].double())
        return {tuple(beta) for beta in found.solution[..., 0].round(decimals=3).tolist()}

    assert len(betas("train", 0) | betas("train", 1)) == 4
    assert len(betas("test", 0) - betas("train", 0)) == 200
    task = Markov(pool=2, answers="all", alpha=1)
    seen, new = (
        set(task.sample(rng(), 99, s).soft_y[..., 0].flatten().tolist()) for s in task.splits
    )
    assert len(seen) == 2 * 3 and not seen & new


@pytest.mark.parametrize("task", ["markov", "regression"])
def test_init_from_one_form_to_the_other_and_the_curve_by_examples(task, drawn):
    tiny(f"--task {task} --out last")
    tiny(f"--task {task} --answers all --init last --out all --save all.pt")
    tiny(f"--task {task} --init all --out again")
    plots.main(["all"]), probe.main("shots all.pt --size 16")
    for curve, early, *_ in (rows[0] for rows in drawn):
        *_, model = (y for name, y in ys(curve).items() if name in ("all", "model"))
        assert model == pytest.approx(log("all")[-1]["loss_by_shot"], abs=1e-4)
        assert np.mean(ys(curve)["ideal"]) == pytest.approx(log("all")[0]["ideal_loss"], abs=1e-4)
        assert {"counting symbols", "one gradient step"} & set(curve["series"])
        assert ys(early)["0 updates"] == log("all")[0]["loss_by_shot"]
    assert plots.figure(drawn[0]).axes


def test_a_small_pool_of_sticky_chains_is_no_slip(capsys):
    train.start(Markov(answers="all", pool=4))
    assert not capsys.readouterr().err


def test_a_subclass_keeps_the_places_of_its_own_fields():
    @dataclass
    class Noisy(Regression):
        noise: float = 0.0

    assert Noisy("lin", 3, 20, 0.5).noise == 0.5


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
    assert task.summary({"loss": torch.tensor([[1.0], [900], [2]])}) == {"median_loss": 2}


def test_the_projection_is_beta_times_the_query():
    for answers in ("last", "all"):
        batch = Regression("cube", answers=answers).sample(rng(), 9)
        assert batch.latents["projection"] == pytest.approx(
            np.cbrt(batch.y[..., 0].numpy()), rel=1e-4
        )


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


def test_modexp_ideal_learns_from_the_example_that_contradicts_the_subtasks():
    task = Modexp(11, "4-4-2")
    batch = task.sample(rng(), 50, "mismatch")
    surprised = batch.take(torch.tensor(batch.latents["composed"][:, 8]) != batch.y[:, 8])
    assert len(surprised.x) > 20
    for (x, y, query, _), ideal in zip(
        surprised.x[:, -4:].tolist(), task.ideal(surprised).exp(), strict=True
    ):
        pairs = itertools.product([2, 6, 7, 8], repeat=2)
        votes = [pow(b, a**query, 11) for a, b in pairs if pow(b, a**x, 11) == y]
        assert ideal[-1].tolist() == pytest.approx(np.bincount(votes, None, 11) / len(votes))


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
    Config("standard", 3, 5, 9, width=12, mlp=2, smear=True, qk_norm=2, squared_relu=True),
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

    def score(q, k):
        return config.qk_norm * norm(q) @ norm(k) if config.qk_norm else q @ k

    scale = math.sqrt(config.heads / D) if config.standard else 1
    h = [embed(t, item) for t, item in enumerate(sequence)]
    for t, item in enumerate(sequence[:-1] if config.smear else []):
        before = model.embed.previous
        h[t + 1] = h[t + 1] + (item @ before if item.is_floating_point() else before[item])
    for block in model.blocks:
        x, attn = [norm(v) for v in h], block.attn
        for t in range(len(h)):
            for Q, K, V, O in zip(attn.Q, attn.K, attn.V, attn.O, strict=True):
                e = [torch.exp(scale * score(x[t] @ Q, x[s] @ K)) for s in range(t + 1)]
                h[t] = h[t] + sum(e[s] / sum(e) * x[s] @ V @ O for s in range(t + 1))
            if config.mlp:
                neurons = (norm(h[t]) @ block.mlp.W1).clamp(min=0) ** (1 + config.squared_relu)
                h[t] = h[t] + neurons @ block.mlp.W2
    return torch.stack([norm(v) @ model.unembed for v in h])


def watch(layer, site, value):
    return value


@as_shipped
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("vectors", [False, True])
def test_every_route_equals_the_literal_equations(config, vectors):
    model, x = model_and_input(config, vectors)

    def with_gradients(output):
        return output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))

    for at in (slice(None), torch.tensor([2, 7])):
        wanted = with_gradients(torch.stack([literally(model, each) for each in x])[:, at])
        routes = [model(x, at), model(x, at, watch)]
        for output in routes + ([] if config.standard else [shortcuts.forward(model, x, at)]):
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


@as_shipped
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


@as_shipped
def test_the_spread_of_the_initial_weights():
    model = fresh_run(Modexp(), init_scale=3, nearby=2, zero_init=False).model
    for weight in (model.unembed, model.blocks[1].attn.Q, model.blocks[1].mlp.W2):
        assert weight.var().item() == pytest.approx(3**2 / (3 * weight.shape[-2]), rel=0.1)
    assert model.embed.table.detach().std(0).round().tolist() == [0] * 24 + [1] * 72


@as_shipped
def test_nearby_starts_the_first_heads_local_everywhere():
    x = train.held_out(Modexp(), 32).x
    window = torch.ones(48, 48).tril().triu(-3)
    for nearby, low, high in [(0.0, 0, 0.25), (2.0, 0.25, 1)]:
        first = train.mean_attention(
            fresh_run(Modexp(), nearby=nearby, qk_norm=0, smear=False).model, x
        )[0]
        assert all(low < share < high for share in (first * window).sum(-1)[:, 24:].flatten())


def test_the_model_takes_lists_and_arrays_and_a_hook_that_returns_nothing():
    model, x = Transformer(CONFIGS[0]), torch.tensor([[0, 1, 2]])
    for same in (x.tolist(), x.numpy().astype("int32"), torch.eye(3).double()[x]):
        torch.testing.assert_close(model(same, hook=lambda *_: None), model(x))
    with pytest.raises(UserError, match=r"x\[None\]"):
        model(x[0])
    with pytest.raises(UserError, match="9 positions"):
        model([[0] * 10])


SCORES = "        scores = einsum("
EDITS = {
    "rotary": (SCORES, "        q, k = rotate(q), rotate(k)\n" + SCORES),
    "no softmax": ("(scores + self.mask[:T, :T]).softmax(-1)", "scores.tril() / T"),
    "gelu": ("F.relu(", "F.gelu("),
    "gate": (
        "* self.scale\n        pattern",
        "* (1 + self.O - self.O.detach()).mean()\n        pattern",
    ),
    "comment": ("# what each", "# WHAT each"),
}
ROTATE = """
def rotate(x):
    angle, (a, b) = torch.arange(x.shape[2])[:, None], x[..., :8].chunk(2, -1)
    turned = a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()
    return torch.cat([*turned, x[..., 8:]], -1)
"""


def edit_model(monkeypatch, old, new, *more):
    """Use a model.py in which some pieces of text have been replaced."""
    text, module = (ROOT / "model.py").read_text(), types.ModuleType("edited")
    for each, other in zip([old, *more[::2]], [new, *more[1::2]], strict=True):
        assert each in text
        text = text.replace(each, other)
    path = Path(tempfile.mkdtemp(dir=Path.cwd().parent), "model.py")
    path.write_text(text + ROTATE)
    monkeypatch.setitem(sys.modules, "edited", module)
    exec(compile(text + ROTATE, path, "exec"), vars(module))
    monkeypatch.setattr(train, "Transformer", module.Transformer)


@as_shipped
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_model_py_is_what_trains(edit, monkeypatch, capsys):
    """The gate leaves every output as it was, and changes only the gradients."""
    task, settings = Regression(examples=4), dict(steps=4, clip=0, init_scale=2)
    plain = flat(fit(task, out="plain", **settings).model.state_dict())
    edit_model(monkeypatch, *EDITS[edit])
    run = fit(task, out="edited", **settings)
    model = train.untrained(run.model.config)
    wanted = by_the_book(model, run, torch.optim.AdamW(model.parameters(), weight_decay=0))
    ours = flat(run.model.state_dict())
    assert (ours - wanted).norm() < 1e-3
    assert ((ours - plain).norm() < 1e-3) == (edit == "comment")
    assert capsys.readouterr().out.count("trained as written") == (edit != "comment")


@as_shipped
def test_the_shortcuts_know_the_model_that_they_match():
    """If this fails and the test of every route passes, put the new value in shortcuts.py."""
    assert source.fingerprint(Transformer, Config) == shortcuts.WRITTEN_FOR


@as_shipped
def test_the_shortcuts_end_with_the_update_that_a_hook_arrives_in(monkeypatch, capsys):
    taken, forward = [], shortcuts.forward
    monkeypatch.setattr(shortcuts, "forward", lambda *args: taken.append(1) or forward(*args))
    at_step(monkeypatch, 2, lambda run: run.model.blocks[1].register_forward_hook(lambda *_: None))
    tiny("--steps 8")
    assert (len(taken), capsys.readouterr().out.count("trained as written")) == (2, 1)


@as_shipped
@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: setattr(model, "__class__", type("Mine", (Transformer,), {"k": 1})),
        lambda model, patch: patch.setattr(type(model.blocks[0]), "forward", lambda *a: a[1]),
        lambda model, patch: patch.setattr("model.einsum", lambda *a: torch.einsum(*a)),
        lambda model, patch: setattr(model.blocks[0].attn, "forward", print),
        lambda model, patch: setattr(model, "norm", torch.nn.Dropout()),
        lambda model, patch: model.embed.position.mul_(2),
    ],
)
def test_a_subclass_or_a_patch_counts_as_an_edit(change, monkeypatch):
    model = Transformer(CONFIGS[0])
    assert shortcuts.unedited(model)
    change(model, monkeypatch)
    assert not shortcuts.unedited(model)


def test_a_fingerprint_ignores_only_what_cannot_change_a_number():
    def fingerprint(text):
        Path("code.py").write_text(text)
        exec(compile(text, "code.py", "exec"), names := {"__name__": "mine"})
        source.AS_IMPORTED["code.py"] = text
        return source.fingerprint(names["f"])

    plain = "RATE = 2\ndef g(x): return x * RATE\ndef f(a, b=1):\n    c = g(a)\n    return c - b\n"
    same = [
        ("    c =", '    """Doc."""\n\n    c ='),
        ("c", "total"),
        ("a,", "a: int,"),
        ("\n", " # !\n"),
    ]
    other = [("2", "3"), ("c - b", "b - c"), ("b=1", "b=2"), ("x * RATE", "x.detach() * RATE")]
    found = [fingerprint(plain.replace(*change)) == fingerprint(plain) for change in same + other]
    assert found == [True] * 4 + [False] * 4


@as_shipped
@pytest.mark.parametrize("part", ["model.py", "train.py"])
def test_an_edit_that_leaves_the_outputs_alone_is_a_warning(part, monkeypatch, capsys):
    tiny("--out a --save a.pt")
    if part == "model.py":
        edit_model(monkeypatch, "3 * shape[-2]", "6 * shape[-2]")
    else:
        monkeypatch.setattr(train.Recipe, "rate", lambda self, step: self.lr / 2)
    before, _ = files("a"), capsys.readouterr()
    tiny("--out a")
    printed = capsys.readouterr()
    assert re.search(f"code has changed.*{part}.*--overwrite.*--out", printed.err)
    assert "already finished" not in printed.out and files("a").keys() == before.keys()
    assert "has changed since" in refusal(tiny, "--out b --save a.pt")
    if part == "train.py":
        tiny("--out c --seed 1")
        assert len(grouped(Path("a"), Path("c"))) == 1


NEURONS, SMALL = "F.relu(x @ self.W1)", dict(width=16, layers=2, mixed_precision=False)
IN_MLP = "        self.layer, self.squared ="


@as_shipped
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_dropout_follows_the_seed_and_resumes_exactly(device, monkeypatch):
    edit_model(monkeypatch, NEURONS, "F.dropout(x @ self.W1, 0.5, self.training)")
    task, how = Regression(examples=4), dict(steps=6, device=device)
    fit(task, out="whole", **how)
    torch.manual_seed(99)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="saved at step 3"):
        at_step(patch, 3, lambda run: signal.raise_signal(signal.SIGTERM))
        fit(task, out="broken", **how)
    fit(task, out="broken", **how)
    assert_same_run("whole", "broken")


@as_shipped
def test_statistics_move_under_mixed_precision_and_a_gain_is_not_scaled(monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)
    norm = "        self.stats = nn.BatchNorm1d(config.mlp * D)\n" + IN_MLP
    edit_model(monkeypatch, IN_MLP, norm, NEURONS, "self.stats((x @ self.W1).mT).mT")
    task = Modexp(11, "3-3-2")
    assert (fresh_run(task, init_scale=3).model.blocks[0].mlp.stats.weight == 1).all()
    assert fit(task, width=16).model.blocks[0].mlp.stats.running_mean.abs().max() > 1e-3


@as_shipped
def test_a_model_of_linear_layers_with_ties_frozen_weights_and_a_cached_tensor(monkeypatch):
    edit_model(
        monkeypatch,
        *(
            "matrix(D, config.mlp * D), matrix(config.mlp * D, D)",
            "nn.Linear(D, 7), nn.Linear(7, D)",
        ),
        *(NEURONS, "F.relu(self.W1(x))", " @ self.W2\n", " @ self.W2.weight.T + self.W2.bias\n"),
        "self.unembed = matrix(config.d_model, config.d_out)",
        "self.out = nn.Parameter(self.embed.table.data.T)\n"
        "        self.blocks[0].attn.Q.requires_grad_(False)",
        *("return self.norm(h) @ self.unembed", "self.last = h\n        return h @ self.out"),
    )
    task = Modexp(11, "3-3-2")
    start = fresh_run(task, **SMALL).model
    assert torch.equal(probe.activations(start, [[1, 2]])[1, "resid"], start.embed([[1, 2]]))
    first = fit(task, out="a", **SMALL)
    first.model([[1, 2]])  # which leaves a tensor with a gradient on the model
    model = fit(task, init=first, out="b").model
    assert model.out.data_ptr() == model.embed.table.data_ptr() != first.model.out.data_ptr()
    assert torch.equal(model.blocks[0].attn.Q, start.blocks[0].attn.Q)
    with pytest.raises(UserError, match="unembed"):
        transfer.copying(model)
    edit_model(monkeypatch, "self.W2", "self.down")
    assert "--zero-init false" in refusal(tiny, SMALL_MODEXP)


@as_shipped
def test_an_analysis_names_a_hook_that_is_never_called(monkeypatch, capsys):
    edit_model(monkeypatch, 'hook(self.layer, "pattern", pattern[:, :, at])', "pattern[:, :, at]")
    tiny("--out a")
    assert capsys.readouterr().err.count("attention is not logged") == 1
    assert "parent_attention" not in log("a")[0]
    for name in ("attention", "induction", "look"):
        assert 'hook "pattern"' in refusal(probe.main, f"{name} a --size 10")
    with pytest.raises(UserError, match=r'"residual".*z, resid'):
        probe.activations(train.load("a")[0], [[0, 1]], ["residual"])


@as_shipped
@pytest.mark.parametrize("task", EVERY_TASK)
def test_a_mask_that_is_off_by_one_is_a_warning(task, monkeypatch, capsys):
    tiny(f"{task} --steps 0 --out a")
    assert capsys.readouterr().err == ""
    edit_model(monkeypatch, ".triu(1)", ".triu(2)")
    tiny(f"{task} --steps 0 --out b")
    assert "sees later tokens" in capsys.readouterr().err


@as_shipped
@pytest.mark.parametrize("edit", ["rotary", "comment"])
def test_a_figure_of_w_qk_says_when_it_is_not_the_scores(edit, monkeypatch, drawn):
    edit_model(monkeypatch, *EDITS[edit])
    tiny("--steps 0 --out a")
    probe.main("induction a --size 20"), transfer.main("circuits a")
    assert ["W_QK alone" in rows[0][1]["says"] for rows in drawn] == [edit == "rotary"] * 2
    assert [panel["says"][:6] for panel in drawn[0][0]] == ["1. No ", "2. No ", "3. No "]


@pytest.mark.parametrize("config", [Config(), Config("onehot"), Config(d_out=5, heads=3, mlp=1)])
def test_every_default_of_config_gives_a_model(config):
    assert Transformer(config)([[0, 1, 2]]).shape == (1, 3, config.d_out)


@as_shipped
@pytest.mark.parametrize("edit", ["rotary", "gelu", "comment"])
def test_an_edit_of_model_py_is_noticed_afterwards(edit, monkeypatch, capsys):
    words = "--task regression --examples 4 --steps 1 --save a.pt"
    tiny(f"{words} --out a")
    edit_model(monkeypatch, *EDITS[edit])
    train.load("a.pt")
    assert ("model.py now behaves otherwise" in capsys.readouterr().err) == (edit != "comment")
    if edit != "comment":
        assert re.search(
            "model.py now behaves.*--overwrite.*--out", refusal(tiny, f"{words} --out a")
        )
        assert "model.py has changed" in refusal(tiny, f"{words} --out b")
    tiny(f"{words} --out c --seed 1 --save c.pt")
    assert len(grouped(Path("a"), Path("c"))) == (1 if edit == "comment" else 2)


@as_shipped
def test_dropout_is_on_for_training_only(monkeypatch):
    edit_model(monkeypatch, "F.relu(x @ self.W1)", "F.dropout(x @ self.W1, 1.0, self.training)")
    run = fit(Regression(examples=4))
    start, test = train.untrained(run.model.config), train.held_out(run.task, 16)
    assert torch.equal(run.model.blocks[0].mlp.W1, start.blocks[0].mlp.W1)  # all were dropped
    loss = run.task.loss(start.eval()(test.x, test.at), test.y).mean()
    assert run.rows[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


# train.py: learning ------------------------------------------------------------------------------


def test_the_owners_commands():
    for words in ("--task markov --n 2 --save ckpt.pt", "--task markov --n 3 --init ckpt.pt"):
        result = shell("train.py", f"{words} --steps 3", PYTHONIOENCODING="cp1252")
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
        middle = U.mT @ muon.orthogonalise(g) @ Vh.mT
        torch.testing.assert_close(middle, torch.eye(8).expand_as(middle), rtol=0.35, atol=1e-4)


def by_the_book(model, run, optimizer, clip=math.inf):
    """The weights after a run's batches, from the loop of every tutorial, on model(x) itself."""
    for step, batch in enumerate(train.batches(replace(run, step=0))):
        optimizer.param_groups[0]["lr"] = run.recipe.rate(step)
        optimizer.zero_grad()
        losses = run.task.loss(model(batch.x)[:, batch.at], batch.y)
        (losses * batch.weights).sum(1).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return flat(model.state_dict())


@pytest.mark.parametrize(
    ("task", "size", "clip"),
    [(Markov(context=6), 8, 0), (Regression(examples=4), 3, 1e-7), (Modexp(11, "3-3-2"), 3, 0)],
)
def test_the_loop_against_the_one_in_every_tutorial(task, size, clip, monkeypatch):
    """In one slice or three. A tiny --clip shrinks Adam's steps, since they meet its epsilon."""
    monkeypatch.setattr(machine, "slice_size", lambda model, x: size)
    plain = dict(optimizer="adamw", schedule="cosine", weight_average=0, mixed_precision=False)
    run = fit(task, steps=4, weight_decay=3, clip=clip, **plain)
    model = train.load(run.path / "snapshots/step-0000000.pt")[0]
    start = flat(model.state_dict())
    wanted = by_the_book(
        model, run, torch.optim.AdamW(model.parameters(), weight_decay=3), clip or math.inf
    )
    assert (flat(run.model.state_dict()) - wanted).norm() < 0.01 * (wanted - start).norm()


def test_muon_against_its_definition():
    """Two steps, on two weights that share a stack and one that is wider than it is tall."""
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(2, 8, 4), (2, 8, 4), (4, 16)]]
    wanted, averages = [w.detach().clone() for w in ours], [0, 0, 0]
    optimizer = muon.Together([muon.Muon(ours, weight_decay=0.5)])
    for _ in range(2):
        for i, (weight, gain) in enumerate(zip(ours, [1, 1, 2], strict=True)):
            weight.grad = torch.randn(weight.shape)
            averages[i] = 0.92 * averages[i] + 0.08 * weight.grad
            direction = muon.orthogonalise(0.92 * averages[i] + 0.08 * weight.grad)
            wanted[i] = (1 - 0.4 * 0.5) * wanted[i] - 0.4 * gain * direction
        optimizer.step(lr=0.1)
    torch.testing.assert_close([w.detach() for w in ours], wanted, rtol=0, atol=1e-4)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest():
    run = fresh_run(Modexp())
    ours, adamw = (set(o.param_groups[0]["params"]) for o in train.make_optimizers(run))
    assert adamw == {*run.model.embed.parameters(), run.model.unembed}
    assert ours == set(run.model.parameters()) - adamw


def test_normuon_moves_every_neuron_equally_far():
    torch.manual_seed(0)
    gradient, steps = torch.randn(4, 16) * torch.arange(1, 17), []
    for even in (False, True):
        weight = torch.nn.Parameter(torch.zeros(4, 16))
        weight.grad = gradient.clone()
        muon.Together([muon.Muon([weight], 0, even)]).step(lr=0.1)
        steps.append(weight.detach())
    plain, even = steps
    wanted = plain / plain.norm(dim=0) * plain.norm() / 4  # 16 equal columns
    torch.testing.assert_close(even, wanted, rtol=0, atol=1e-4)
    assert plain.norm(dim=0).max() > 3 * plain.norm(dim=0).min()
    assert train.make_optimizers(fresh_run(Modexp()))[0].even
    assert not train.make_optimizers(fresh_run(Modexp(), optimizer="muon"))[0].even


def test_zero_init_makes_every_block_pass_the_stream_on():
    x = train.held_out(Modexp(), 2).x
    for zero in (True, False):
        model = fresh_run(Modexp(), zero_init=zero).model
        assert torch.equal(probe.activations(model, x)[2, "resid"], model.embed(x)) == zero


def test_the_model_is_the_average_of_the_weights_that_train():
    task, settings = Regression(examples=4), dict(steps=4, eval_every=1)
    raw = [flat(each.model.state_dict()) for each in transfer.snapshots(fit(task, **settings))]
    run = fit(task, weight_average=0.6, **settings)
    wanted = 0.6 * (0.6 * (raw[1] + raw[2]) / 2 + 0.4 * raw[3]) + 0.4 * raw[4]
    for found in (run.model.state_dict(), weights(run.path)):
        torch.testing.assert_close(flat(found), wanted)
    assert run.rows[-1]["loss"] == train.evaluate(run.model, task, train.held_out(task, 16))["loss"]


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_for_training_on_hardware_that_has_it(native, monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: native)
    task, settings = Modexp(11, "3-3-2"), dict(width=16, steps=3)
    exact, mixed = (fit(task, mixed_precision=on, **settings) for on in (False, True))
    assert exact.rows[0]["loss"] == mixed.rows[0]["loss"]
    start, a, b = (
        flat(run.model.state_dict()) for run in (fresh_run(task, width=16), exact, mixed)
    )
    assert b.dtype == torch.float32
    assert torch.equal(a, b) != native
    assert (a - b).norm() < 0.3 * (a - start).norm()


def test_a_run_stops_at_its_goal_whatever_the_test_split_says(capsys):
    def sample(self, rng, batch_size, split="train"):
        batch = Relay.sample(self, rng, batch_size)
        return replace(batch, y=batch.y * 0 + (split == "test"))

    task = type("Mine", (Relay,), dict(sample=sample))()
    goal = dict(steps=100, eval_every=1, train_goal="accuracy=0.99")
    run = fit(task, stop_at_goal=True, out="a", save="a.pt", **goal)
    assert [row["train_accuracy"] > 0.99 for row in run.rows][-4:] == [False, True, True, True]
    assert (run.step < 100, run.rows[-1]["accuracy"] < 0.01) == (True, True)
    assert fit(task, stop_at_goal=True, out="a", resume=False, **goal).step == run.step
    assert train.read("a.pt").finished and logs.group([Path("a")])[0].finished
    assert list(transfer.snapshots(run))[-1].step == run.step
    assert fit(task, out="b", **goal | dict(steps=run.step + 2)).step == run.step + 2
    assert "ended short" not in capsys.readouterr().out
    assert [fresh_run(Modexp(), **s).recipe.stop_at_goal for s in ({}, {"steps": 9})] == [1, 0]


def test_a_fine_tune_knows_its_sources_settings():
    fit(Markov(n=3), init=fit(Markov(parents="free"), lr=0.07), out="b")
    origin = train.read("b").origin
    assert (origin["n"], origin["parents"], origin["lr"]) == (2, "free", 0.07)


def test_a_goal_for_a_loss_is_met_from_above():
    runs = [fit(Markov(), train_goal=f"loss={level}", out=f"{level}") for level in (0.01, 100)]
    assert [run.reached for run in runs] == [0, 2]


def test_a_run_that_ends_short_prints_a_command_that_goes_on(capsys):
    tiny(f"{SMALL_MODEXP} --save a.pt", "--out", "my run")
    printed = re.search(r"short: zero_shot.*\n +python train.py (.*)", capsys.readouterr().out)
    train.main(f"{printed[1]} --steps 2")
    assert log("my run-more")[0]["loss"] == log("my run")[-1]["loss"]
    assert train.read("my run-more").recipe.seed == 1


def test_the_hold_schedule():
    recipe = train.Recipe(steps=1000, lr=2, schedule="hold")
    rates = [recipe.rate(step) for step in (0, 24, 49, 800, 900, 999)]
    assert rates == pytest.approx([0.04, 1, 2, 2, 1, 0.01])


def test_labels_are_the_true_row_or_a_draw_from_it():
    soft, sampled = (
        next(train.batches(fresh_run(Markov(), labels=x))) for x in ("soft", "sampled")
    )
    assert (soft.y.shape, sampled.y.shape) == ((64, 1, 3), (64, 1))
    assert soft.y.gather(2, sampled.y[..., None]).mean() > 0.7


def test_a_log_row_against_a_count_by_hand(monkeypatch):
    task = Modexp(11, "1-1-2")
    batch = train.held_out(task, 4)
    right = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 1], [0, 1, 0, 0]])
    output = 9 * torch.eye(11)[(batch.y + 1 - right) % 11]
    monkeypatch.setattr(train, "predict", lambda *_: output)
    row = train.evaluate(None, task, batch)
    assert row["accuracy_by_shot"] == [0, 0.5, 0.25, 0.75]
    assert (row["zero_shot"], row["last_shot"]) == (0.25, 0.75)
    assert row["accuracy"] == pytest.approx((0 + 0.5 + 0.5) / 3)
    assert train.baselines(task, batch)["chance_loss"] == pytest.approx(math.log(11))


def test_snapshots_crowd_the_start_and_are_few():
    for steps in (12_000, 390_625):
        run = fresh_run(Markov(), steps=steps)
        kept = [step for step in range(12_001) if replace(run, step=step).snapshot_due]
        assert 15 <= len(kept) <= 35
    assert sum(0 < step < steps / 40 for step in kept) >= 10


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
    shared = set("format model config step origin reached witness code defaults".split())
    assert set(data) == {*shared, "log"}
    assert set(torch.load("a/ckpt.pt", weights_only=True)) == {*shared, "resume"}
    for start in ("a.pt", "a"):
        tiny(f"{task} --init {start} --seed 5 --out from-{start}")
        assert log(f"from-{start}")[0] == log("a")[-1] | {"step": 0, "sequences": 0}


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
    data[data.index(train.load(path)[0].unembed.detach().numpy().tobytes())] ^= 1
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
    folder.save(fresh_run(Markov()), Path("bad.pt"))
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
    with folder.locked(Path("run")):
        assert "in use" in refusal(tiny, "--out run")


def stopped_at(monkeypatch, step, flags, number=signal.SIGTERM):
    with monkeypatch.context() as patch:
        at_step(patch, step, lambda run: signal.raise_signal(number))
        assert f"step {step}: add --resume" in refusal(tiny, flags)


@posix
def test_the_folder_is_locked_before_it_is_read(monkeypatch):
    messages, reopen = [], folder.reopen

    def second_start(*args):
        monkeypatch.setattr(folder, "reopen", reopen)
        messages.append(refusal(tiny, "--out a --seed 1"))
        return reopen(*args)

    monkeypatch.setattr(folder, "reopen", second_start)
    tiny("--out a")
    assert "in use" in messages[0] and train.read("a").recipe.seed == 0


@pytest.mark.parametrize("again", ["--overwrite --resume", "--resume"])
def test_a_stopped_overwrite_goes_on_and_the_old_run_is_kept(again, monkeypatch, capsys):
    tiny("--out a --save a.pt"), tiny("--out old"), tiny("--out new --lr 0.1")
    stopped_at(monkeypatch, 3, "--out a --save a.pt --lr 0.1 --overwrite")
    assert ".previous" in capsys.readouterr().out
    tiny(f"--out a --save a.pt --lr 0.1 {again}")
    assert "Starting at step 3" in capsys.readouterr().out
    assert_same_run("a", "new"), assert_same_run("a/.previous", "old")
    assert train.read("a.pt").recipe.lr == 0.1
    tiny("--out a --lr 0.1 --overwrite --resume")  # a finished run starts afresh
    assert "Starting at step 0" in capsys.readouterr().out
    assert_same_run("a/.previous", "new")


def test_fit_overwrites_even_a_stopped_run(monkeypatch, capsys):
    stopped_at(monkeypatch, 2, "--steps 3 --eval-every 250 --out a")
    capsys.readouterr(), fit(Markov(), steps=3, out="a", overwrite=True)
    assert "Starting at step 0" in capsys.readouterr().out


def test_overwrites_that_fail_at_once_leave_the_old_run(monkeypatch):
    tiny("--out a"), tiny("--out old")
    at_step(monkeypatch, 1, lambda run: torch.empty(2**60, dtype=torch.uint8))
    for size in (9, 10):
        assert "out of memory" in refusal(tiny, f"--out a --overwrite --batch-size {size}")
        assert_same_run("a/.previous", "old")


def test_a_kill_at_any_moment_of_an_overwrite_leaves_a_run(monkeypatch):
    tiny("--steps 1 --out start --lr 0.5")
    tiny("--steps 1 --out start --overwrite --save start.pt")
    names = {path.name for path in files("start/.previous")}
    for moment in itertools.count():
        out, calls = str(moment), itertools.count()
        shutil.copytree("start", out), shutil.copy("start.pt", f"{out}.pt")
        words = f"--steps 1 --lr 0.1 --out {out} --save {out}.pt --overwrite"

        def dying(function, calls=calls, moment=moment):
            return lambda *a, **k: (
                sys.exit("killed") if next(calls) == moment else function(*a, **k)
            )

        with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
            for name in ("replace", "renames"):
                patch.setattr(os, name, dying(getattr(os, name)))
            patch.setattr(folder, "remove", dying(folder.remove))
            tiny(words)
            break
        kept = [path.parent for path in Path(out).rglob("ckpt.pt")]
        assert 3e-3 in [train.read(path).recipe.lr for path in kept]
        if train.read(kept[0]).step == 0 or train.read(kept[0]).recipe.lr != 0.1:
            tiny(f"{words} --resume")
            assert_same_run(f"{out}/.previous", "start")
            assert {path.name for path in files(f"{out}/.previous")} == names
    assert moment > 15


@posix
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP"])
def test_a_schedulers_warning_saves(name, monkeypatch, request):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, before))
    stopped_at(monkeypatch, 3, "--out a", number)
    assert train.read("a").step == 3


def test_a_run_keeps_a_default_that_has_changed_but_not_a_flag_left_out(monkeypatch, capsys):
    tiny("--out whole"), tiny("--out flag --lr 3e-3")
    stopped_at(monkeypatch, 3, "--out a")
    preset = Markov.preset
    monkeypatch.setattr(Markov, "preset", lambda *args: preset(*args) | dict(lr=0.5, heads=3))
    for other in ("--lr 0.5", "--preset paper", "--n 3"):
        assert "holds another run" in refusal(tiny, f"--out a --resume {other}")
    assert "lr is 0.003 there" in refusal(tiny, "--out flag --heads 2")
    for _ in range(2):
        tiny("--out a --resume")
        printed = capsys.readouterr()
        assert "begun under: heads=2, lr=0.003" in printed.out and not printed.err
    assert_same_run("a", "whole")


def test_a_run_keeps_a_default_of_its_task():
    def task(default):
        return dataclasses.make_dataclass("Mine", [("vocab", int, default)], bases=(Relay,))

    fit(task(4)(), out="a")
    assert fit(task(5)(), out="a").task.vocab == 4
    with pytest.raises(UserError, match="vocab is 4 there"):
        fit(task(5)(vocab=5), out="a")


# train.py: stopping and resuming -----------------------------------------------------------------


def at_step(monkeypatch, step, action):
    """Call action(run) during the update that completes `step`."""
    zero_grad = muon.Together.zero_grad  # a patch of train.py itself would count as an edit

    def watched(optimizer):
        if optimizer.run.step + 1 == step:
            action(optimizer.run)
        zero_grad(optimizer)

    monkeypatch.setattr(muon.Together, "zero_grad", watched)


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
    folder.write(Path("file"), b"new")
    assert files() == {Path("file"): b"new"}


def test_saves_are_also_periodic_in_time(monkeypatch):
    monkeypatch.setattr(keeper, "SAVE_EVERY", -1)
    at_step(monkeypatch, 4, lambda run: sys.exit("power cut"))
    refusal(tiny, "--steps 1000 --eval-every 1000 --out run")
    assert train.read("run").step == 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_divergence_keeps_the_last_good_checkpoint(poison, monkeypatch):
    at_step(monkeypatch, 3, lambda run: run.model.unembed.data.fill_(poison))
    assert "diverged by step 3" in refusal(tiny, "--steps 100 --out run")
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
        ("--train-goal high", "accuracy=0.9"),
        ("--train-goal accuracy=nan", "accuracy=0.9"),
        ("--answers some", "last or all"),
        ("--pool 1e9", "65,536"),
        ("--train-goal zero_shot=1", "loss, accuracy, kl"),
        ("--stop-at-goal", "--train-goal"),
        ("--smear", "--arch standard"),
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
    assert text.count("\n") <= 64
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


def one_update(run, optimizers, batch):
    """train.train's own loop on one batch, with nothing evaluated or saved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "batches", lambda run: [batch])
        patch.setattr(train, "make_optimizers", lambda run: optimizers)
        patch.setattr(train, "Exam", lambda *_: None)
        patch.setattr(keeper, "keeping", lambda *_: contextlib.nullcontext(lambda: None))
        patch.setattr(shortcuts, "unedited", lambda model: True)  # asked once, and on the CPU
        train.train(run, None)


@pytest.mark.parametrize("task", [Markov(), Regression(), Modexp()])
def test_an_update_stays_on_the_device(task):
    """The meta device has no values, so waiting for one raises. Stray CPU tensors are listed."""
    run = fresh_run(task)
    run.model.to("meta")
    batch, strays = next(train.batches(run)), []
    optimizers = train.make_optimizers(run)[:1]  # torch's fused AdamW does not run on meta

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            strays.extend(function for x in tensors if x.is_cpu and x.ndim > 0)
            return function(*args, **kwargs or {})

    with Spy():
        one_update(run, optimizers, batch)
    assert strays == []
    assert run.model.unembed.grad.is_meta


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
@pytest.mark.parametrize("size", [8, 4])
def test_cuda_training_follows_the_cpu(task, extra, size, monkeypatch):
    monkeypatch.setattr(machine, "slice_size", lambda model, x: size)  # one slice, or two
    tiny(f"{task} --out cpu")
    tiny(f"{task} --out gpu --device cuda {extra}")
    start, cpu, gpu = (flat(weights(p)) for p in ("cpu/snapshots/step-0000000.pt", "cpu", "gpu"))
    assert (gpu - cpu).norm() < 0.3 * (cpu - start).norm()  # a model that stood still scores 1
    tiny(f"{task} --out gpu")  # the CPU takes the GPU's run for its own, and not for an edit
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
        one_update(run, optimizers, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(run.model.unembed, before)


@posix
@pytest.mark.slow
@pytest.mark.parametrize("task", ["--n 3 --clip 0.01 --context 300 --freeze *.V", SMALL_MODEXP])
def test_two_processes_end_where_one_does(task):
    """The long context makes each process cut its share into slices."""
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


# train.py: from Python, and with a task of one's own ---------------------------------------------


@dataclass
class Relay(Task):
    """Repeat the first of six tokens, once in each of three blocks."""

    vocab: int = 4

    @property
    def shape(self):
        return self.vocab, self.vocab, 6

    def sample(self, rng, batch_size, split="train"):
        x = torch.tensor(rng.integers(self.vocab, size=(batch_size, 6)))
        latents = dict(first=x[:, 0], second=x[:, 1], block=np.tile([0, 1, 2], (batch_size, 1)))
        return Batch(x, x[:, [0, 0, 0]], torch.tensor([1, 3, 5]), torch.ones(3) / 3, latents)

    def counterfactual(self, latents):
        return latents["first"]


def slipped(change, **methods):
    """A Relay whose batches have some fields changed, and which has some other methods."""

    def sample(self, rng, batch_size, split="train"):
        batch = Relay.sample(self, rng, batch_size)
        return replace(batch, **change(batch))

    return type("Mine", (Relay,), dict(sample=sample) | methods)()


def squared(self, output, target):
    return (output - target).square().sum(-1)


SLIPS = {
    "real answers": (lambda b: dict(y=b.y[..., None] + 0.5), {}, "its own `loss`"),
    "flat y": (lambda b: dict(y=b.y[:, 0]), {}, r"y has shape \(60,\), but should begin \(60, 3\)"),
    "large token": (lambda b: dict(x=b.x + 1), {}, "x runs from 1 to 4, but should lie in 0 to 3"),
    "float tokens": (lambda b: dict(x=b.x.float()), {}, "integer tokens"),
    "long x": (lambda b: dict(x=b.x.repeat(1, 2)), {}, "at most the 6 positions"),
    "far at": (lambda b: dict(at=b.at + 1), {}, "at runs from 2 to 6"),
    "ignored label": (lambda b: dict(y=b.y - 100), {}, "y runs from -100"),
    "few weights": (lambda b: dict(weights=[1]), {}, r"weights has shape \(1,\)"),
    "no weight": (lambda b: dict(weights=[0, 0, 0]), {}, "be shares"),
    "few rows": (lambda b: dict(x=b.x[:8], y=b.y[:8]), {}, "batch_size = 60"),
    "nan": (lambda b: dict(y=b.y[..., None] / 0), dict(loss=squared), "be finite"),
    "mean loss": (lambda b: {}, dict(loss=lambda s, o, t: o.mean()), r"loss gives.*\(60, 3\)"),
    "no gradient": (lambda b: {}, dict(loss=lambda s, o, t: o.argmax(-1) - t), "no gradient"),
    "broadcast": (
        lambda b: dict(y=b.y[:, :1] + 0.5, at=[5], weights=[1]),
        dict(loss=squared, shape=(4, 1, 6)),
        r"loss gives.*\(60, 60\).*y has shape \(60, 1\)",
    ),
    "mean metric": (lambda b: {}, dict(metrics=lambda s, o, b: {"m": o.mean()}), "metrics"),
    "flat ideal": (lambda b: {}, dict(ideal=lambda s, b: b.y), r"ideal gives.*\(60, 3, 4\)"),
    "short graph": (lambda b: {}, dict(graph=lambda s: np.zeros((1, 5))), "graph has shape"),
    "no property": (lambda b: {}, dict(shape=lambda s: (4, 4, 6)), "@property"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_a_task_is_explained_before_any_folder_is_made(slip):
    change, methods, advice = SLIPS[slip]
    with pytest.raises(UserError, match=advice):
        fit(slipped(change, **methods))
    assert os.listdir() == []


def test_harmless_slips_give_the_clean_result():
    def sloppy(b):
        return dict(x=b.x.numpy().astype("int32"), y=b.y.int(), at=[1, 3, -1], weights=np.ones(3))

    fit(slipped(sloppy), out="a"), fit(Relay(), out="b")
    assert_same_run("a", "b")
    vectors = slipped(lambda b: dict(x=np.eye(4)[b.x], y=b.y[:, 0], at=5, weights=1))
    batch = train.held_out(vectors, 7)
    assert (batch.x.dtype, batch.y.shape, batch.latents["first"].shape) == (
        torch.float32,
        (7, 1),
        (7, 1),
    )


def test_warnings_of_a_copied_answer_and_of_stray_randomness(capsys):
    fit(Relay(), out="a")
    assert capsys.readouterr().err == ""
    fit(slipped(lambda b: dict(at=[0, 3, 5])), out="b")
    assert "the answer at [0] is the input there" in capsys.readouterr().err
    stray = slipped(lambda b: dict(y=np.random.randint(4, size=b.y.shape)))
    fit(stray, out="c"), fit(stray, out="c"), train.load("c")
    assert set(re.findall("ignores its seed|otherwise", capsys.readouterr().err)) == {
        "ignores its seed"
    }


def test_rows_that_come_class_by_class_are_mixed():
    task = slipped(lambda b: vars(b.take(b.x[:, 0].argsort()[:-1])))  # and one is missing
    for batch in itertools.islice(train.batches(fresh_run(task)), 3):
        assert (len(batch.x), len(batch.y.unique())) == (64, 4)
        assert torch.equal(batch.x[:, 0], batch.y[:, 0])
    assert len(train.held_out(task, 1).x) == 1
    test = train.held_out(task, 200)
    assert set(test.latents["first"][160:, 0]) == {0, 1, 2, 3}
    assert (test.latents["first"] == test.y.numpy()).all()


def test_fields_work_as_declared():
    @dataclass
    class Mine(Relay):
        sizes: tuple = (1, 2)
        limit: int | None = None
        noise: "float" = 0
        K: int = flag(2, "a capital")

    tiny("--task mine --steps 0 --noise 0.5 --K 3 --out a")
    tiny("--task mine --steps 0 --limit 7 --out b")
    assert (train.load("a")[1], train.load("b")[1]) == (Mine(noise=0.5, K=3), Mine(limit=7))
    assert (Mine().sizes, Mine().limit, Mine(noise=0.5).noise) == ((1, 2), None, 0.5)
    assert fit(Mine(sizes=(3,)), init="a").task.sizes == (3,)
    with pytest.raises(UserError, match=r"Mine\.sizes cannot be stored"):
        fit(Mine(sizes=(np.float64(1),)))


def test_a_forgotten_dataclass_and_a_field_that_is_taken():
    class Bare(Relay):
        letters: int = flag(3, "")

    @dataclass
    class Walk(Relay):
        steps: int = 3

    assert "@dataclass" in refusal(tiny, "--task bare")
    assert "--steps is taken: rename" in refusal(tiny, "--task walk")
    with pytest.raises(UserError, match="--steps is taken: rename"):
        fit(Walk())


def test_an_edited_task_is_noticed_at_any_step_and_on_loading(monkeypatch, capsys):
    task = slipped(lambda b: {})
    at_step(monkeypatch, 3, lambda run: signal.raise_signal(signal.SIGINT))
    with pytest.raises(UserError, match="saved at step 3"):
        fit(task, steps=9, out="a")
    with pytest.raises(UserError, match=r"the task Mine now behaves otherwise.*--overwrite"):
        fit(slipped(lambda b: dict(y=b.x[:, [2, 2, 2]])), steps=9, out="a")
    train.load("a")
    assert "warning: the task Mine now behaves" in capsys.readouterr().err
    assert fit(slipped(lambda b: {}), steps=9, out="a").step == 9  # defined anew, but the same
    assert capsys.readouterr().err == ""
    fit(slipped(lambda b: {}, metrics=lambda self, o, b: {"new": o.sum(-1)}), steps=9, out="a")
    assert (
        "warning: the code has changed since a was trained, in the task" in capsys.readouterr().err
    )


def test_a_folder_with_no_witness_is_evaluated_again(monkeypatch):
    tiny("--task regression --examples 4 --steps 1 --out a")
    edited(lambda data: data.pop("witness"))("a/ckpt.pt")
    monkeypatch.setattr(Regression, "loss", lambda *a: 1.0001 * squared(*a))  # as rounding might
    tiny("--task regression --examples 4 --steps 1 --out a")
    monkeypatch.setattr(Regression, "loss", lambda *a: 1.05 * squared(*a))
    assert "--overwrite" in refusal(tiny, "--task regression --examples 4 --steps 1 --out a")


def test_overwrite_removes_only_the_runs_own_files():
    tiny("--steps 3 --out a --save a.pt"), tiny("--steps 0 --seed 1 --out b --save b.pt")
    for name in ("a/notes.txt", "a/snapshots/best.pt"):
        Path(name).write_text("mine")
    before = files()
    for words, advice in [
        ("--init a", "--init source"),
        ("--init a/snapshots/step-0000001.pt", "--init source"),
        ("--init a.pt --save a.pt", "--init source"),
        ("--save b.pt", "another model"),
        ("--freeze typo", "typo"),
    ]:
        assert advice in refusal(tiny, f"--out a --overwrite {words}")
    with folder.locked(Path("a")):
        assert "in use" in refusal(tiny, "--out a --overwrite")
    assert files() == before
    tiny("--n 3 --steps 1 --out a --save a.pt --overwrite")
    assert (train.load("a.pt")[1].n, [row["step"] for row in log("a")]) == (3, [0, 1])
    assert sorted(os.listdir("a/snapshots")) == ["best.pt", "step-0000000.pt", "step-0000001.pt"]
    assert Path("a/notes.txt").read_text() == "mine"


def test_the_training_loss_shows_memorising():
    class Few(Relay):
        def sample(self, rng, batch_size, split="train"):
            pool = super().sample(np.random.default_rng(len(split)), 4)
            pool.y = pool.x[:, [2, 4, 4]].flip(0)
            return pool.take(rng.integers(4, size=batch_size))

    run = fit(Few(), steps=40, lr=1e-2, width=16)
    assert run.rows[-1]["train_loss"] < 0.5 < 1 < run.rows[-1]["loss"]
    assert "train loss" in [panel["ylabel"] for panel in plots.curves({"a": [run.rows]})]


def test_fit_takes_objects_and_leaves_the_caller_as_it_was(monkeypatch):
    torch.manual_seed(5)
    state, tiny_floats = torch.get_rng_state(), torch.full((2**17,), 1e-30)
    torch.set_num_threads(2)
    assert (tiny_floats * 1e-10).all()  # this starts the worker threads
    flushed = []
    at_step(monkeypatch, 1, lambda run: flushed.append(not (tiny_floats * 1e-10).any()))
    with torch.no_grad():
        source = fit(Markov(context=6), threads=3, freeze="unembed")
        before = copy.deepcopy(source.model.state_dict())
        tuned = fit(Markov(n=3, context=6), init=source)
        train.load(tuned.path)
        assert not torch.is_grad_enabled()
    assert (flushed, torch.get_num_threads()) == ([True, True], 2)
    assert (tiny_floats * 1e-10).all()
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(source.model.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(tuned.model.unembed, before["unembed"])
    assert [row["step"] for row in tuned.rows] == [0, 2]
    for bad, advice in [(dict(stpes=3), "no --stpes"), (dict(preset="slow"), "quick or paper")]:
        with pytest.raises(UserError, match=advice):
            fit(Markov(), **bad)


def test_init_and_compare_from_one_class_to_another():
    how = dict(steps=1, eval_size=16, batch_size=8, device="cpu")
    done = transfer.compare(Markov(context=6), Relay(vocab=3), seeds=[4, 4], **how)
    [source], [scratch], [tuned] = done.values()
    assert source.model.config == scratch.model.config == tuned.model.config
    assert (scratch.task, scratch.source, scratch.recipe.seed) == (Relay(vocab=3), "", 4)
    assert tuned.source == folder.fingerprint(source.model)
    tiny("--task relay --vocab 3 --steps 0 --out b", "--init", source.path)
    assert log("b")[0]["loss"] == tuned.rows[0]["loss"]


def test_a_task_in_a_file_of_ones_own_and_a_reload(monkeypatch):
    text = "from tasks import Markov\nclass Own(Markov):\n    pass"
    Path("own_tasks.py").write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    train.main(f"--task own --import own_tasks.py {TINY} --steps 0 --out a")
    del sys.modules["own_tasks"], tasks.TASKS["own"]
    assert "--import" in refusal(probe.main, "shots a")
    exec((ROOT / "tasks.py").read_text(), again := dict(__name__="tasks"))  # as a reload does
    tiny("--steps 0 --out b")
    assert type(train.load("b")[1]) is again["Markov"]


def test_list_flags_count_every_time_that_they_are_given(drawn):
    tiny(f"{SMALL_MODEXP} --steps 0 --freeze unembed --freeze embed.* --out a")
    assert train.read("a").recipe.freeze == "unembed,embed.*"
    probe.main("shots a --size 50 --where a=2 --where block=2")
    assert "a=2,block=2" in drawn[0][0][0]["series"]
    stage = transfer._read_stage("n=3", "--freeze unembed --compile --freeze=*.Q --lr 1".split())
    assert stage.settings == dict(freeze="unembed,*.Q", lr=1, compile=True, preset="quick")


def test_memory_follows_what_was_asked_for():
    assert checks.batches_at_once(Regression(d=256, examples=1000), 2) * 2 * 2001 * 256 < 2**24
    assert [checks.batches_at_once(task, 64) for task in (Markov(), Modexp(593))] == [64, 64]
    many_heads = Transformer(Config("standard", 3, 3, 100, layers=1, heads=64, width=64))
    assert machine.slice_size(many_heads, torch.zeros(64, 100)) * 64 * 100**2 < 2**21
    assert "limit" in refusal(tiny, "--arch standard --context 2000 --heads 128 --width 128")
    assert "out of memory" in refusal(
        flags.script(lambda _: torch.empty(2**60, dtype=torch.uint8)), []
    )
    assert "out of memory" in refusal(flags.script(lambda _: np.empty(2**60, dtype=np.uint8)), [])


def test_too_many_activations_are_refused_at_the_first_slice():
    model, calls = fresh_run(Modexp()).model, []
    model.embed.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(UserError, match="--size"):
        probe.activations(model, torch.zeros(1, 48, dtype=torch.long).expand(100_000, 48))
    assert calls == [1]


def test_a_long_log_is_saved_in_proportion(monkeypatch):
    written = []
    monkeypatch.setattr(folder, "save", lambda *_, **__: None)
    monkeypatch.setattr(folder, "write_copies", lambda run, *_: written.append(run.log.count("\n")))
    run = fresh_run(Relay(), steps=60, eval_every=1, eval_size=1, batch_size=1, width=4, layers=1)
    run.step, run.log = 20, "{}\n" * 100_000
    train.train(run, Path("a"))
    assert len(written) < 12
    assert written[-1] == 100_040


def test_ctrl_c_acts_at_once_before_the_first_update(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # `pytest &` ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(train, "evaluate", lambda *_: signal.raise_signal(signal.SIGINT))
    assert refusal(tiny, "--out a") == "interrupted"


def test_slips_in_python(tmp_path, monkeypatch):
    for bad in (Markov, "markov"):
        with pytest.raises(UserError, match="is no task"):
            fit(bad)
    with pytest.raises(UserError, match=r"range\(3\)"):
        transfer.compare(Markov(), Markov(n=3), seeds=3)
    model = fresh_run(Markov(), seed=7).model
    assert torch.equal(fit(Markov(), init=model, steps=0).model.unembed, model.unembed)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    rows = [[plots.matrix("a", [[1]], "A")]]
    plots.save(rows, "~/a.png")
    assert Path("home/a.json").exists()
    before = files(run := fit(Markov(), out="a").path)
    with pytest.raises(UserError, match=r"config\.json"):
        plots.save(rows, run / "config.png")
    assert files(run) == before


def test_a_goal_that_is_lost_again_gets_advice_that_names_the_import(monkeypatch, capsys):
    Path("lost_tasks.py").write_text("from tasks import Markov\nclass Own(Markov):\n    pass")
    monkeypatch.setattr(sys, "path", list(sys.path))
    at_step(monkeypatch, 6, lambda run: run.model.unembed.data.mul_(100))
    tiny("--task own --import lost_tasks.py --train-goal loss=2 --out a")
    assert train.read("a").reached == 3
    assert re.search(r"ended short.*--import \S*lost_tasks.py", capsys.readouterr().out, re.S)


def test_torchs_newer_setting_of_precision_is_left_as_it_was():
    if not hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        pytest.skip("this torch has only the older setting")
    with machine.full_precision():  # which puts things back for the other tests
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        train.load(fit(Markov()).path)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_torch_without_distributed(monkeypatch):
    monkeypatch.setattr(machine, "dist", types.SimpleNamespace(is_available=lambda: False))
    assert fit(Markov()).step == 2


@pytest.mark.parametrize(
    "text",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.",
        "MPS backend out of memory (MPS allocated: 9 GB)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_out_of_memory_in_other_words(text):
    def main(argv):
        raise RuntimeError(text)

    assert "error: out of memory" in refusal(flags.script(main), [])


def test_commands_as_windows_and_macos_pass_them(drawn):
    tiny("--out runs/a --freeze '*.Q'"), tiny("--out runs/b --freeze *.Q --seed 1")
    Path("runs/a/snapshots/._step-0000000.pt").write_text("resource fork")
    for main, words in [(plots.main, []), (transfer.main, ["drift"]), (probe.main, ["attention"])]:
        main([*words, "runs/*"])
    assert [len(seeds) for seeds in drawn[0][0][0]["series"].values()] == [2]
    words = []
    flags.script(words.extend)(r"""--out runs\a\new 'x\y z' my\ run""")
    assert words == ["--out", r"runs\a\new", r"x\y z", "my run"]


def test_long_names_are_short_and_unique():
    names = {folder.default_name(Markov(), {"a" * 300: i}, "quick").name for i in range(2)}
    assert len(names) == 2 and max(map(len, names)) < 100
    stages = [transfer.Stage(Markov(n=n), name=str(n) * 150) for n in (2, 3)]
    done = transfer.compare(*stages, [0], steps=0, eval_size=4)
    assert len({run.path for [run] in done.values()}) == 3


def test_a_short_run_draws_no_more_slow_sequences_than_it_needs():
    assert checks.batches_at_once(Markov(n=9, vocab=2), 64, steps=1) == 1


def test_the_owners_init_in_a_fresh_clone():
    message = refusal(train.main, "--task markov --n 3 --init ckpt.pt")
    assert "python train.py --task markov --n 2 --save ckpt.pt" in message
    assert "pretrained/markov-n2.pt" in message


# transfer.py -------------------------------------------------------------------------------------


def test_updates_to_a_goal_and_runs_that_never_get_there():
    rows = [
        dict(step=10 * i, loss=loss, chance_loss=3, ideal_loss=1)
        for i, loss in enumerate([3, 2.1, 1.9, 1.5])
    ]
    assert [transfer.updates_to(rows, share) for share in (0.5, 0.75, 0.9)] == [20, 30, math.inf]
    assert transfer.updates_to([*rows, rows[0]], 0.5) == math.inf  # met, and lost again
    assert transfer.spread([30, math.inf, 10]) == "30 (30, never, 10)"


def test_report_groups_seeds_against_a_count_by_hand(capsys, drawn):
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


def test_a_sweep_is_drawn_against_its_setting_and_written_as_a_table(drawn):
    runs = {"=1+1": (4, 0), "b": (4, 1), "c": (32, 0), "old": (0, 0)}
    for name, (pool, seed) in runs.items():
        tiny(f"--steps 1 --pool {pool} --seed {seed} --out {name}")
    config = json.loads(Path("old/config.json").read_text())
    del config["task"]["pool"], config["absent"], config["defaults"]
    Path("old/config.json").write_text(json.dumps(config))
    transfer.main(["report", *runs])
    loss = drawn[0][0][0]
    assert (loss["xlabel"], loss["xticks"]) == ("pool", [0, 4, 32])
    for line, key in dict(test="loss", train="train_loss").items():
        wanted = [[log(name)[-1][key] for name in at] for at in (["old"], ["=1+1", "b"], ["c"])]
        assert loss["series"][line] == wanted
    assert plots.figure(drawn[0]).axes

    transfer.main(["report", *runs, "--out", "x.csv"])
    rows = list(csv.DictReader(Path("x.csv").read_text("utf-8-sig").splitlines()))
    found = [(row["run"], row["pool"], row["seed"]) for row in rows]
    assert found == [("'=1+1", "4", "0"), ("b", "4", "1"), ("c", "32", "0"), ("old", "0", "0")]
    assert float(rows[2]["train_loss"]) == log("c")[-1]["train_loss"]
    Path("marks.csv").write_text("name,mark")
    assert "new file" in refusal(transfer.main, "report c --out marks.csv")
    tiny("--steps 1 --lr 0.1 --out d")
    transfer.main("report b c d")  # two settings differ
    assert drawn[-1][0][0]["xlabel"] == "updates"


def test_similarity_against_a_count_by_hand():
    # Of 1-0, 2-1, 3-2 and 4-3, the 3-gram lacks only the first: its position 1 is a root.
    assert transfer.similarity(Markov(n=2, context=5), Markov(n=3, context=5)) == 3 / 4
    assert transfer.similarity(Markov(n=3, context=5), Markov(n=2, context=5)) == 3 / 4
    # Eq. D.1 gives positions 2, 3, 4, 8, 9, 20, 22 and 26 the one before as a parent.
    assert transfer.similarity(Markov(parents="free"), Markov()) == 8 / 40
    assert transfer.similarity(Regression(), Regression(link="cube")) == 1


def test_speed_ups_against_a_count_by_hand(monkeypatch, capsys, drawn):
    reached = {None: [40, 60, 999], "diag": [10, 20, 30], "free": [999, 30, 999]}

    def trained(task, init, seed, out, **settings):
        goal = reached[init.task.parents if isinstance(init, train.Run) else None][seed]
        row = dict(chance_loss=3, ideal_loss=1)
        rows = [row | dict(step=i, loss=1 if i >= goal else 3) for i in range(0, 101, 10)]
        return replace(
            fresh_run(task, steps=100), step=100 + seed, log="\n".join(map(json.dumps, rows))
        )

    monkeypatch.setattr(train, "fit", trained)
    transfer.main("compare --source n=2 --source parents=free --target n=3 --steps 100".split())
    text = " ".join(capsys.readouterr().out.split())
    assert "speed-up 3.00x updates, with the source's 121 (110, 121, 132)" in text
    assert "never gets there updates, with the source's never (never, 131, never)" in text
    panel = json.loads(Path("compare.json").read_text())["panels"][-1][-1]
    assert panel["series"]["fine-tuned"] == [[[0.25, 0.975], y] for y in ([0, 6], [2, 3], [0, 2])]
    assert transfer.speed_up(math.inf, 25, budget=100) == "over 4.00x"


def test_compare_trains_three_runs_a_seed_once(capsys, drawn):
    flags = f"compare --source n=2,parents=free --target n=3 --seeds 0,1 {TINY} --steps 1".split()
    transfer.main(flags)
    assert re.search(r"updates to the goal +never \(never, never\)", capsys.readouterr().out)
    runs = [train.read(path.parent) for path in Path("runs").glob("*/ckpt.pt")]
    sources = {folder.fingerprint(run.model): run for run in runs if run.task.n == 2}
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
        ("compare --source n=2 --target n=3 --target n=4", "twice"),
        ("compare --source n=2 --target n=3 stray", "stray"),
        ("compare --task modexp --source hard_pairs=4 --target lr=1", "same pairs"),
        ("compare --source n=2 --target task=regression", "(3, 1, 41)"),
        ("report . --out a.gif", ".png"),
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


@as_shipped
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


def test_a_frozen_circuit_does_not_drift(drawn):
    tiny("--task regression --freeze blocks.1.* --lr 0.05 --out run")
    transfer.main(["drift", "run"])
    transfer.main(["circuits", "run"])
    panels = [panel for row in plots.read_panels(Path("drift.json")) for panel in row]
    assert len(panels) == 2 * 4  # QK, OV and FFN turn, and the FFN grows
    for panel in panels:
        [(steps, values)] = panel["series"]["run"]
        assert steps == list(range(7))
        assert (values[-1] == pytest.approx(1, abs=1e-4)) == panel["ylabel"].startswith("layer 1")
    plots.main(["circuits.json"])
    assert [panel["kind"] for panel in drawn[-1][0]] == ["heatmap"] * 3 + ["histogram"]


def wired_induction(task):
    """Mechanism 1, by hand. The last coordinates of the stream hold the copies and the votes."""
    model = Transformer(Config("onehot", 3, 3, 56, layers=2, heads=2)).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    first, second, graph, I = model.blocks[0].attn, model.blocks[1].attn, task.graph(), torch.eye(3)
    first.K[:] = first.O[:] = second.K[:] = second.O[:] = torch.eye(59)
    token, copies, votes = slice(0, 3), [slice(50, 53), slice(53, 56)], slice(56, 59)
    for k, parents in enumerate(graph):
        for t, s in enumerate(parents):
            if s >= 0:
                first.Q[1 - k, 3 + t, 3 + s] = 50
            else:
                second.Q[0, token, 3 + t] = -100  # a position that lacks a parent is no match
        first.V[1 - k, token, copies[k]] = I
        second.Q[0, [token, *copies][k], copies[k]] = (20 + k) * I
    second.V[0, token, votes], model.unembed[votes] = I, I + torch.eye(3).roll(1, 1) / 4
    return model


@as_shipped
def test_the_circuits_figure_of_a_model_wired_by_hand(drawn):
    task = Markov(parents="free")
    folder.save(train.Run(wired_induction(task), task, train.Recipe()), Path("a.pt"))
    transfer.main("circuits a.pt")
    [[[true, idle, copier], [votes, _]]] = drawn
    assert true["values"][4, :5].tolist() == [1, 0, 0, 0, 0]  # Eq. D.1
    np.testing.assert_allclose(copier["values"], 50 * true["values"])
    assert (np.nanmax(abs(idle["values"])), copier["title"][-4:]) == (0, "1.00")
    assert votes["values"].tolist() == [[1, 0.25, 0], [0, 1, 0.25], [0.25, 0, 1]]


@as_shipped
def test_drift_follows_the_function_and_not_the_raw_matrix():
    run = train.Run(wired_induction(Markov()), Markov(), train.Recipe())
    Q = run.model.blocks[1].attn.Q
    for step, change in enumerate([lambda: 0, lambda: Q[0, 47:50].add_(1000), Q.neg_]):
        change()  # nothing, then entries that act on nothing, then the circuit's sign
        folder.save(replace(run, step=step), Path(f"a/snapshots/step-{step}.pt"))
    found = logs.metrics(transfer.drift("a"))
    assert found["layer 1 QK, cosine to step 0"][1] < 0.1
    assert found["match on parent 1, cosine to step 0"] == pytest.approx([1, 1, -1])
    assert found["match on parent 1, score over a mismatch"] == pytest.approx([10, 10, -10])


@as_shipped
def test_the_match_matrix_has_a_row_for_each_query_and_drift_ignores_a_rows_level():
    run = train.Run(wired_induction(Markov()), Markov(), train.Recipe())
    folder.save(run, Path("a/snapshots/step-0.pt"))
    run.model.blocks[1].attn.Q[0, 0, 50:53] += 30  # token 0 now likes every parent more
    folder.save(replace(run, step=1), Path("a/snapshots/step-1.pt"))
    match = probe.induction(run.model, run.task, train.held_out(run.task, 20))["match"][0, 0]
    assert match.tolist() == [[50, 30, 30], [0, 20, 0], [0, 0, 20]]
    found = logs.metrics(transfer.drift("a"))
    assert found["match on parent 1, cosine to step 0"] == pytest.approx([1, 1])
    assert found["match on parent 1, score over a mismatch"] == pytest.approx([10, 10])


@as_shipped
def test_a_graft_keeps_the_first_parent_on_the_head_that_learned_it():
    run = train.Run(wired_induction(Markov()), Markov(), train.Recipe())
    block = transfer.position_block(transfer.graft(run, Markov(n=3)).model, 43)
    assert block[:, 20].argmax(-1).tolist() == [18, 19]


def test_a_circuit_that_starts_at_zero_has_no_cosine():
    tiny(f"{SMALL_MODEXP} --out run")
    last = transfer.drift("run")[-1]
    assert "layer 0 QK, cosine to step 0" in last and "layer 0 OV, cosine to step 0" not in last


def test_the_ffn_norm_is_a_ratio_of_squares():
    run = fresh_run(Regression(d=1, examples=1), seed=3)  # so small that another seed would show
    for weight in run.model.blocks[1].mlp.parameters():
        weight.data *= 3
    folder.save(run, Path("a/snapshots/step-0.pt"))
    [row] = transfer.drift("a")
    assert [row[f"layer {i} FFN norm over random"] for i in (0, 1)] == pytest.approx([1, 9])


def test_the_animation_has_a_frame_for_each_snapshot():
    from PIL import Image

    tiny("--context 6 --steps 1 --lr 0.1 --out a")
    frames = list(transfer.Circuits().frames(Path("a")))
    assert [rows[0][0]["now"] for rows in frames] == [0, 1]
    last = transfer.position_block(train.load("a")[0], 7).detach()
    assert frames[1][0][1]["values"][6] == pytest.approx(last[0, 6].numpy())
    transfer.main("circuits a --out a.gif")
    assert Image.open("a.gif").n_frames == 2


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


@pytest.fixture
def relay():
    """A model wired by hand, its task and a batch. Only head 1.1 acts: it fetches position 0."""
    model = Transformer(Config("onehot", 4, 4, 30, layers=3, heads=2)).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    attn, I = model.blocks[1].attn, torch.eye(4)
    attn.K[1] = attn.O[1] = torch.eye(34)
    attn.Q[1, 4:10, 4], attn.V[1, :4, 30:], model.unembed[30:] = 50, I, 9 * I
    return model, Relay(), train.held_out(Relay(), 400)


@as_shipped
def test_activations_of_a_model_wired_by_hand(relay, monkeypatch):
    model, _, batch = relay
    monkeypatch.setattr(machine, "slice_size", lambda model, x: 64)
    found = probe.activations(model, batch.x)
    assert set(found) == set(itertools.product(range(3), ["pattern", "z", "resid"]))
    assert found[1, "pattern"][:, 1, :, 0].min() == pytest.approx(1)
    assert torch.equal(found[2, "resid"][..., 30:].argmax(-1), batch.x[:, :1].expand(400, 6))
    assert found[0, "resid"][..., 30:].max() == 0


@as_shipped
def test_decode_finds_the_layer_that_fetches(relay):
    [[first, second]] = probe.Decode(latents="first,second", fit=200)(*relay)
    scores = {name: values[2] for name, values in ys(first).items()}
    assert [scores.pop(name) for name in ("layer 1", "layer 2")] == [1, 1]
    assert scores.pop("untrained") > 0.5  # random heads average all positions, the first too
    assert scores == pytest.approx(
        dict.fromkeys(["layer 0", "shuffled", "majority"], 0.25), abs=0.2
    )
    p = scores["majority"]
    assert first["margins"]["majority"][2] == pytest.approx(1.96 * (p * (1 - p) / 400) ** 0.5)
    assert ys(second)["untrained"][2] > 0.45  # and the second, which the wired model does not fetch
    assert ys(second)["layer 0"] == pytest.approx([1, 0.25, 0.25], abs=0.08)


def test_a_probes_r_squared_is_against_the_mean_and_not_against_zero():
    signal, noise = rng().normal(size=(2, 4000))
    found = probe.linear_probe(signal[:, None], 10 + signal + noise, 2000).mean()
    assert found == pytest.approx(0.5, abs=0.05)


def test_attention_by_block_is_a_mean_over_the_last_blocks_positions():
    batch, patterns = train.held_out(Modexp(11, "3-3-2"), 2), torch.zeros(16, 16)
    patterns[[12, 13, 14, 15], [0, 6, 11, 15]] = 1  # the blocks start at 0, 6 and 12
    assert probe.attention_by_block(patterns, batch).tolist() == [0.25, 0.5, 0.25]


def test_the_interval_of_a_share_against_the_textbook():
    means, margins = probe._summarise({"coin": np.arange(400)[:, None] % 2}, "")
    assert (means["coin"][0], margins["coin"][0]) == pytest.approx((0.5, 0.049))


@pytest.mark.parametrize("task", [Modexp(), Modexp(curriculum="0-0-24"), Regression()])
def test_a_probe_is_fitted_on_other_sequences_of_the_same_kind(task):
    test = train.held_out(task, 300)
    fitted = probe.fitting_set(task, 300, test)
    assert len(fitted.x) == 300
    assert not {x.numpy().tobytes() for x in test.x} & {x.numpy().tobytes() for x in fitted.x}
    if isinstance(task, Modexp):
        assert set(zip(*(fitted.latents[k][:, 0] for k in "ab"), strict=True)) <= set(
            task.train_pairs
        )
        assert (fitted.latents["block"] == task.blocks).all()


def test_a_probe_is_scored_on_rows_that_it_has_not_seen():
    features, labels = np.eye(2)[[0, 1] * 10], np.array([0, 1] * 8 + [1, 0] * 2)
    assert probe.linear_probe(features, labels, 16).tolist() == [False] * 4


@as_shipped
def test_attention_by_block_of_a_model_wired_by_hand(relay, capsys):
    rows = probe.Attention()(*relay)
    text = " ".join(capsys.readouterr().out.split())
    assert "head 1.0 0.50 0.33 0.17 head 1.1 1.00 0.00 0.00" in text  # 3, 2 and 1 of 6 positions
    assert rows[1][1]["values"][:, 0] == pytest.approx(1)


@as_shipped
def test_ablate_finds_the_one_head_that_matters(relay):
    [[_, accuracy]] = probe.Ablate()(*relay)
    assert accuracy["values"] == pytest.approx(np.array([[1, 1], [1, 0.25], [1, 1]]), abs=0.06)


@as_shipped
def test_heads_count_as_in_python_and_a_hook_sees_every_position(relay):
    assert train.evaluate(*relay, probe.without_head(-2, -1))["accuracy"] < 0.35
    assert train.evaluate(*relay, probe.without_head(-1, -1))["accuracy"] == 1
    for head in [(3, 0), (-4, 0), (0, 2)]:
        with pytest.raises(UserError, match="there is no"):
            train.evaluate(*relay, probe.without_head(*head))
    lengths = set()
    train.evaluate(*relay, lambda layer, site, value: lengths.add(value.shape[-2]))
    assert lengths == {6}


@as_shipped
def test_patch_follows_the_value_from_block_to_block(relay):
    [[panel]] = probe.Patch(size=400)(*relay)
    wanted = np.array([[1, 0.25, 0.25], [0.25, 0.25, 1], [0.25, 0.25, np.nan]])
    assert panel["values"] == pytest.approx(wanted, abs=0.07, nan_ok=True)


@as_shipped
def test_interchange_finds_the_subspace_only_where_the_value_is(relay):
    def followed(layer):
        [[panel]] = probe.Interchange(latents="first", layer=layer, rank=4, fit=200, steps=40)(
            *relay
        )
        return {kind: share[0] for kind, share in panel["series"].items()}

    assert followed(1) == pytest.approx(dict(learned=1, random=0), abs=0.05)
    assert followed(0) == dict(learned=0, random=0)
    with pytest.raises(UserError, match="does not use second"):
        probe.Interchange(latents="second", rank=4)(*relay)
    with pytest.raises(UserError, match="add counterfactual"):
        probe.Interchange(latents="query")(
            wired_induction(Markov()), Markov(), train.held_out(Markov(), 9)
        )


@as_shipped
def test_interchange_is_scored_on_the_test_pairs(relay):
    model, task, batch = relay
    first, second = batch.latents["first"], batch.latents["second"]
    lying = replace(batch, latents=batch.latents | dict(first=(first + 1) % 4)).take(slice(99))
    found = probe.interchange(model, task, batch, lying, "first", layer=1, rank=4, steps=40)
    usable = sum(
        first[i, 0] != first[i - 1, 0] and second[i, 0] != second[i - 1, 0] for i in range(99)
    )
    assert abs(len(found["learned"]) - usable) <= 1
    assert found["learned"].mean() < 0.05


def test_the_untrained_null_is_read_where_the_trained_model_does_best(monkeypatch):
    model, batch = fresh_run(Relay(), layers=3).model, train.held_out(Relay(), 100)

    def planted(which, batch):
        """Shot s holds y at layer s. In the untrained model, shot 0 holds it at layer 1 instead."""
        stream = np.zeros((3, 100, 3, 4))
        for shot, layer in enumerate([0, 1, 2] if which is model else [1, 1, 2]):
            stream[layer, :, shot] = np.eye(4)[batch.y[:, shot]]
        return stream

    monkeypatch.setattr(probe, "residuals", planted)
    found = probe.decode(model, batch, batch, ["y"])["y"]["untrained"].mean(0)
    assert found[0] < 0.5 and found[1:].tolist() == [1, 1]


@as_shipped
def test_one_shot_is_probed_as_it_is_among_all(relay):
    [[every]], [[one]] = (
        probe.Decode(latents="second", fit=200, shot=s)(*relay) for s in (None, 1)
    )
    assert ys(one)["probe"] == pytest.approx([ys(every)[f"layer {i}"][1] for i in range(3)])
    with pytest.raises(UserError, match="no shot 3"):
        probe.Decode(shot=3)(*relay)


def test_a_model_is_asked_about_other_settings_of_its_task(drawn):
    tiny("--answers all --out a"), tiny(f"{SMALL_MODEXP} --out b")
    probe.main("shots a --size 16 --target alpha=1 --target context=9")
    task = Markov(alpha=1, context=9, answers="all")
    wanted = train.evaluate(train.load("a")[0], task, train.held_out(task, 16))["loss_by_shot"]
    [[curve]] = drawn[0]
    assert ys(curve)["model"] == pytest.approx(wanted, abs=1e-5) and "alpha=1" in curve["run"]
    probe.main("shots b --size 16 --target curriculum=2-2-4")
    assert drawn[1][0][0]["borders"] == [1.5, 3.5]
    for words in ("a --target vocab=4", "a --target context=99", "b --target p=13"):
        assert "needs (inputs, outputs, positions)" in refusal(probe.main, f"shots {words}")
    assert "no --lr" in refusal(probe.main, "shots a --target lr=1")


@as_shipped
def test_look_reads_a_short_input_as_it_is_typed():
    task = Markov(answers="all")
    [[attention, answer]] = probe.Look(input="0 1 2 0")(wired_induction(task), task, None)
    assert attention["xticks"] == [0, 1, 2, 0]
    assert answer["series"]["ideal"] == pytest.approx(np.array([0.1, 1.1, 0.1]) / 1.3)


@cuda
@pytest.mark.parametrize("name", [name for name in SECOND["figures"] if name != "report"])
def test_cuda_analyses_give_the_cpus_numbers(name, second_files, drawn):
    script, words = SECOND["figures"][name]
    for device in ("cpu", "cuda"):
        sys.modules[script].main(f"{words} --device {device}")
    for ours, theirs in zip(*(itertools.chain(*rows) for rows in drawn), strict=True):
        a, b = (
            tree_leaves(dict(p["series"]) if "series" in p else p["values"]) for p in (ours, theirs)
        )
        np.testing.assert_allclose(
            *(np.hstack([np.ravel(v) for v in x]) for x in (a, b)), atol=0.05
        )


def test_modexps_counterfactual_against_pow():
    task = Modexp()
    ours, donor = (task.sample(rng(seed), 30) for seed in (0, 1))
    assert (task.counterfactual(ours.latents) == ours.y.numpy()).all()
    swapped = task.counterfactual(ours.latents | {"inner": donor.latents["inner"]})[:, 20]
    b, a, x = (
        batch.latents[k][:, 20].tolist() for batch, k in [(ours, "b"), (donor, "a"), (donor, "x")]
    )
    assert swapped.tolist() == [pow(b[i], a[i] ** x[i], 59) for i in range(30)]


@as_shipped
@pytest.mark.parametrize("task", [Markov(), Markov(parents="free"), Markov(n=3)])
def test_induction_of_a_model_wired_by_hand(task):
    model, batch, K = wired_induction(task), train.held_out(task, 200), task.n - 1
    circuit = probe.induction(model, task, batch)
    assert circuit["copiers"].tolist() == [1, 0][:K]
    for k in range(K):
        torch.testing.assert_close(
            circuit["match"][k], torch.stack([(20 + k) * torch.eye(3), torch.zeros(3, 3)])
        )
    assert circuit["votes"][0].tolist() == [[1, 0.25, 0], [0, 1, 0.25], [0.25, 0, 1]]
    matches = task.counts(batch).sum((1, 2))
    uniform = (matches[matches > 0] / (41 + K)).mean().item()  # which the idle head also gives
    assert [*circuit["found"], circuit["uniform"]] == pytest.approx([1, uniform, uniform], abs=1e-4)
    rows = probe.Induction()(model, task, batch)
    assert [len(row) for row in rows] == [3, 2][:K]
    assert [panel["says"][:7] for panel in rows[0]] == ["1. Copy", "2. Matc", "3. Vote"]
    assert [row[0]["values"][7].argmax() for row in rows] == task.graph()[:, 7].tolist()
    assert rows[0][2]["values"].tolist() == circuit["votes"][0].tolist()


@as_shipped
def test_look_at_a_users_tokens_and_at_a_clear_example(capsys):
    task = Markov()
    model = wired_induction(task)
    [[attention, answer]] = probe.Look(input="0 1, 2 0 1")(model, task, None)
    assert "[0, 1, 2, 0] is repeated" in capsys.readouterr().out
    assert attention["xticks"] == [0, *[0, 1, 2, 0] * 10, 1]
    assert np.flatnonzero(attention["values"][2] > 0.01).tolist() == list(range(3, 41, 4))
    assert answer["series"]["ideal"] == pytest.approx(np.array([0.1, 0.1, 10.1]) / 10.3)
    assert answer["series"]["model"] == pytest.approx(torch.tensor([0.25, 0, 1]).softmax(0).numpy())
    [[attention, answer]] = probe.Look()(model, task, None)
    assert answer["series"]["ideal"].max() > 0.9
    assert set(attention["xticks"]) == {0, 1, 2}
    for text, advice in [
        ("0 3", "from 0 to 2"),
        ("a b", "from 0 to 2"),
        ("0", "context"),
        ("0 " * 43, "42"),
    ]:
        with pytest.raises(UserError, match=advice):
            probe.Look(input=text)(model, task, None)


def test_look_shows_no_ideal_that_reads_latents_which_the_user_did_not_give(relay):
    peeking = slipped(lambda b: {}, ideal=lambda self, b: torch.eye(4)[b.y])
    [[_, answer]] = probe.Look(input="2 0 1 1")(relay[0], peeking, None)
    assert list(answer["series"]) == ["model"]
    with pytest.raises(UserError, match=r"\[2, 4, 6\] tokens"):
        probe.Look(input="2 0 1")(*relay)


@pytest.mark.parametrize("task", [Regression(link="cube"), Markov()])
def test_a_dead_model_scores_chance_at_each_shot(task):
    model, batch = fresh_run(task).model.requires_grad_(False), train.held_out(task, 300)
    model.unembed.zero_()
    [[loss, errors, _]] = probe.Shots()(model, task, batch)
    bounds = train.baselines(task, batch)
    wanted = dict(
        model=bounds["chance_loss"], chance=bounds["chance_loss"], ideal=bounds["ideal_loss"]
    )
    assert {name: y[0] for name, y in ys(loss).items()} == pytest.approx(wanted, rel=1e-4)
    assert ys(errors)["model"][0] > 180
    assert ("within 30%" in errors["says"]) == isinstance(task, Regression)


def test_vanilla_has_no_mismatch():
    with pytest.raises(UserError, match="0-0-24 has none"):
        train.held_out(Modexp(curriculum="0-0-24"), 10, "mismatch")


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
def test_every_analysis_runs_on_every_task(task, capsys, drawn):
    tiny(f"{task} --out run")
    for name in ("shots", "decode", "attention", "ablate", "patch"):
        probe.main([name, "run", "--size", "20", *["--fit=40"] * (name == "decode")])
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
        tiny(f"--seed {seed} --out runs/{name} --lr {0.1 if name == 'b' else 0.2}")
    loss = plots.training(*(Path("runs", name) for name in runs))[0][0]
    assert {name: len(seeds) for name, seeds in loss["series"].items()} == {
        "a (lr=0.2)": 2,
        "b (lr=0.1)": 1,
    }
    assert list(loss["series"]["b (lr=0.1)"][0][1]) == [row["loss"] for row in log("runs/b")]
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


ROW = '{"step": 0, "loss": 1}'


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (None, "mine has no readable log"),
        ("", "mine has no readable log"),
        ("hello\nworld\n", "row 1 of"),
        ("{}\n", "row 1 of"),
        (ROW + '\n\n{"step": 1, "loss": "0.5"}', "row 3 of"),
        (ROW + '\n{"step": 1, "loss": [1, 2]}', "row 2 of"),
        ('{"step": 0, "loss": 1, "kl": 1}\n' + ROW, "row 2 of"),
    ],
)
def test_plots_refuse_what_is_no_log(text, advice):
    Path("mine").mkdir()
    if text is not None:
        Path("mine/log.jsonl").write_text(text)
    assert advice in refusal(plots.main, ["mine"])


def test_a_log_as_windows_saves_it():
    Path("log.jsonl").write_bytes(f"\ufeff{ROW}\r\n\r\n{ROW}\r\n\r\n".encode())
    assert logs.read_log(Path()) == [dict(step=0, loss=1)] * 2


def write_run(name, seed=0, losses=(3, 2), task="markov", code=0.5, **more):
    """A run folder's config.json and log.jsonl, by hand. Its recipe has one step."""
    recipe = dict(steps=1, seed=seed, lr=more.pop("lr", 1))
    config = dict(task=dict(name=task), recipe=recipe, signature=dict(model=[code])) | more
    rows = [dict(step=i, loss=loss, chance_loss=3) for i, loss in enumerate(losses)]
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    Path(name, "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Path(name)


def grouped(*paths):
    return {line.name: [path.name for path in line.paths] for line in logs.group(paths)}


def test_seeds_are_runs_whose_settings_and_code_differ_only_in_the_seed():
    a, b = write_run("markov-seed0"), write_run("markov-seed1", 1, lr=2)
    c, d = write_run("markov-seed2", 2, code=0.500001), write_run("markov-seed3", 3, task="mine")
    assert grouped(a, b, c) == {"lr=1": [a.name, c.name], "lr=2": [b.name]}
    assert list(grouped(a, d).values()) == [[a.name], [d.name]]
    assert grouped(a, a, write_run("copy"), Path(f"./{a}/../{a}")) == {"markov": [a.name]}
    assert grouped(a, write_run("rotary", 1, code=0.6)) == {
        "markov": [a.name],
        "rotary": ["rotary"],
    }
    assert len(grouped(a, write_run("other-loop", losses=(3, 1)))) == 2  # one seed, two results


def test_fine_tunes_are_grouped_by_their_sources_settings():
    runs = [
        write_run(f"markov-{i}", i, source=f"hash{i}", origin=dict(task="markov", n=n))
        for i, n in enumerate([2, 2, 4])
    ]
    assert grouped(*runs) == {"from n=2": ["markov-0", "markov-1"], "from n=4": ["markov-2"]}


def test_an_unfinished_run_is_marked_and_has_no_final_value(capsys, drawn):
    write_run("a-seed0"), write_run("a-seed1", 1, losses=[7])
    transfer.main("report a-seed0 a-seed1")
    text = " ".join(capsys.readouterr().out.split())
    assert "loss 2.000 (2.000) == a, unfinished at step 0 no final values" in text
    assert "7.000" not in text
    assert list(drawn[0][0][0]["series"]) == ["a", "a, unfinished at step 0"]


def test_names_are_drawn_as_typed_and_a_model_keeps_its_colour():
    runs = [write_run(name, lr=i) for i, name in enumerate(["_old", "a$b$", r"$x^^$"])]
    everyone, alone = (plots.figure(plots.training(*some)).axes[0] for some in (runs, runs[1:2]))
    everyone.figure.savefig("a.png")  # fails if a name is read as mathematics
    names = [text.get_text().replace(r"\$", "$") for text in everyone.get_legend().texts]
    assert names == ["_old (lr=0)", "a$b$ (lr=1)", "$x^^$ (lr=2)"]
    assert everyone.lines[1].get_color() == alone.lines[0].get_color()


def test_a_line_is_the_median_of_its_seeds():
    seeds = [([0, 1], [y, 2 * y]) for y in (1, 2, 9)]
    [ax] = plots.figure([[dict(kind="lines", ylabel="y", series={"a": seeds})]]).axes
    assert ax.lines[0].get_ydata().tolist() == [2, 4]
    assert [list(thin.get_ydata()) for thin in ax.lines[1:]] == [[1, 2], [2, 4], [9, 18]]


def test_a_signed_matrix_is_centred_on_zero_and_blocks_are_named():
    signed = plots.matrix("a", [[-1, 3]], "Signed")
    plain = plots.matrix("b", [[1, 3]], "Plain") | dict(borders=[0.5], blocks=["a^x", "b^x"])
    left, _, right, _ = plots.figure([[signed, plain]]).axes
    assert (left.images[0].get_clim(), right.images[0].get_clim()) == ((-3, 3), (1, 3))
    assert [tick.get_text() for tick in right.child_axes[0].get_xticklabels()] == ["a^x", "b^x"]
    assert left.get_title() == "Signed"


@posix
def test_a_closed_pipe_is_a_quiet_exit():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = command("plots.py", str(write_run("a")))
    assert subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE).stderr == b""


# Releases 0f7871e and b92877f: their files and their programs ------------------------------------


@pytest.fixture
def released_files():
    shutil.copytree(ROOT / ".ci/release-1", ".", dirs_exist_ok=True)
    shutil.unpack_archive("compared.zip")  # its paths are too long for a checkout on Windows


@pytest.mark.parametrize("name", RELEASE["names"])
@pytest.mark.parametrize("RELEASE", [RELEASE, SECOND], ids=["0f7871e", "b92877f"])
def test_released_names_signatures_and_defaults(name, RELEASE):
    module = importlib.import_module(name)
    exec(f"from {name} import *", starred := {})
    for path, then in RELEASE["names"][name].items():
        owner, _, member = path.partition(".")
        value = getattr(starred[owner], member) if member else getattr(module, owner)
        if then is not None:
            then = [each for each in then if each[0] != "attn"]
            now = [
                p
                for p in inspect.signature(value).parameters.values()
                if p.name not in ("self", "attn")
            ]
            assert [p.name for p in now[: len(then)]] == [key for key, _ in then], path
            needed = {p.name for p in now if p.default is p.empty and p.kind is not p.VAR_KEYWORD}
            assert needed <= {key for key, optional in then if not optional}, path
    for cls, then in RELEASE["defaults"][name].items():
        now = {f.name: f.default for f in dataclasses.fields(getattr(module, cls))}
        unusable = dict(d_in=0, d_out=0, positions=0)  # no model could be built with these
        assert then.items() - unusable.items() <= now.items()


def test_released_flags(capsys):
    for name, words, then in RELEASE["flags"] + SECOND["flags"]:
        with pytest.raises(SystemExit, match="0"):
            sys.modules[name].main([*words.split(), "--help"])
        assert set(then) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@as_shipped
@pytest.mark.parametrize("name", RELEASE["unfinished"])
def test_a_released_run_resumes_to_where_it_ended_then(name, released_files, capsys, drawn):
    before = set(os.listdir("runs"))
    train.main(f"{RELEASE['unfinished'][name]} --resume --save {name}.pt")
    printed = capsys.readouterr()
    assert ("Starting at step 5" in printed.out, printed.err) == (True, "")
    assert set(os.listdir("runs")) == before
    then = ROOT / f".ci/release-1/{name}.pt"
    torch.testing.assert_close(weights(f"{name}.pt"), weights(then), rtol=0, atol=1e-4)
    out = re.search(r"run folder (.*)", printed.out)[1]
    wanted = [json.loads(line)["loss"] for line in Path(f"{name}.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in log(out)] == pytest.approx(wanted, rel=1e-3)
    assert ["train_loss" in row for row in log(out)] == [False] * 3 + [True] * 2
    assert plots.figure(plots.training(out)).axes


@as_shipped
def test_the_released_modexp_recipe_wins_only_for_the_command_that_made_it(released_files, capsys):
    words = RELEASE["unfinished"]["muon"]
    out = train.plan(words.split())[1].out
    for other in ("--lr 1e-3", "--smear", "--nearby 0", "--preset paper"):
        assert "holds another run" in refusal(train.main, f"{words} {other} --resume --out {out}")
    assert "keeps the defaults" not in capsys.readouterr().out
    for more in (f"--resume --lr 2e-3 --out {out}", "", "--out elsewhere --save muon.pt"):
        train.main(f"{words} {more}")
        assert "optimizer=muon" in capsys.readouterr().out
    assert train.read("elsewhere").recipe.optimizer == "muon"
    train.main(f"{words} --overwrite --save muon.pt")
    assert train.read("muon.pt").recipe.optimizer == "normuon"


@as_shipped
def test_released_finished_runs_and_grafts_are_still_their_commands_own(released_files, capsys):
    train.main(RELEASE["finished"])
    assert "already finished" in capsys.readouterr().out
    then = weights("graft.pt")
    transfer.main(RELEASE["graft"])
    torch.testing.assert_close(weights("graft.pt"), then)
    lines = logs.group(sorted(Path("compared").iterdir()))
    assert [len(line.paths) for line in lines] == [2, 2, 2]


@as_shipped
@pytest.mark.parametrize(
    ("number", "name"), [(i, name) for i, r in [(1, RELEASE), (2, SECOND)] for name in r["figures"]]
)
def test_released_figures_open_and_their_numbers_are_found_again(number, name, request, drawn):
    request.getfixturevalue("released_files" if number == 1 else "second_files")
    script, words = [RELEASE, SECOND][number - 1]["figures"][name]
    then = plots.read_panels(Path(f"{name}.json"))
    assert len(plots.figure(then).axes) >= sum(map(len, then))
    words = [path for word in words.split() for path in glob.glob(word) or [word]]
    sys.modules[script].main(words + ["--protocol=paper"] * ((number, name) == (1, "decode")))
    panels = itertools.chain(*plots.read_panels(Path(f"{name}.json")))
    labels = ["title", "ylabel", "xlabel"][: number + 1]
    now = {tuple(map(panel.get, labels)): panel for panel in panels}
    for old in itertools.chain(*then):
        new = now[tuple(map(old.get, labels))]
        pairs = [(new["series"][key], value) for key, value in old.get("series", {}).items()]
        for ours, theirs in pairs or [(new["values"], old["values"])]:
            ours = np.array(ours, dtype=float)
            tautologies = np.isnan(ours) & (name == "patch")
            close = dict(abs=0.11 if name == "decode" else 2e-3, nan_ok=True)  # 0.1 is one answer
            theirs = np.array(theirs, dtype=float)
            assert ours[~tautologies] == pytest.approx(theirs[~tautologies], **close)


@pytest.fixture
def second_files():
    shutil.copytree(ROOT / ".ci/release-2", ".", dirs_exist_ok=True)


@as_shipped
@pytest.mark.parametrize("name", SECOND["unfinished"])
def test_a_run_of_the_second_release_resumes_and_is_made_again(name, second_files, capsys):
    train.main(f"{SECOND['unfinished'][name]} --resume")
    train.main(SECOND["finished"][name])
    printed = capsys.readouterr()
    assert re.search("Starting at step 3.*already finished", printed.out, re.S) and not printed.err
    then = "--squared-relu true" * (name == "modexp")  # the one default here that has changed
    train.main(f"{SECOND['unfinished'][name]} {then} --out anew")
    for ours in (f"{name}-cut", "anew"):
        torch.testing.assert_close(weights(ours), weights(name), rtol=0, atol=1e-4)
    train.main(f"{SECOND['unfinished'][name]} {then} --out other --seed 1")
    assert list(grouped(Path(name), Path("other")).values()) == [[name, "other"]]


@as_shipped
def test_a_run_of_the_second_release_outlives_a_change_of_its_preset(second_files, monkeypatch):
    preset = Markov.preset
    monkeypatch.setattr(Markov, "preset", lambda *args: preset(*args) | dict(lr=1.0))
    train.main(f"{SECOND['unfinished']['markov']} --resume")
    torch.testing.assert_close(weights("markov-cut"), weights("markov"), rtol=0, atol=1e-4)


@as_shipped
def test_a_program_written_for_the_release(released_files):
    task, args = train.plan(RELEASE["unfinished"]["muon"].split())
    run = train.new_run(task, args)
    optimizers, network = train.make_optimizers(run), train.wrap(run.model, False)
    for batch in train.batches(run):
        train.update(run, network, optimizers, batch)
        run.step += 1
    torch.testing.assert_close(run.model.state_dict(), weights("muon.pt"), rtol=0, atol=1e-4)
    assert train.default_folder(task, args) == args.out
    assert train.reopen(train.new_run(task, args), args.out, True).step == 5
    train.record(run, Path("mine"), train.held_out(task, 32), {})
    assert plots.by_name([Path("mine")], plots.read_log)["mine"][0][0]["step"] == 8
    assert train.Architecture(layers=3).config(task) == Config("standard", 11, 11, 16, 3, 2, 64, 4)
    tuned = train.fine_tune(train.read("finished.pt"), Markov(n=3, context=5), run.recipe, {})
    assert tuned.source == train.read("fine-tune.pt").source
    [rows] = transfer.Arm("n=3", TINY.split()).train(Path("arm"), [0])
    assert rows[-1]["step"] == 6

    model, x = model_and_input(CONFIGS[0])
    attn, h, at = model.blocks[0].attn, model.embed(x), torch.tensor([2, 7])
    for method in (attn.through_circuits, attn.on_embeddings):
        torch.testing.assert_close(method(h, at, attn.mask[at, :8]), attn(h, at, watch))


@as_shipped
@pytest.mark.parametrize("path", sorted((ROOT / "pretrained").iterdir()), ids=lambda p: p.stem)
def test_pretrained_models_open_and_have_learned(path, capsys):
    model, task = train.load(path)
    test = train.held_out(task, 100 if "modexp" in path.stem else 500)
    loss, bounds = train.evaluate(model, task, test)["loss"], train.baselines(task, test)
    assert loss < bounds["chance_loss"] * (1.05 if path.stem == "regression-cube" else 0.9)
    assert capsys.readouterr().err == ""


def test_lessons_hold_no_plumbing_and_plumbing_imports_no_lesson():
    def imports(path):
        text = re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", path.read_text())
        return set(re.findall(r"^\s*(?:from|import) (\w+)", text, re.M))

    lessons = {"model", "tasks", "train", "probe", "transfer", "plots"}
    plumbing = {"signal", "zipfile", "fcntl", "threading", "tempfile", "hashlib", "atexit"}
    assert not any(imports(ROOT / f"{name}.py") & plumbing for name in lessons)
    assert [p.name for p in (ROOT / "nanoicl").glob("*.py") if imports(p) & lessons] == [
        "released.py"
    ]


# experiments/ and the docs -----------------------------------------------------------------------


@pytest.fixture
def run_cheaply(monkeypatch):
    """A function that runs the words of one `python ...` command, on a tiny budget."""
    check = tasks.Settings.__post_init__

    def shrink(self):
        check(self)
        for name, most in dict(steps=2, batch_size=8, eval_size=16, size=60, fit=60).items():
            if hasattr(self, name):
                setattr(self, name, min(getattr(self, name), most))

    def run(script, *words):
        words = [path for word in words for path in sorted(glob.glob(word)) or [word]]
        sys.modules[script.removesuffix(".py")].main(words)

    monkeypatch.setattr(tasks.Settings, "__post_init__", shrink)
    for name in ("draw", "animate"):
        monkeypatch.setattr(plots, name, lambda rows, path: path.touch())
    shutil.copytree(ROOT / "pretrained", "pretrained")
    return run


def commands(page):
    lines = re.findall(r"python (\w+\.py [^#`&\n]*)", (ROOT / page).read_text())
    return [shlex.split(line) for line in lines]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def caesar():
    """The forking guide's task, as if it had been pasted into tasks.py."""
    exec(python_blocks("docs/forking.md")[0], dict(vars(tasks)))
    return tasks.TASKS["caesar"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/analyses.md", "docs/forking.md", "docs/exercises/README.md"]
)
def test_a_pages_commands(page, caesar, run_cheaply):
    alive = dict(vars(probe))  # a class that nothing refers to stops being a command
    exec(python_blocks("docs/forking.md")[2], alive)
    Path("docs/exercises").mkdir(parents=True)
    shutil.copy(ROOT / "docs/exercises/solutions.py", "docs/exercises/work.py")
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


@as_shipped
@pytest.mark.slow
def test_the_python_of_the_guide_to_forking(run_cheaply, capsys):
    _, script, analysis = python_blocks("docs/forking.md")
    exec(script, names := {})
    assert names["three"].origin["n"] == 2
    assert names["silenced"]["zero_shot"] == pytest.approx(0.1, abs=0.05)
    exec(analysis, names := dict(vars(probe)))
    run = fresh_run(Markov(), init_scale=1e-6)  # it attends to all 42 positions equally
    [[panel]] = names["Entropy"]()(run.model, run.task, train.held_out(run.task, 10))
    assert panel["values"] == pytest.approx(np.full((2, 2), math.log(42)), abs=1e-4)


@as_shipped
@pytest.mark.slow
def test_the_readmes_loop_learns_in_context(capsys):
    [loop] = python_blocks("README.md")
    assert len([line for line in loop.splitlines() if line and "import" not in line]) <= 12
    torch.manual_seed(0)
    exec(loop, {})
    guess, *later = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert guess > 1.05 and max(later) < 0.42  # counting symbols scores 0.55 at best


@as_shipped
@pytest.mark.slow
@pytest.mark.parametrize(("answers", "outcome"), [("work", "failed"), ("mine.py", "passed")])
def test_each_exercise_fails_on_its_stub_and_passes_on_its_solution(answers, outcome):
    shutil.copy(ROOT / "docs/exercises/solutions.py", "mine.py")
    words = [sys.executable, "-m", "pytest", "-q", ROOT / "docs/exercises/check.py"]
    printed = subprocess.run(words, env=os.environ | {"ANSWERS": answers}, capture_output=True)
    summary = rf"^(14 {outcome}, 1 skipped|15 {outcome}) in"  # the last one needs transformers
    assert re.search(summary, printed.stdout.decode(), re.M), printed.stdout.decode()


# An exercise, a piece of its solution, another right form of it, and a plausible wrong one.
VARIANTS = [
    (1, "len(followers) + 0.3", "np.float64(len(followers)) + 0.3", "len(context) + 0.3"),
    (2, "(len(context) + 3)", "np.float32(len(context) + 3)", "10"),
    (
        3,
        "math.exp(score) + position)",
        "math.exp(score) + torch.tensor(position))",
        "math.exp(score) + 40)",
    ),
    (
        4,
        "visible / visible.sum(1, keepdim=True)",
        "visible.double().log().softmax(1)",
        "visible / len(visible)",
    ),
    (
        5,
        "model.norm(streams) @ model.unembed",
        "(model.norm(streams) @ model.unembed).double()",
        "streams @ model.unembed",
    ),
    (6, '"blocks.0.attn.*"', '"blocks.0.attn.[QKVO]"', '"blocks.0.*"'),
    (
        7,
        "torch.eye(letters)[(x[:, 0::2] + shift) % letters]",
        "np.eye(letters)[(x[:, 0::2] + shift) % letters]",
        "torch.eye(letters)[(x[:, 0::2] + shift) % 5]",
    ),
    (
        8,
        "100 ** -(torch.arange(half) / half)",
        "1e4 ** -(torch.arange(half).double() / half)",
        "torch.ones(half)",
    ),
    (9, ".tril() / x.shape[1]", ".div(x.shape[1]).tril()", ".tril() / 5"),
    (
        10,
        'rate * einsum("bnd,bn->bd", x, y) / x.shape[1]',
        "rate * (x * y[..., None]).double().mean(1)",
        '0.5 * einsum("bnd,bn->bd", x, y) / x.shape[1]',
    ),
    (11, "20 * torch.ones(43).diag(-1)", "30 * torch.ones(43).diag(-1)", "20 * torch.eye(44)"),
    (12, "y=batch.y**power", "y=batch.y.double() ** power", "y=batch.y"),
    (
        13,
        "so_far.softmax(0), tables[:, x]",
        "so_far.double().softmax(0), tables[:, x].double()",
        "so_far.softmax(0), tables.mT[:, x]",
    ),
    (14, "value[:, head, position] = 0", "value[:, head, position] *= 0", "value[:, head] = 0"),
    (15, "later - half + 1]", "torch.arange(1, half + 1)]", "later - half]"),
]


@as_shipped
@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"ex{variant[0]:02}")
def test_a_check_passes_another_right_answer_and_fails_a_wrong_one(variant, monkeypatch):
    number, ours, right, wrong = variant
    text = (ROOT / "docs/exercises/solutions.py").read_text()
    assert text.count(ours) == 1
    monkeypatch.setattr(sys, "path", [*sys.path])
    check = runpy.run_path(ROOT / "docs/exercises/check.py")
    [test] = [value for name, value in check.items() if name.startswith(f"test_ex{number:02}")]
    for i, form in enumerate([right, wrong]):
        Path(f"answer{i}.py").write_text(text.replace(ours, form))
        test.__globals__.update(
            check, yours=types.SimpleNamespace(**runpy.run_path(f"answer{i}.py"))
        )
        with pytest.raises(AssertionError) if i else contextlib.nullcontext():
            test(*[Path(tempfile.mkdtemp(dir=".")).resolve(), monkeypatch] * (number == 6))


@as_shipped
@pytest.mark.slow
def test_the_tour_runs_in_a_real_kernel_and_finds_what_it_says(monkeypatch):
    import nbclient
    import nbformat

    shutil.copytree(ROOT / "pretrained", "pretrained")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    stored, tour = (nbformat.read(ROOT / "docs/tour.ipynb", 4) for _ in range(2))
    nbclient.NotebookClient(tour, timeout=900, kernel_name="python3").execute()
    for notebook in (stored, tour):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        text = "".join(output.get("text", "") for output in outputs)
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 9
        found = {name: float(n) for name, n in re.findall(r"^(\w[^:\n]+): (\d\.\d+)$", text, re.M)}
        assert found["loss, intact"] < 0.42 < 0.5 < found["loss without the copying head"]
        assert found["pool of 4, new tables"] > 0.8 > 0.45 > found["pool of 256, new tables"]
        assert found["best probe, curriculum"] > 0.6 > found["best probe, vanilla"]
        assert found["learned directions"] > found["random directions"] + 0.1


def test_each_cell_of_the_tour_can_run_twice():
    """No cell changes a name that an earlier one has set."""
    cells, taken = json.loads((ROOT / "docs/tour.ipynb").read_text("utf-8"))["cells"], set()
    for cell in [cell for cell in cells if cell["cell_type"] == "code"]:
        table = symtable.symtable("".join(cell["source"]), "cell", "exec")
        assigned = {name.get_name() for name in table.get_symbols() if name.is_assigned()}
        assert assigned & taken <= {"name", "panel", "run"}  # of loops, and used by no other cell
        taken |= assigned


@posix
@pytest.mark.slow
def test_the_script_of_the_pretrained_models_runs(run_cheaply):
    """bash unrolls the loops, and hands each command back to us."""
    python = r'python() { printf "\t%s" "$@"; echo; };'
    text = python + (ROOT / "experiments/pretrained.sh").read_text()
    for line in re.findall(
        "^\t(.*)", subprocess.check_output(["bash", "-c", text], text=True), re.M
    ):
        run_cheaply(*line.split("\t"))
    assert len(list(Path("runs").glob("*/ckpt.pt"))) == text.count("\ntrain --") + 3


def test_intervals_against_a_table_of_students_t():
    found = [verdicts.t_quantile(n) for n in (1, 2, 13, 1000)]
    assert found == pytest.approx([12.706, 4.303, 2.160, 1.962], abs=1e-3)
    assert verdicts.mean([1, 2, 6]).interval == pytest.approx((-3.572, 9.572), abs=1e-3)
    assert verdicts.mean([1]).interval == (-math.inf, math.inf)
    assert verdicts.paired([5, 2, 9], [4, 1, 8]).interval == (1, 1)
    welch = verdicts.mean([1, 2, 3]) - verdicts.mean([4, 5, 6])  # 4 degrees of freedom
    assert welch.interval[1] == pytest.approx(-3 + 2.776 * (2 / 3) ** 0.5, abs=1e-3)
    assert (verdicts.mean([1, 2, 3]) - verdicts.mean([4])).runs == 1
    line = verdicts.slope({0: [0, 2], 2: [4, 6]})
    assert line.interval == pytest.approx((2 - 4.303 * 0.5**0.5, 2 + 4.303 * 0.5**0.5), abs=1e-3)
    uneven = verdicts.slope({0: [1, 1, 1], 1: [0, 1, 2]})  # only the second group has any spread
    assert uneven.interval[1] == pytest.approx(4.303 / 3**0.5, abs=1e-3)


def test_an_interval_covers_the_truth_19_times_in_20():
    draws = rng().normal(size=(400, 2, 3)) * [[1], [3]]
    found = [(verdicts.mean(a) - verdicts.mean(b)).interval for a, b in draws]
    assert np.mean([low < 0 < high for low, high in found]) == pytest.approx(0.95, abs=0.035)


@pytest.mark.parametrize(
    ("rule", "values", "label"),
    [
        ("mean > 7", [9, 10, 11], "replicates"),  # their interval is 7.5 to 12.5
        ("mean > 8", [9, 10, 11], "too few runs"),
        ("mean > 13", [9, 10, 11], "does not replicate here"),
        ("mean < 13", [9, 10, 11], "replicates"),
        ("mean < 7", [9, 10, 11], "does not replicate here"),
        ("mean > 7", [10, 10], "too few runs"),
        ("mean > 128x", [9, 10, 11], "replicates"),
        ("mean > 256x", [9, 10, 11], "too few runs"),
        ("each > 7", [9, 10, 11], "replicates"),
        ("each > 8", [9, 10, 11], "too few runs"),
        ("each > 9.5", [9, 10, 11], "in some models (2 of 3)"),
        ("each < 9.5", [9, 10, 11], "in some models (1 of 3)"),
        ("each > 13", [9, 10, 11], "does not replicate here"),
    ],
)
def test_the_rule_for_a_verdict(rule, values, label):
    claim = verdicts.Claim(lambda arm: verdicts.mean(values), "", rule)
    assert claim.verdict(claim.estimate("")) == label


def test_one_seed_decides_nothing_however_many_models_it_has(monkeypatch):
    claim = transfer_claims.PAPER.claims["lin-copies"]
    assert claim.verdict(claim.estimate("")) == "replicates"
    done = [name for name in study.finished() if name.endswith("seed11")]
    monkeypatch.setattr(study, "finished", lambda: done)
    assert claim.verdict(claim.estimate("")) == "too few runs"  # though it has three models


@pytest.mark.parametrize("damage", ["missing", "cut short", "NaN"])
def test_a_damaged_result_is_refused_before_any_page_is_written(damage, monkeypatch):
    text = (study.RESULTS / "lin-seed12.json").read_text()
    Path("finished.txt").write_text("lin-seed12\n")
    if damage != "missing":
        nan = re.sub(r'("median_error":)[^,]+', r"\1NaN", text)
        Path("lin-seed12.json").write_text(nan if damage == "NaN" else text[:999])
    monkeypatch.setattr(study, "RESULTS", Path())
    monkeypatch.setattr(claims, "ROOT", Path("nowhere"))
    study.result.cache_clear()
    assert "lin-seed12.json" in refusal(claims.main, [])


def test_the_list_of_finished_runs_is_that_of_the_results():
    assert sorted(study.finished()) == sorted(path.stem for path in study.RESULTS.glob("*.json"))
    assert set(study.finished()) <= {*curricula.RUNS, *task_transfer.RUNS}


def test_the_hard_cases_interval_widens_when_one_pair_has_all_the_errors():
    def runs(errors):
        counts = dict(errors=[[9] * 20 + [n] for n in errors], answers=[[10] * 21] * 3)
        return [dict(hard=counts, settings=dict(task=dict(curriculum="10-10-4")))] * 3

    even, lumped = (
        curricula_claims.less_vanilla(runs([0, 0, 0]), runs(errors), curricula_claims.last_block)
        for errors in ([2, 2, 2], [6, 0, 0])
    )
    assert [even.value, lumped.value] == pytest.approx([-0.2, -0.2])
    assert even.interval[1] < 0 < lumped.interval[1]


@pytest.mark.parametrize(
    ("name", "zero_shot", "errors", "label"),
    [
        ("long-block-recovers", 1.0, 0, "replicates"),
        ("long-block-recovers", 0.1, 0, "does not replicate here"),  # it has only one strategy
        ("vanilla-levels-off", 0, 200, "replicates"),
        ("vanilla-levels-off", 0, 1, "does not replicate here"),  # level, but with no failure
    ],
)
def test_a_rule_is_not_met_without_the_papers_effect(name, zero_shot, errors, label, monkeypatch):
    run = dict(
        test=dict(model=[zero_shot] * 24),
        mismatch=dict(model=[0.0] * 23 + [0.5]),
        hard=dict(errors=[[errors] * 24], answers=[[1000] * 24]),
    )
    monkeypatch.setattr(curricula_claims, "seeds", lambda *_: [run] * 3)
    claim = curricula_claims.PAPER.claims[name]
    assert claim.verdict(claim.estimate("")) == label


def test_a_swaps_layer_is_chosen_on_other_pairs_than_score_it(monkeypatch):
    task, model = Modexp(), fresh_run(Modexp(), layers=4).model
    fit, test = train.held_out(task, 600, "train"), train.held_out(task, 300)

    def planted(model, task, fit, both, name, layer, shot):
        """Layer 1 works for training pairs alone, and layer 2 for held-out ones alone."""
        usable = probe._swapped_answers(task, both, name, shot)[1]
        pairs = zip(both.latents["a"][usable, 0], both.latents["b"][usable, 0], strict=True)
        follows = np.array([layer == 1 + (pair in task.test_pairs) for pair in pairs])
        return dict(learned=follows, random=0 * follows)

    monkeypatch.setattr(probe, "interchange", planted)
    found = curricula.swaps(model, task, fit, test, 20)
    assert (found["choose"], found["learned"]) == ([0, 1, 0], [0, 0, 1])
    assert curricula_claims.swap(dict(swaps=found)) == dict(choose=1, learned=0, random=0, layer=1)


@pytest.mark.parametrize("page", claims.PAGES)
def test_a_page_agrees_with_the_results(page):
    text = (ROOT / page).read_text("utf-8")
    assert "<!-- end -->" in text
    assert claims.rewritten(page) == text, "run python experiments/claims.py"


@as_shipped
@pytest.mark.parametrize("name", [*curricula.CURRICULA, curricula.VANILLA])
def test_the_results_are_those_of_the_shipped_models_and_the_default_recipe(name):
    run, kept = train.read(study.RESULTS / f"{name}-seed1.pt"), curricula_claims.seeds("", name)[0]
    assert run.recipe == fresh_run(run.task, seed=1).recipe
    batch = train.held_out(run.task, 200, "mismatch" if run.task.m else "test")
    found = train.evaluate(run.model, run.task, batch)["accuracy_by_shot"]
    assert found == pytest.approx(kept.get("mismatch", kept["test"])["model"], abs=0.14)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "runs"),
    [
        (curricula, "4-4-16-seed1 p83-10-*"),
        (task_transfer, "[!ps]*-seed11 paper-graft-* scale1*11"),
    ],
)
def test_a_study_makes_results_like_the_shipped_ones(script, runs, run_cheaply, monkeypatch):
    monkeypatch.setattr(study, "RESULTS", Path("results"))
    for name in ("SIZE", "FIT"):
        monkeypatch.setattr(script, name, 60, raising=False)
    script.main(runs)
    paths = list(Path("results").glob("*.json"))
    assert len(paths) > 1
    for path in paths:
        made, shipped = (json.loads(p.read_text()) for p in (path, ROOT / "experiments" / path))
        assert made.keys() - {"swaps"} == shipped.keys() - {"interchange", "swaps"}
        for part in ("task", "model"):
            assert made["settings"][part].items() >= shipped["settings"][part].items()
    assert sorted(study.finished()) == sorted(path.stem for path in paths)
    assert "none of the runs" in refusal(script.main, ["5-5-14*"])


@pytest.mark.slow
def test_every_figure_of_the_results_draws_and_is_on_a_page():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text, figures = "".join(page.read_text("utf-8") for page in pages), claims.figures()
    assert {*figures} == {path.stem for path in ROOT.glob("docs/figures/*")}
    for name, rows in figures.items():
        plots.figure(rows)
        assert f"figures/{name}.png" in text


def test_a_run_is_timed_between_its_evaluations():
    run = dict(log=dict(step=[0, 100, 200, 300], loss=[2.0, 1.0, 0.6, 0.9]))
    found = [transfer_claims.updates_to(run, goal) for goal in (1.0, 0.9, 0.5, 3)]
    assert found == pytest.approx([100, 125, 300, 1])
    assert verdicts.ratio([800, 400, 7], [100, 100]).value == pytest.approx(2.5)


def test_a_mix_of_markov_chains_scores_each_sequence_at_its_own_query():
    mixed, tasks_ = task_transfer.Mixed("markov"), (Markov(n=2), Markov(n=3))
    batch = mixed.sample(rng(), 2000)
    assert batch.at.tolist() == [41, 42]
    assert batch.y.sum((1, 2)) == pytest.approx(np.ones(2000), abs=1e-5)
    for shot, task in enumerate(tasks_):
        own = batch.take(batch.y[:, shot].sum(1) > 0)
        assert len(own.x) == pytest.approx(1000, abs=100)
        own.x = own.x[:, : 42 + shot]
        losses = mixed.loss(task.ideal(own).repeat(1, 2, 1), own.y).mean(0)
        alone = train.baselines(task, train.held_out(task, 2000))["ideal_loss"]
        assert (losses[shot], losses[1 - shot]) == pytest.approx((alone, 0), abs=0.05)
    assert torch.equal(train.held_out(mixed, 9).x, train.held_out(Markov(n=3), 9).x)


def test_a_mix_of_regressions_keeps_each_answer_with_its_examples():
    batch = task_transfer.Mixed("regression").sample(rng(), 400)
    x, y = batch.x[:, 0::2], torch.cat([batch.x[:, 1::2, :1], batch.y], 1)
    linear = (x @ torch.linalg.lstsq(x, y).solution - y).abs().amax((1, 2)) < 1e-3
    assert torch.equal(linear, (y < 0).any(1)[:, 0])
    assert linear.sum() == pytest.approx(200, abs=40)


def test_the_formulas_have_the_losses_that_algebra_gives():
    """One gradient step of the best size leaves (d + 1) / (N + d + 1) of the loss."""
    batch = train.held_out(Regression(), 20_000)
    y, found = batch.y.flatten(), task_transfer.formulas(batch)
    losses = [float((answer - y).square().mean() / y.square().mean()) for answer in found.values()]
    assert losses == pytest.approx([1, 4 / 24, 0], abs=0.01)


@posix
@as_shipped
@pytest.mark.parametrize("config", CONFIGS[:2])
def test_the_literal_baseline_is_the_same_model(config):
    from experiments import speed

    model, x = model_and_input(config)
    torch.testing.assert_close(speed.Literal(model)(x), model(x))


@posix
def test_the_benchmark_reads_the_time_to_the_goal_from_the_log(monkeypatch, capsys):
    from experiments import speed

    scores = [(0, 0.1, 1), (250, 0.991, 1), (500, 0.98, 0.5)]
    rows = [dict(step=n, seconds=n / 10, zero_shot=z, last_shot=last / 2) for n, z, last in scores]
    monkeypatch.setattr(train, "fit", lambda *_, **__: types.SimpleNamespace(rows=rows))
    speed.main("--curricula 10-10-4,0-0-24 --seeds 7")
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| 10-10-4 | 7 | 250 | 25 | 500 | 0.980 |",
        "| 0-0-24 | 7 | never | never | 500 | 0.250 |",
    ]


@posix
@pytest.mark.slow
def test_the_benchmark_prints_a_row_for_each_contender():
    result = shell("experiments/speed.py", "--only regression --turns 1")
    assert re.findall(r"regression \| quick \| (\w+)", result.stdout) == ["ours", "literal"]
