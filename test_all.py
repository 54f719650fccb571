"""Every test, in sections that follow the files. Each checks an answer against an independent one.

pytest test_all.py                                      # about a minute
pytest test_all.py -m "slow or not slow"                # and the slow ones
pytest test_all.py -m "not slow and not as_shipped"     # after you have changed the model
"""

import ast
import contextlib
import copy
import csv
import ctypes
import errno
import glob
import itertools
import json
import math
import ntpath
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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path, PureWindowsPath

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
from experiments import (
    baselines,
    claims,
    costs,
    curricula,
    findings,
    race,
    study,
    task_transfer,
    verdicts,
)
from model import MLP, Config, HookAt, Transformer
from nanoicl import (
    building,
    checkpoint,
    checks,
    cli,
    files,
    goals,
    logs,
    machine,
    muon,
    older,
    replay,
    starting,
    stats,
    store,
    waiting,
)
from tasks import Batch, Compose, Markov, Modexp, Regression, Task, UserError, flag

ROOT = Path(__file__).parent
TINY = "--steps 2 --eval-every 2 --eval-size 16 --batch-size 8 --device cpu"
SMALL_MODEXP = "--task modexp --p 11 --curriculum 3-3-2 --width 16 --layers 2"
SMALL_MODEXP += " --mixed-precision false"
EVERY_TASK = ["--task markov --context 8", "--task regression --examples 4", SMALL_MODEXP]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and file locks")
linux = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
as_shipped, slow = pytest.mark.as_shipped, pytest.mark.slow


@pytest.fixture(autouse=True)
def own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # waiting for the disk is slow
    monkeypatch.setattr(waiting, "PATIENCE", math.inf)  # No output may depend on the clock.
    torch.set_num_threads(1)
    known = dict(tasks.TASKS)
    yield
    tasks.TASKS.clear()  # of the tasks that the test has defined
    tasks.TASKS.update(known)


@pytest.fixture
def drawn(monkeypatch):
    """The rows of each figure that a command would draw. Drawing is slow, and tested apart."""
    figures = []
    monkeypatch.setattr(plots, "draw", lambda rows, suffix: figures.append(rows) or b"")
    return figures


def rng(seed=0):
    return np.random.default_rng(seed)


def tiny(flags, *more):
    """Run train.py for two steps."""
    train.main([*TINY.split(), *flags.split(), *more])


def fit(task, **settings):
    """train.fit for a few steps."""
    return train.fit(task, **dict(steps=2, eval_size=16, batch_size=8, device="cpu") | settings)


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


def contents(folder="."):
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in paths}


def pretrained(name):
    return train.load(ROOT / "pretrained" / f"{name}.pt")


def saved(run, path):
    store.save(Path(path), checkpoint.contents(run))


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


def ys(panel):
    """A panel's lines, by name, if each has one seed."""
    return {name: list(y) for name, [(_, y)] in panel["series"].items()}


# tasks.py: Markov chains -------------------------------------------------------------------------


def test_the_plain_two_gram_is_the_sequence_that_markov_draws():
    for seed in range(20):
        batch = Markov(answers="all").sample(rng(seed), 1)
        assert tasks.two_gram(rng(seed), 42) == batch.x[0].tolist()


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
    assert all(each.isfinite() for each in task.metrics(torch.zeros(1, 1, 3), batch).values())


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
    last_tokens = batch.x[:, -1] + (3 * batch.x[:, -2] if n == 3 else 0)
    assert batch.latents["query"][:, -1].tolist() == last_tokens.tolist()
    assert np.bincount(batch.x[:, 0]) / 6000 == pytest.approx(1 / 3, abs=0.02)
    confidence, guess = task.ideal(batch).exp().max(-1)
    assert (guess == batch.y).float().mean(0) == pytest.approx(confidence.mean(0), abs=0.025)


def test_the_lower_orders_against_a_hand_count():
    x = torch.tensor([[0, 1, 2, 1, 1, 0, 1]])  # A 1 is followed by 2, 1 and 0, and "0 1" by 2.
    every = Markov(n=3, context=5, answers="all", alpha=0.3).simpler(Batch(x, None, None, None))
    found = {name: logits[0, -1].exp().tolist() for name, logits in every.items()}
    assert found["counting symbols"] == pytest.approx([3, 5, 2])
    assert found["counting 2-grams"] == pytest.approx([1.9, 1.9, 1.9])  # 3 rows' alpha

    x = torch.tensor([[0, 1, 2, 1, 1, 0, 1], [0, 1, 2, 1, 1, 2, 2]])  # "2 2" has never occurred.
    last = Markov(n=3, context=5, alpha=0.3).simpler(Batch(x, None, None, None))
    found = {name: logits[:, 0].exp().numpy() for name, logits in last.items()}
    assert found["counting symbols"] == pytest.approx(np.array([[2, 4, 2], [1, 1, 1]]))
    assert found["counting 2-grams"] == pytest.approx(np.array([[0, 1, 1], [0, 0, 0]]) + 0.9)
    assert len(Markov(n=5).simpler(train.held_out(Markov(n=5), 2))) == 4


def test_a_lower_order_has_the_alpha_of_every_row_that_it_merges():
    task = Markov(n=4, context=9, answers="all", alpha=0.3)
    batch = task.sample(rng(), 5)
    found = task.simpler(batch)
    for order, rows in [(2, 9), (3, 3)]:  # Of the 27 rows, so many share the nearest parents.
        counts = task.counts(batch, nearest=order - 1)
        assert found[f"counting {order}-grams"].exp() == pytest.approx(counts + rows * 0.3, 1e-5)


# tasks.py: regression, and pools -----------------------------------------------------------------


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
    assert task.summary({"loss": torch.tensor([[1.0], [900], [2]])}) == {"median_loss": 2}


def test_the_projection_is_beta_times_the_query():
    for answers in ("last", "all"):
        batch = Regression("cube", answers=answers).sample(rng(), 9)
        assert batch.latents["projection"] == pytest.approx(
            np.cbrt(batch.y[..., 0].numpy()), rel=1e-4
        )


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


def test_two_examples_leave_one_of_three_dimensions_unknown():
    task = Regression(examples=2)
    found = train.baselines(task, train.held_out(task, 20_000))
    assert found == pytest.approx(dict(chance_loss=3, ideal_loss=1), rel=0.06)


@pytest.mark.parametrize("answers", ["last", "all"])
def test_with_noise_the_ideal_is_ridge_regression(answers):
    from sklearn.linear_model import Ridge

    task = Regression(examples=5, answers=answers, noise=0.7)
    batch = task.sample(rng(), 5)
    for sequence, ideal in zip(batch.x.double().numpy(), task.ideal(batch)[..., 0], strict=True):
        x, y, solver = sequence[0::2], sequence[1::2, 0], Ridge(0.49, fit_intercept=False)
        wanted = [0] + [solver.fit(x[:k], y[:k]).predict(x[[k]])[0] for k in range(1, 6)]
        assert ideal.tolist() == pytest.approx(wanted[-len(ideal) :], abs=1e-4)
    many = task.sample(rng(), 20_000)
    assert (many.y[..., 0].numpy() - many.latents["projection"]).std() == pytest.approx(0.7, 0.02)
    assert Regression("quad", noise=0.7).ideal(batch) is None


def test_ridge_regression_needs_no_more_memory_than_its_examples(monkeypatch):
    sizes, solve = [], torch.linalg.solve
    monkeypatch.setattr(torch.linalg, "solve", lambda a, b: sizes.append(a.numel()) or solve(a, b))
    for task in (Regression(d=64, examples=3, noise=1), Regression(d=3, examples=64, noise=1)):
        task.ideal(task.sample(rng(), 5))
    assert sizes == [5 * 3 * 3] * 2


@pytest.mark.parametrize(("link", "noise"), [("lin", 2), ("cube", 0), ("cube", 40)])
def test_one_gradient_step_has_the_best_size_for_its_noise(link, noise):
    task = Regression(link, d=2, examples=4, noise=noise)
    batch = task.sample(rng(), 300_000)
    step = task.simpler(batch)["one gradient step"]
    slope = (step * batch.y).sum() / step.square().sum()
    assert slope == pytest.approx(1, abs=0.05 if link == "lin" else 0.2)  # A cube has long tails.


def test_the_simpler_regressions_against_a_hand_count():
    x = torch.tensor([[[1.0, 2], [3, 0], [0, 1], [5, 0], [2, 4]]])  # x y x y x
    batch = Batch(x, None, torch.tensor([0, 4]), None)
    found = {}
    for link in ("lin", "quad", "cube"):
        [output] = Regression(link, d=2, examples=2, noise=2).simpler(batch).values()
        found[link] = output.flatten().tolist()
    along_the_gradient = 3 * (1 * 2 + 2 * 4) + 5 * (1 * 4)
    assert found["lin"] == pytest.approx([0, along_the_gradient / (2 + 3 + 4)])
    assert found["cube"] == pytest.approx([0, along_the_gradient / (2 + 37 / 3 + 4 / 216)])
    assert found["quad"] == pytest.approx([5, (3 + 5 + 5 * 2) / (2 + 5) * 10])


@as_shipped
def test_averaging_the_ys_is_the_plateau_of_quad_from_scratch():
    model, task = pretrained("regression-quad")
    batch = train.held_out(task, 1000)
    [average] = task.simpler(batch).values()
    apart = (train.predict(model, batch.x, batch.at) - average).square().mean()
    assert apart < 0.1 * batch.y.square().mean()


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


def test_a_pool_is_drawn_once(monkeypatch):
    counts, tables = [], Markov.tables
    monkeypatch.setattr(Markov, "tables", lambda *args: counts.append(args[2]) or tables(*args))
    fit(Markov(context=5, pool=777))
    assert counts.count(777) == 1


# tasks.py: compositions --------------------------------------------------------------------------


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
    assert {b for _, b in task.train_pairs} == set(usual.every_b)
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


def test_vanilla_has_no_mismatch():
    with pytest.raises(UserError, match="0-0-24 has none"):
        train.held_out(Modexp(curriculum="0-0-24"), 10, "mismatch")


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


def test_modexps_counterfactual_against_pow():
    task = Modexp()
    ours, donor = (task.sample(rng(seed), 30) for seed in (0, 1))
    assert (task.counterfactual(ours.latents) == ours.y.numpy()).all()
    swapped = task.counterfactual(ours.latents | {"inner": donor.latents["inner"]})[:, 20]
    b, a, x = (
        batch.latents[k][:, 20].tolist() for batch, k in [(ours, "b"), (donor, "a"), (donor, "x")]
    )
    assert swapped.tolist() == [pow(b[i], a[i] ** x[i], 59) for i in range(30)]


@pytest.mark.parametrize(("m", "n"), [(4, 4), (0, 12), (7, 14)])
def test_compose_against_a_look_up_by_hand(m, n):
    task = Compose(curriculum=f"{m}-{m}-{n}")
    (fs, gs, _), batch = task.tables(), task.sample(rng(), 50, "test")
    for i, sequence in enumerate(batch.x.tolist()):
        a, b = (batch.latents[name][i, 0] for name in "ab")
        f, g, xs = fs[a], gs[b], sequence[::2]
        blocks = xs[:m], xs[m : 2 * m], xs[2 * m :]
        wanted = (
            [f[x] for x in blocks[0]] + [g[x] for x in blocks[1]] + [g[f[x]] for x in blocks[2]]
        )
        assert sequence[1::2] == batch.y[i].tolist() == wanted
        assert batch.latents["inner"][i, 2 * m :].tolist() == [f[x] for x in blocks[2]]
        assert (a, b) in set(task.test_pairs) - set(task.train_pairs)
        rounds = [block[start : start + 6] for block in blocks for start in range(0, 14, 6)]
        assert all(
            len(set(each)) == len(each) for each in rounds
        )  # no x again before all have come
    assert (task.counterfactual(batch.latents) == batch.y.numpy()).all()


def test_a_composition_of_ones_own_is_its_tables():
    class Shifts(Compose):
        def tables(self):
            f, g = ((np.arange(6) + np.arange(count)[:, None]) % 6 for count in (6, 4))
            return f, g, f

    task = Shifts()
    batch = train.held_out(task, 100)
    a, b, x = (batch.latents[name][:, 8:] for name in "abx")
    assert ((x + a + b) % 6 == batch.y[:, 8:].numpy()).all()
    assert (task.ideal(batch).argmax(-1) == batch.y)[:, 8:].all()
    assert [len({*side}) for side in zip(*task.train_pairs, strict=True)] == [6, 4]
    wrong = train.held_out(task, 100, "mismatch").latents
    assert [{*wrong[name][:, 0]} for name in "ab"] == [{*range(6)}, {*range(4)}]
    ingredients = [batch.latents[name] for name in task.ingredients["inner"]]
    assert (sum(ingredients) % 6 == batch.latents["inner"]).all()
    assert Compose(symbols=5, functions=9).shape == (5, 5, 24)
    with pytest.raises(UserError, match="--symbols"):
        Shifts(symbols=5)
    with pytest.raises(UserError, match="tables"):
        Shifts.tables = lambda self: (np.ones((3, 6), int) * 6,) * 3
        Shifts()


@pytest.mark.parametrize(("symbols", "functions"), [(2, 12), (3, 12), (4, 30), (6, 12)])
def test_no_held_out_pair_has_the_tables_of_a_training_pair(symbols, functions):
    task = Compose(symbols, functions)
    test, seen = (
        {(*task.f[a], *task.g[b]) for a, b in pairs}
        for pairs in (task.test_pairs, task.train_pairs)
    )
    assert test and not test & seen
    assert {a for a, _ in task.train_pairs} == {b for _, b in task.train_pairs} == {*task.every_a}


def test_what_a_model_can_do_without_composing():
    task = Compose(curriculum="2-2-3")
    batch = train.held_out(task, 20)
    [found] = task.simpler(batch).values()
    torch.testing.assert_close(found[:, :4], task.ideal(batch)[:, :4])
    for sequence, chances in zip(batch.x[:, 8:].tolist(), found[:, 4:].exp(), strict=True):
        stories = [g[f[sequence[::2]]].tolist() for f in task.f for g in task.g]
        for shot in range(3):
            votes = [ys[shot] for ys in stories if ys[:shot] == sequence[1::2][:shot]]
            assert chances[shot].tolist() == pytest.approx(np.bincount(votes, None, 6) / len(votes))
    vanilla = Compose(curriculum="0-0-12")  # It guesses six times, and then copies six times.
    found = train.references(vanilla, train.held_out(vanilla, 20))
    assert found["simpler_loss"] == pytest.approx(math.log(6) / 2, abs=1e-5)


@pytest.mark.parametrize("name", ["markov", "regression", "compose", "modexp"])
def test_the_example_is_seeded_and_plain_ascii(name, capsys):
    texts = []
    for seed in "001":
        tasks.main(["--task", name, "--seed", seed])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].isascii()


def test_the_example_shows_its_own_counts_and_the_split_that_was_asked_for(capsys):
    tasks.main("--answers all --context 9".split())
    text = capsys.readouterr().out
    tokens, counts = (
        [int(word) for word in re.findall(r"\d+", re.search(f"(?m){start} .*", text)[0])]
        for start in ("^token", "in the context")
    )
    followers = [after for before, after in itertools.pairwise(tokens) if before == tokens[-1]]
    assert followers and counts == [followers.count(symbol) for symbol in range(3)]
    tasks.main("--task compose --split mismatch-a".split())
    assert len({*re.search(r"(?m)^a +(\d.*)", capsys.readouterr().out)[1].split()}) == 2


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


@as_shipped
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("vectors", [False, True])
def test_the_model_equals_the_literal_equations(config, vectors):
    model, x = model_and_input(config, vectors)

    def with_gradients(output):
        loss = output.sin().sum()
        return output, torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)

    literal = literally(model, x[1])
    for at in (slice(None), torch.tensor([2, 7])):
        ours, wanted = with_gradients(model(x, at)[1]), with_gradients(literal[at])
        torch.testing.assert_close(ours, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_later_token_never_changes_an_earlier_output(config):
    model, x = model_and_input(config)
    for t in range(8):
        other = x.clone()
        other[:, t] = (other[:, t] + 1) % 3
        before, after = model(x), model(other)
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
    written = seen[1, "z"] @ (attn.O if config.standard else attn.W_OV)
    torch.testing.assert_close(written, seen[1, "pattern"] @ h @ attn.W_OV)
    assert ((1, "mlp") in seen) == bool(config.mlp)


@as_shipped
def test_the_spread_of_the_initial_weights():
    model = starting.start(Modexp(), train_goal="", steps=1, init_scale=3, zero_init=False).model
    for weight in (model.unembed, model.blocks[1].attn.Q, model.blocks[1].mlp.W2):
        assert weight.var().item() == pytest.approx(3**2 / (3 * weight.shape[-2]), rel=0.1)
    assert model.embed.table.var().item() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("config", [Config(), Config("onehot"), Config(d_out=5, heads=3, mlp=1)])
def test_every_default_of_config_gives_a_model(config):
    assert Transformer(config)([[0, 1, 2]]).shape == (1, 3, config.d_out)


@pytest.mark.parametrize("config", CONFIGS[1:3])
def test_the_model_compiles_without_graph_breaks(config):
    model, x = model_and_input(config)
    at = torch.tensor([2, 7])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, at), model(x, at))


def test_hooks_apply_in_turn_and_one_that_misses_is_refused():
    model, x = model_and_input(CONFIGS[0])
    hooks = [HookAt(1, "resid", lambda h: h + 1), lambda *_: None, HookAt(1, "resid", torch.neg)]
    torch.testing.assert_close(model(x, hook=hooks), -model(x) - model.unembed.sum(0))
    for layer, site in [(2, "z"), (-1, "z"), (0, "mlp"), (0, "residual")]:
        with pytest.raises(ValueError, match=site):
            model(x, hook=HookAt(layer, site, torch.neg))
        with pytest.raises(UserError, match=site):
            train.predict(model, x, slice(None), HookAt(layer, site, torch.neg))


@pytest.mark.parametrize("part", [np.s_[:, :, :1], np.s_[:1], np.s_[..., :1], np.s_[0]])
def test_a_hook_that_returns_another_shape_is_refused(part):
    model, x = model_and_input(CONFIGS[0])
    with pytest.raises(UserError, match=r"\(2, 2, 8, 12\)"):
        train.predict(model, x, slice(None), HookAt(0, "z", lambda z: z[part]))


def test_imports_run_one_way():
    """Those for annotations too. So model.py stands alone, and plots.py needs no torch."""
    plumbing = [
        "cli",
        "files",
        "older",
        "logs",
        "goals",
        "stats",
        "muon",
        "waiting",
        "sharing",
        "replay",
        "machine",
        "store",
        "checks",
    ]
    paths = [ROOT / "model.py", *(ROOT / "nanoicl" / f"{name}.py" for name in plumbing)]
    paths += [ROOT / "plots.py", ROOT / "tasks.py"]
    runs = ["recipe", "run", "building", "checkpoint", "scores", "starting", "folders"]
    runs += ["comparison"]
    paths += [ROOT / "nanoicl" / f"{name}.py" for name in runs]
    paths += [ROOT / f"{name}.py" for name in ("train", "probe", "transfer")]
    assert {*ROOT.glob("nanoicl/[a-z]*.py")} <= {*paths}
    for i, path in enumerate(paths):
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", "") or ""
                names = [each.name for each in node.names if module in ("", "nanoicl")]
                named |= {*module.split("."), *names}
        assert not named & {later.stem for later in paths[i + 1 :]}, path.name
        if path.stem == "plots":
            assert not named & {"torch", "model", "machine", "store", "checks"}


# model.py, after a student's edit ----------------------------------------------------------------


def edit_model(monkeypatch, *changes):
    """Use a model.py in which each (old, new) piece of text has been replaced."""
    text, module = (ROOT / "model.py").read_text(), types.ModuleType("edited")
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    monkeypatch.setitem(sys.modules, "edited", module)
    exec(text, vars(module))
    module.HookAt, module.Misfit = HookAt, train.Misfit
    module.rotate = runpy.run_path(ROOT / "docs/exercises/solutions.py")["rotate"]
    monkeypatch.setattr(building, "Transformer", module.Transformer)


def rotary(rows):
    lines = ["t = torch.arange(T, device=x.device)", f"q, k = rotate(q, {rows}), rotate(k, t)"]
    return "scores = einsum(", "\n        ".join([*lines, "scores = einsum("])


GELU, LEAK = ("F.relu(", "F.gelu("), (".triu(1)", ".triu(2)")
DROPOUT = "F.relu(x @ self.W1)", "F.dropout(F.relu(x @ self.W1), 0.5, self.training)"


@as_shipped
@pytest.mark.parametrize("edit", [GELU, rotary("t[at]")])
def test_an_edit_is_what_trains_and_old_weights_are_then_refused(edit, monkeypatch):
    task, settings = Regression(examples=4), dict(steps=4, clip=0, init_scale=2, out="a")
    plain = flat(fit(task, save="a.pt", **settings).model.state_dict())
    edit_model(monkeypatch, edit)
    assert "--anyway" in refusal(probe.main, ["shots", "a.pt"])
    with pytest.raises(UserError, match="--anyway"):
        fit(task, resume=True, **settings)
    assert torch.equal(flat(train.load("a.pt", anyway=True)[0].state_dict()), plain)

    run = fit(task, save="a.pt", **settings)  # the same command trains the new code
    model = building.untrained(run.model.config)
    wanted = by_the_book(model, run, torch.optim.AdamW(model.parameters(), weight_decay=0))
    assert (flat(weights("a.pt")) - wanted).norm() < 1e-3 < (plain - wanted).norm()


@as_shipped
@pytest.mark.parametrize(
    ("edit", "flags", "sound"),
    [
        (LEAK, "--answers all", False),
        (LEAK, SMALL_MODEXP, False),  # whose blocks start by adding nothing
        (LEAK, "--answers last", True),  # no token comes after that answer
        (rotary("t[: q.shape[2]]"), "--answers last", False),  # the query turns as position 0
        (rotary("t[at]"), "--answers last", True),
    ],
)
def test_an_answer_must_be_the_models_own_and_see_no_later_token(edit, flags, sound, monkeypatch):
    edit_model(monkeypatch, edit)
    if not sound:
        assert "--anyway" in refusal(tiny, f"{flags} --steps 0")
        assert os.listdir() == []
    tiny(f"{flags} --steps 0 --out a" + " --anyway" * (not sound))
    assert len(log("a")) == 1


@as_shipped
def test_rounding_does_not_make_a_witness_refuse_even_a_touchy_model():
    """Rounding moves some of these models' outputs by over a thousandth. float64 stands for it."""
    x = torch.randint(3, (4, 40), generator=torch.Generator().manual_seed(0))
    for seed in range(8, 12):
        model = building.untrained(Config(layers=12, width=32, init_scale=20), seed)
        elsewhere = copy.deepcopy(model).double()(x).float().detach()
        assert checks.agrees(model, dict(x=x, at=slice(None), outputs=elsewhere))
        assert not checks.agrees(model, dict(x=x, at=slice(None), outputs=-elsewhere))


@as_shipped
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_dropout_is_for_training_follows_the_seed_and_resumes_exactly(device, monkeypatch):
    task, how = Regression(examples=4), dict(steps=4, device=device)
    plain = fit(task, out="plain", **how)
    edit_model(monkeypatch, DROPOUT)
    run = fit(task, out="whole", **how)
    assert run.rows[0] == plain.rows[0] and run.rows[-1]["loss"] != plain.rows[-1]["loss"]
    torch.manual_seed(99)
    with interrupted_at(3), pytest.raises(SystemExit, match="step 3"):
        fit(task, out="broken", **how)
    fit(task, out="broken", resume=True, **how)
    assert_same_run("whole", "broken")


@as_shipped
def test_buffers_update_and_a_frozen_weight_stays_frozen(monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)
    more = "self.W1.requires_grad_(False)\n        self.stats = nn.BatchNorm1d(config.mlp * D)\n"
    line, neurons = "self.squared =", (DROPOUT[0], "self.stats((x @ self.W1).mT).mT")
    edit_model(monkeypatch, (line, f"{more}        {line}"), neurons)
    task = Modexp(11, "3-3-2")
    before, after = (f(task, width=16).model.blocks[0].mlp for f in (starting.start, fit))
    assert (before.stats.weight == 1).all() and torch.equal(before.W1, after.W1)
    assert after.stats.running_mean.abs().max() > 1e-3


@as_shipped
def test_an_analysis_whose_hook_is_never_called_reports_nothing(monkeypatch):
    edit_model(
        monkeypatch, ('hook(self.layer, "pattern", scores.softmax(-1))', "scores.softmax(-1)")
    )
    tiny("--out a")
    assert "on_parents" not in log("a")[0]
    for name in ("attention", "induction", "look"):
        assert '"pattern"' in refusal(probe.main, [name, "a", "--size=10"])


@as_shipped
def test_w_qk_is_not_the_scores_under_rotary_positions(monkeypatch):
    x = train.held_out(Markov(), 4).x
    assert not probe.qk_caveat(starting.start(Markov()).model, x)
    edit_model(monkeypatch, rotary("t[at]"))
    assert probe.qk_caveat(starting.start(Markov()).model, x)


# train.py: learning ------------------------------------------------------------------------------


@slow
def test_the_owners_commands():
    for words in ("--task markov --n 2 --save ckpt.pt", "--task markov --n 3 --init ckpt.pt"):
        result = shell("train.py", f"{words} --steps 3", PYTHONIOENCODING="cp1252")
        errors = re.sub(r"  \.\.\. .*\n", "", result.stderr)  # A slow machine shows its progress.
        assert (result.returncode, errors, result.stdout.isascii()) == (0, "", True)
    runs = sorted(Path("runs").iterdir())
    assert [run.name for run in runs] == ["markov-n2-steps3", "markov-n3-steps3-from-ckpt"]
    assert (log(runs[1])[-1]["sequences"], train.load(runs[1])[1]) == (192, Markov(n=3))


@slow
def test_a_short_run_finds_the_induction_circuit():
    how = dict(steps=500, batch_size=32, eval_every=500, eval_size=100)
    first, *_, last = fit(Markov(context=12, answers="all"), **how).rows
    assert last["ideal_loss"] < last["loss"] < last["ideal_loss"] + 0.08 < last["simpler_loss"]
    assert np.max(last["on_parents"]) > 0.4 > np.max(first["on_parents"])
    assert np.max(last["on_matches"]) > 0.85 > np.max(first["on_matches"])


@slow
def test_regression_learns_the_copying_head():
    train.main("--task regression --d 2 --examples 8 --steps 3000 --eval-every 3e3 --out a".split())
    assert log("a")[-1]["relative_loss"] < 0.2
    assert log("a")[-1]["parent_attention"][0][0] > 0.5


@slow
def test_compose_learns_to_compose_and_uses_its_inner_value():
    run = train.fit(task := Compose())
    test = train.held_out(task, 500)
    fitted = probe.fitting_set(task, 2000, test)
    both = (probe.at_shots(batch, [8]) for batch in (fitted, test))
    read = probe.decode(run.model, *both, ["inner"], task.ingredients)["inner"]
    swap = probe.interchange(run.model, task, fitted, test, "inner", steps=100)
    assert run.rows[-1]["zero_shot"] > 0.9
    assert max(read[f"layer {i}"].mean() for i in range(5)) > read["ingredients"].mean() + 0.15
    assert swap["learned"].mean() > swap["random"].mean() + 0.2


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
        run = starting.start(task, "paper")
        recipe, config = run.recipe, run.model.config
        assert (config.arch, config.layers, config.heads, config.mlp) == ("onehot", 2, heads, mlp)
        assert (recipe.steps, recipe.batch_size, recipe.labels) == (steps, 64, "sampled")
        assert [train.learning_rate(recipe, s) for s in (0, steps // 2, steps)] == pytest.approx(
            [5e-4, 2.5e-4, 0]
        )
    run = starting.start(Modexp(), "paper")
    recipe, config = run.recipe, run.model.config
    assert (config.layers, config.heads, config.width) == (8, 8, 128)
    assert (recipe.steps * 512, recipe.batch_size, recipe.weight_decay) == (2e8, 512, 0)
    assert (
        recipe.optimizer,
        train.learning_rate(recipe, 0),
        train.learning_rate(recipe, 300_000),
    ) == ("adamw", 7.5e-4, 7.5e-4)


def by_the_book(model, run, optimizer, clip=math.inf):
    """The weights after a run's batches, from the loop of every tutorial, on model(x) itself."""
    for step, (x, y, at, shares) in enumerate(train.batches(replace(run, step=0))):
        optimizer.param_groups[0]["lr"] = train.learning_rate(run.recipe, step)
        optimizer.zero_grad()
        losses = run.task.loss(model(x)[:, at], y)
        (losses * shares).sum(1).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return flat(model.state_dict())


@pytest.mark.parametrize(
    ("task", "size", "clip"),
    [(Markov(context=6), 8, 0), (Regression(examples=4), 3, 1e-7), (Modexp(11, "3-3-2"), 3, 0)],
)
def test_the_loop_against_the_one_in_every_tutorial(task, size, clip, monkeypatch):
    """In one slice or three. A tiny --clip shrinks Adam's steps, since they meet its epsilon."""
    in_slices(monkeypatch, size)
    plain = dict(optimizer="adamw", schedule="cosine", weight_average=0, mixed_precision=False)
    run = fit(task, steps=4, weight_decay=3, clip=clip, **plain)
    model = train.load(run.path / "snapshots/step-0000000.pt")[0]
    start = flat(model.state_dict())
    wanted = by_the_book(
        model, run, torch.optim.AdamW(model.parameters(), weight_decay=3), clip or math.inf
    )
    assert (flat(run.model.state_dict()) - wanted).norm() < 0.01 * (wanted - start).norm()


def test_orthogonalise_against_the_svd():
    torch.manual_seed(0)
    for shape in [(3, 24, 8), (8, 24)]:
        g = torch.randn(shape)
        U, _, Vh = torch.linalg.svd(g, full_matrices=False)
        middle = U.mT @ muon.orthogonalise(g) @ Vh.mT
        torch.testing.assert_close(middle, torch.eye(8).expand_as(middle), rtol=0.35, atol=1e-4)


def test_muon_against_its_definition():
    """Two steps, on two weights that share a stack and one that is wider than it is tall."""
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(2, 8, 4), (2, 8, 4), (4, 16)]]
    wanted, averages = [w.detach().clone() for w in ours], [0, 0, 0]
    optimizer = muon.Muon(ours, weight_decay=0.5)
    optimizer.param_groups[0]["lr"] = 0.1
    for _ in range(2):
        for i, (weight, gain) in enumerate(zip(ours, [1, 1, 2], strict=True)):
            weight.grad = torch.randn(weight.shape)
            averages[i] = 0.92 * averages[i] + 0.08 * weight.grad
            direction = muon.orthogonalise(0.92 * averages[i] + 0.08 * weight.grad)
            wanted[i] = (1 - 0.4 * 0.5) * wanted[i] - 0.4 * gain * direction
        optimizer.step()
    torch.testing.assert_close([w.detach() for w in ours], wanted, rtol=0, atol=1e-4)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest():
    run = starting.start(Compose())
    optimizers = train.make_optimizers(run.model, run.recipe)
    ours, adamw = (set(optimizer.param_groups[0]["params"]) for optimizer in optimizers)
    assert adamw == {*run.model.embed.parameters(), run.model.unembed}
    assert ours == set(run.model.parameters()) - adamw


def test_normuon_moves_every_neuron_equally_far():
    torch.manual_seed(0)
    gradient, steps = torch.randn(4, 16) * torch.arange(1, 17), []
    for even in (False, True):
        weight = torch.nn.Parameter(torch.zeros(4, 16))
        weight.grad = gradient.clone()
        optimizer = muon.Muon([weight], 0, even)
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()
        steps.append(weight.detach())
    plain, even = steps
    wanted = plain / plain.norm(dim=0) * plain.norm() / 4  # 16 equal columns
    torch.testing.assert_close(even, wanted, rtol=0, atol=1e-4)
    assert plain.norm(dim=0).max() > 3 * plain.norm(dim=0).min()
    model, recipes = Transformer(Config()), [train.Recipe(optimizer=o) for o in ("muon", "normuon")]
    assert [train.make_optimizers(model, recipe)[0].even for recipe in recipes] == [False, True]


def test_zero_init_makes_every_block_pass_the_stream_on():
    x = train.held_out(Compose(), 2).x
    for zero in (True, False):
        model = starting.start(Compose(), zero_init=zero).model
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
        flat(run.model.state_dict()) for run in (starting.start(task, width=16), exact, mixed)
    )
    assert b.dtype == torch.float32
    assert torch.equal(a, b) != native
    assert (a - b).norm() < 0.3 * (a - start).norm()


def test_the_hold_schedule():
    recipe = train.Recipe(steps=1000, lr=2, schedule="hold")
    rates = [train.learning_rate(recipe, step) for step in (0, 24, 49, 800, 900, 999)]
    assert rates == pytest.approx([0.04, 1, 2, 2, 1, 0.01])


def test_freeze():
    tiny("--freeze blocks.1.*,*.V --out run")
    before, after = weights("run/snapshots/step-0000000.pt"), weights("run")
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"unembed", "blocks.0.attn.Q", "blocks.0.attn.K", "blocks.0.attn.O"}


def test_labels_are_the_true_row_or_a_draw_from_it():
    runs = (starting.start(Markov(), labels=kind) for kind in ("soft", "sampled"))
    soft, sampled = (next(train.batches(run))[1] for run in runs)
    assert (soft.shape, sampled.shape) == ((64, 1, 3), (64, 1))
    assert soft.gather(2, sampled[..., None]).mean() > 0.7


def test_batches_differ_by_step_and_seed():
    runs = [starting.start(Regression(examples=2), seed=seed, steps=150) for seed in (0, 1)]
    assert len({x.numpy().tobytes() for run in runs for x, *_ in train.batches(run)}) == 300


def test_a_run_stops_at_its_goal_whatever_the_test_split_says():
    def sample(self, rng, batch_size, split="train"):
        batch = Relay.sample(self, rng, batch_size)
        return replace(batch, y=batch.y * 0 + (split == "test"))

    task = type("Mine", (Relay,), dict(sample=sample))()
    goal = dict(steps=50, eval_every=2, train_goal="accuracy=0.99", width=16, lr=0.01)
    run = fit(task, stop_at_goal=True, out="a", **goal)
    regular = [row["train_accuracy"] > 0.99 for row in run.rows if row["step"] % 2 == 0]
    assert regular[-4:] == [False, True, True, True]
    assert run.step < 50 and run.rows[-1]["accuracy"] < 0.01
    assert train.read("a").finished and logs.group([Path("a")])[0].finished
    assert [starting.start(Modexp(11), **s).recipe.stop_at_goal for s in ({}, {"steps": 9})] == [
        1,
        0,
    ]


def test_a_goal_that_a_new_model_meets_is_refused():
    task = slipped(lambda b: {}, metrics=lambda self, o, b: {"error": o.argmax(-1) != b.y})
    for goal in ("error=0.05", "loss=100"):
        with pytest.raises(UserError, match="must fall"):
            fit(task, train_goal=goal)
    recipe = train.Recipe(train_goal="loss=1,accuracy=0.5")
    for loss, accuracy, met in [(0.9, 0.4, False), (1.1, 0.6, False), (0.9, 0.6, True)]:
        assert train.meets_goal(recipe, dict(train_loss=loss, train_accuracy=accuracy)) == met


# train.py: evaluation, and hooks -----------------------------------------------------------------


def test_a_log_row_against_a_count_by_hand(monkeypatch):
    task = Modexp(11, "1-1-2")
    batch = train.held_out(task, 4)
    right = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 1], [0, 0, 0, 1], [0, 1, 0, 0]])
    output = 9 * torch.eye(11)[(batch.y + 1 - right) % 11]
    monkeypatch.setattr(train, "predict", lambda *_: output)
    row = train.evaluate(Transformer(Config()), task, batch)
    assert row["accuracy_by_shot"] == [0, 0.5, 0.25, 0.75]
    assert (row["zero_shot"], row["last_shot"]) == (0.25, 0.75)
    assert row["accuracy"] == pytest.approx((0 + 0.5 + 0.5) / 3)
    assert train.baselines(task, batch)["chance_loss"] == pytest.approx(math.log(11))


def test_the_references_against_a_count_by_hand():
    class Fixed(Regression):
        def ideal(self, batch):
            return torch.tensor([[[1.0], [0]], [[3], [2]]])

        def simpler(self, batch):
            early = torch.tensor([[[1.0], [-1]], [[3], [-1]]])  # the better by a plain mean
            return {"late": torch.tensor([[[-2.0], [2]], [[0], [4]]]), "early": early}

    y, weights = torch.tensor([[[1.0], [2]], [[3], [4]]]), torch.tensor([0.75, 0.25])
    found = train.references(Fixed(), Batch(None, y, None, weights))
    losses = dict(chance=0.75 * 5 + 0.25 * 10, ideal=0.25 * 4, late=0.75 * 9, early=0.25 * 17)
    assert found.pop("ability") == dict(
        metric="loss", level=4.25 - 3.25 / 4, scores=losses, version=2
    )
    assert found == dict(
        chance_loss=6.25,
        ideal_loss=1,
        simpler_loss=4.25,
        loss_by_shot_of_ideal=[0, 4],
        loss_by_shot_of_late=[9, 0],
        loss_by_shot_of_early=[0, 17],
    )


@pytest.mark.parametrize(
    ("task", "name"), [(Markov(n=3), "counting 2-grams"), (Compose(), "ignoring the subtasks")]
)
def test_a_line_of_the_log_names_the_best_simpler_algorithm(task, name):
    batch = train.held_out(task, 200)
    loss = task.loss(task.simpler(batch)[name], batch.target).mean(0) @ batch.weights
    row = dict(step=0, loss=1.0) | train.references(task, batch)
    assert f"{name} {loss:.3f}" in logs.progress(row, 10)


def test_a_simpler_algorithm_that_is_worse_than_chance_does_not_lower_the_goal():
    wrong = dict(simpler=lambda self, b: {"wrong": -9 * torch.eye(4)[b.y]})
    task = slipped(lambda b: {}, ideal=lambda self, b: 99 * torch.eye(4)[b.y], **wrong)
    found = train.references(task, train.held_out(task, 8))
    assert found["ability"]["level"] == pytest.approx(math.log(4) / 10)


def test_the_references_are_scored_against_the_true_row_and_not_one_draw():
    task = Markov(context=3, alpha=1)  # The ideal is 1/4, 1/2, 1/4.
    x, truth = torch.tensor([[0, 1, 2, 0]]), torch.tensor([[[0.0, 0.8, 0.2]]])
    batch = Batch(x, torch.tensor([[2]]), torch.tensor([3]), torch.ones(1), soft_y=truth)
    assert train.baselines(task, batch)["ideal_loss"] == pytest.approx(1.2 * math.log(2), abs=1e-5)


def test_matches_reach_up_to_the_last_answer_and_no_further():
    x, diag = torch.tensor([[0, 1, 0, 0, 2, 0, 1]]), np.arange(-1, 6)[None]
    assert train.find_matches(x, diag, 3).nonzero()[:, 1].tolist() == [1, 3]
    two = np.array([[-1, -1, 1, 2, 3, 4, 5], [-1, -1, 0, 1, 2, 3, 4]])  # The query is "0 1".
    assert train.find_matches(x, two, 6).nonzero()[:, 1].tolist() == [2]


def test_head_scores_against_a_count_by_hand():
    # The query is 0. Its followers are at 1 and 3 in the first row. The second has none.
    batch = Batch(torch.tensor([[0, 1, 0, 2, 0], [1, 1, 2, 1, 0]]), None, torch.tensor([4]), None)
    patterns = torch.zeros(2, 2, 1, 5, 5)  # (layers, B, H, T, S)
    patterns[0, :, 0] = torch.ones(4).diag(-1)
    patterns[1, :, 0, 4] = torch.tensor([0.1, 0.2, 0.3, 0.4, 0])
    found = train.head_scores(patterns, batch, np.array([[-1, 0, 1, 2, 3]]))
    assert found["on_parents"].flatten().tolist() == pytest.approx([1, 0.4 / 4])
    assert found["uniform_on_parents"].item() == pytest.approx((1 / 2 + 1 / 3 + 1 / 4 + 1 / 5) / 4)
    assert found["on_matches"].flatten().tolist() == pytest.approx([1, 0.6])
    assert found["uniform_on_matches"].item() == pytest.approx(0.4)


@as_shipped
def test_a_hook_sees_the_whole_batch_once():
    model, task = pretrained("markov-n2")
    ours, shapes = train.held_out(task, 500), []
    theirs = ours.take(np.roll(np.arange(500), 1))
    cached = probe.activations(model, theirs.x, ["resid"])[0, "resid"]
    hook = HookAt(0, "resid", lambda h: shapes.append(h.shape) or cached)
    wanted = train.predict(model, theirs.x, ours.at)
    torch.testing.assert_close(train.predict(model, ours.x, ours.at, hook), wanted)
    train.evaluate(model, task, ours, hook)
    assert shapes == [(500, 42, 47)] * 2 and len(machine.slices(model, ours.x)) > 1


@as_shipped
def test_every_number_is_measured_under_the_hook():
    model, task = pretrained("markov-n2-all")
    uniform = HookAt(0, "pattern", lambda p: torch.ones_like(p).tril().log().softmax(-1))
    row = train.evaluate(model, task, train.held_out(task, 20), uniform)
    wanted = np.mean([1 / (t + 1) for t in range(1, 42)])
    assert np.ravel(row["parent_attention"]) == pytest.approx([wanted] * 2, abs=1e-5)


def test_evaluations_and_snapshots_crowd_the_start_and_change_no_weight():
    task = Regression(examples=2)
    a, b = fit(task, steps=23, out="a"), fit(task, steps=23, eval_every=7, eval_size=3, out="b")
    kept = [each.step for each in transfer.snapshots(a)]
    assert [row["step"] for row in a.rows] == kept == [0, 1, 2, 3, 4, 5, 6, 9, 12, 15, 18, 21, 23]
    assert [row["step"] for row in b.rows] == sorted({*kept, 7, 14})
    assert torch.equal(flat(a.model.state_dict()), flat(b.model.state_dict()))
    long = starting.start(task, steps=12_000)
    assert sum(replace(long, step=step).snapshot_due for step in range(1, 300)) > 10


def test_the_training_loss_shows_memorising():
    class Few(Relay):
        def sample(self, rng, batch_size, split="train"):
            pool = super().sample(np.random.default_rng(len(split)), 4)
            pool.y = pool.x[:, [2, 4, 4]].flip(0)
            return pool.take(rng.integers(4, size=batch_size))

    run = fit(Few(), steps=40, lr=1e-2, width=16)
    assert run.rows[-1]["train_loss"] < 0.5 < 1 < run.rows[-1]["loss"]
    assert "train loss" in [panel["ylabel"] for panel in plots.curves({"a": [run.rows]})]


# train.py: checkpoints ---------------------------------------------------------------------------


@pytest.mark.parametrize("task", EVERY_TASK)
def test_a_checkpoint_is_plain_and_a_fine_tune_starts_from_its_outputs(task):
    tiny(f"{task} --out a --save a.pt")
    shared = set("format model config step origin reached preset witness".split())
    assert set(torch.load("a.pt", weights_only=True)) == {*shared, "log"}
    assert set(torch.load("a/ckpt.pt", weights_only=True)) == {*shared, "resume"}
    tiny(f"{task} --init a.pt --seed 5 --steps 0 --out b")
    assert log("b")[0] == log("a")[-1] | {"step": 0, "sequences": 0}


def test_a_fine_tune_names_its_model_and_the_settings_that_it_changes(capsys):
    tiny("--answers all --parents free --steps 0 --out a"), tiny("--vocab 4 --steps 0 --out four")
    capsys.readouterr(), tiny("--task markov --init a --steps 0 --out b")
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert "2-layer onehot" in first
    assert re.search("parents from free to diag.*answers from all to last", second)
    assert train.read("b").origin["parents"] == "free"
    assert "--vocab 4" in refusal(tiny, "--task markov --init four")


def test_without_a_typed_task_a_fine_tune_has_its_sources():
    tiny("--n 3 --context 6 --answers all --steps 0 --out a"), tiny(f"{EVERY_TASK[1]} --out r")
    for flags, wanted in [
        ("--init a --seed 1", Markov(n=3, context=6, answers="all")),
        ("--init a --n 2", Markov(n=2, context=6, answers="all")),
        ("--init a --task markov --context 6", Markov(context=6)),
        ("--init r --link quad", Regression("quad", examples=4)),
    ]:
        tiny(f"{flags} --steps 0 --out b --overwrite")
        assert train.load("b")[1] == wanted
    shutil.rmtree("r")
    tiny("--init r --link quad --steps 0 --out b --resume")


def test_two_tasks_whose_flags_give_one_name_never_share_a_run():
    tiny("--context 4 --answers all --out a")
    for first, second in itertools.permutations(["", "--task markov"]):
        tiny(f"--init a --context 4 --n 3 {first} --overwrite")
        assert "--answers" in refusal(tiny, f"--init a --context 4 --n 3 {second} --resume")


def test_a_fine_tune_whose_source_has_gone_resumes_by_its_folder():
    tiny(f"{EVERY_TASK[1]} --out a --save src.pt"), stopped(1, "--init src.pt --link quad")
    os.remove("src.pt")
    assert "--out DIR --resume" in refusal(tiny, "--init src.pt --link quad --resume")
    [folder] = Path("runs").iterdir()
    tiny(f"--out {folder} --resume")
    assert train.read(folder).finished


def test_held_out_pairs_never_come_to_mean_tables_that_were_trained_on():
    class Reversed(Compose):
        def tables(self):
            return [table[::-1] for table in super().tables()]

    class Others(Compose):
        def tables(self):
            return [(table + 1) % 6 for table in super().tables()]

    tiny("--task compose --layers 1 --steps 0 --out a")
    assert "functions" in refusal(probe.main, "shots a --target functions=16".split())
    assert "functions" in refusal(tiny, "--init a --functions 16")
    assert "trained on" in refusal(tiny, "--init a --task reversed")
    assert starting.start(Others(), init="a").task == Others()


@as_shipped
def test_a_run_is_refused_after_an_edit_of_its_tables(monkeypatch, drawn):
    def edit(change):
        monkeypatch.setattr(Compose, "tables", lambda self: change(*tables(self)))

    def one_entry(f, g, inner):
        g[11, 5] = (g[11, 5] + 1) % 6
        return f, g, inner

    tables = Compose.tables
    tiny("--task compose --layers 1 --steps 0 --out a")
    with monkeypatch.context() as patch:  # as under a numpy with other integers and other draws
        edit(lambda *each: [table.astype("int32") for table in each])
        patch.setattr(
            np.random, "default_rng", lambda seed: np.random.Generator(np.random.SFC64(1))
        )
        assert train.load("a")[1].f.dtype == pretrained("compose")[1].f.dtype == "int32"
    edit(one_entry)
    assert "--anyway" in refusal(probe.main, ["shots", "a"])
    probe.main("shots a --size 10 --anyway".split())
    assert len(drawn) == 1
    edit(lambda f, g, inner: (f, (g + 1) % 6, inner))
    with pytest.raises(UserError, match="tables"):
        pretrained("compose")  # which is older than the fingerprint


def test_numpys_numbers_in_a_config_make_a_checkpoint_that_opens():
    config = Config("onehot", *np.array([3, 3, 8]), init_scale=np.linspace(1, 2, 3)[1])
    for init in (config, Transformer(config)):
        fit(Markov(context=5), init=init, out="a", save="a.pt", overwrite=True)
        assert train.load("a")[0].config == train.load("a.pt")[0].config == config


def test_an_unfinished_run_never_reads_as_the_finished_model(capsys, drawn):
    stopped(3, "--context 4 --steps 7 --out a"), tiny("--context 4 --out whole")
    for main, words in [
        (probe.main, "shots a --size 10"),
        (transfer.main, "circuits a"),
        (transfer.main, "drift a"),
        (transfer.main, "report a"),
        (transfer.main, "graft a --save graft.pt"),
        (probe.main, "shots graft.pt --size 10"),
        (train.main, f"{TINY} --init a --out tuned"),
        (probe.main, "shots tuned --size 10"),
    ]:
        capsys.readouterr(), main(words.split())
        assert "step 3 of 7" in capsys.readouterr().out.splitlines()[0], words
    plots.main(["a"])
    assert all("step 3 of 7" in rows[0][0]["run"] for rows in drawn)
    transfer.main("graft whole --save graft.pt".split())
    capsys.readouterr(), probe.main("shots whole graft.pt --size 10".split())
    assert "step" not in printed(capsys)


def test_a_run_speaks_for_itself_after_another_has_taken_its_folder():
    first, second = (fit(Markov(context=4), lr=lr, out="a", overwrite=True) for lr in (0.1, 0.2))
    [loss] = plots.pick(plots.training(first, second)[0], "loss")
    assert list(ys(loss).values()) == [[row["loss"] for row in r.rows] for r in (first, second)]
    with pytest.raises(UserError, match=r"\.previous"):
        transfer.drift(first)
    assert [each.step for each in transfer.snapshots(second)] == [0, 1, 2]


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
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "half": lambda path: path.write_bytes(path.read_bytes()[:50_000]),
    "one bit": flip_a_bit,
    "foreign": lambda path: torch.save(torch.nn.Linear(2, 2).state_dict(), path),
    "tensor": lambda path: torch.save(torch.ones(3), path),
    "unsafe": edited(lambda data: data.update(extra=Unsafe())),
    "newer": edited(lambda data: data.update(format=99)),
    "lost key": edited(lambda data: data["model"].pop("unembed")),
    "nan": edited(lambda data: data["model"]["unembed"].fill_(math.nan)),
    "other task": edited(lambda data: data["config"]["task"].update(name="echo")),
    "huge": edited(lambda data: data["config"]["model"].update(layers=10**9)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(kind):
    saved(starting.start(Markov()), "bad.pt")
    DAMAGE[kind](Path("bad.pt"))
    assert "bad.pt" in refusal(tiny, "--init bad.pt")
    assert set(os.listdir()) <= {"bad.pt"}


# train.py: run folders, stopping and resuming ----------------------------------------------------


@contextlib.contextmanager
def during_update(step, action):
    """Call action(run) during each update that completes this step."""

    def batches(run, real=train.batches):
        for batch in real(run):
            if run.step + 1 == step:
                action(run)
            yield batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "batches", batches)
        yield


def interrupted_at(step, number=signal.SIGTERM):
    return during_update(step, lambda run: signal.raise_signal(number))


def stopped(step, flags, number=signal.SIGTERM):
    with interrupted_at(step, number):
        assert "--resume" in refusal(tiny, flags)


TABLE = {  # what a folder holds, and then the result with no flag, --resume, --overwrite and both
    "no run": ["trains", "trains", "trains", "trains"],
    "finished": ["sets aside", "leaves", "sets aside", "leaves"],
    "unfinished": ["refused", "goes on", "sets aside", "goes on"],
    "other settings": ["refused", "refused", "sets aside", "sets aside"],
    "damaged": ["refused", "refused", "sets aside", "sets aside"],
}


@pytest.mark.parametrize("holds", TABLE)
def test_the_table_of_a_run_folder(holds):
    words = "--context 4 --lr 0.01"
    tiny(f"{words} --out wanted"), Path("old").mkdir(), Path("old/notes.txt").write_text("mine")
    if holds == "unfinished":
        stopped(1, f"{words} --out old")
    elif holds != "no run":
        tiny(f"{words} --out old" + " --lr 0.5" * (holds == "other settings"))
    if holds == "damaged":
        Path("old/ckpt.pt").write_text("oops")
    flags = ["", "--resume", "--overwrite", "--overwrite --resume"]
    for i, (more, result) in enumerate(zip(flags, TABLE[holds], strict=True)):
        before, updates = contents(out := shutil.copytree("old", f"copy{i}")), []
        ending = pytest.raises(SystemExit) if result == "refused" else contextlib.nullcontext()
        with during_update(1, updates.append), ending:
            tiny(f"{words} --out {out} {more}")
        assert bool(updates) == (result in ("trains", "sets aside"))
        if result in ("refused", "leaves"):
            assert contents(out) == before
            continue
        assert_same_run(out, "wanted")
        aside = {path.name: data for path, data in contents(f"{out}/.previous/1").items()}
        own = {path.name: data for path, data in before.items() if path.name != "notes.txt"}
        assert aside == (own if result == "sets aside" else {})
        assert Path(out, "notes.txt").exists()


def test_every_run_and_every_saved_model_is_kept():
    tiny("--out a --save a.pt --lr 0.1")
    stopped(1, "--out a --save a.pt --lr 0.2 --overwrite")
    tiny("--out a --save a.pt --lr 0.3 --overwrite")
    tiny("--out a --save a.pt --resume")  # the same model, so nothing more is set aside
    paths = ["a/.previous/1", "a/.previous/2", "a", ".previous/1/a.pt", "a.pt"]
    assert [train.read(path).recipe.lr for path in paths] == [0.1, 0.2, 0.3, 0.1, 0.3]
    assert os.listdir(".previous") == ["1"]


def test_a_runs_curves_are_set_aside_with_it(drawn):
    tiny("--context 4 --out a"), plots.main(["a"]), tiny("--context 4 --out a")
    assert not glob.glob("a/curves.*") and len(glob.glob("a/.previous/1/curves.*")) == 2


def test_under_resume_the_checkpoint_supplies_every_setting(monkeypatch):
    words = "--task regression --examples 3 --link quad --lr 0.1 --preset paper --init source.pt"
    (
        tiny("--task regression --examples 3 --out source --save source.pt"),
        tiny(f"{words} --out whole"),
    )
    stopped(1, f"{words} --out a")
    for typed in ("--lr 0.2", "--task markov", "--n 2", "--preset quick", "--init whole"):
        assert "--overwrite" in refusal(train.main, f"--out a --resume {typed}".split())
    with pytest.raises(UserError, match="link"):  # in Python, the whole task counts as typed
        train.fit(Regression(examples=3), out="a", resume=True)
    os.remove("source.pt")
    monkeypatch.setattr(Regression, "preset", lambda *_: dict(weight_decay=9))
    train.main("--out a --resume --init source.pt --device cpu".split())
    assert_same_run("a", "whole")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--init a.pt --task regression", "Regression"),
        ("--init a.pt --heads 3", "--heads"),
        ("--init a.pt --context 50", "--context 41"),
        ("--init a --out a", "--init"),
        ("--out a --steps 8", "--steps"),
        ("--out b --save b/log.jsonl", "--save"),
        ("--out b --save a", "--save"),
        ("--out b --save a/ckpt.pt", "--save"),
        ("--out notes.txt/b", "notes.txt"),
        ("--save notes.txt/b.pt", "notes.txt"),
    ],
)
def test_a_refusal_comes_before_any_file_is_changed(flags, named):
    tiny("--steps 0 --out a --save a.pt"), Path("notes.txt").write_text("mine")
    before = contents()
    assert named in refusal(tiny, f"--steps 0 {flags}")
    assert contents() == before


@posix
def test_two_runs_cannot_share_a_folder():
    tiny("--out a")
    with files.locked(Path("a")):
        assert "in use" in refusal(tiny, "--out a --overwrite")
    assert not Path("a/.previous").exists()


@posix
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        *zip(EVERY_TASK, ["SIGINT", "SIGTERM", "SIGUSR1"], strict=True),
        ("--n 3 --context 8 --init source --optimizer muon", "SIGHUP"),
    ],
)
def test_resuming_gives_the_unbroken_run(flags, name, request):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)  # nohup would have it ignored
    request.addfinalizer(lambda: signal.signal(number, before))
    tiny("--context 8 --out source")
    flags += " --steps 6 --batch-size 1024"  # so that it needs a second large draw
    tiny(f"{flags} --out whole")
    stopped(3, f"{flags} --out broken", number)
    with open("broken/log.jsonl", "a") as file:
        file.write('{"step": 4, "seque')
    tiny(f"{flags} --out broken --resume")
    assert_same_run("whole", "broken")


def test_a_full_disk_at_any_write_loses_nothing(monkeypatch):
    tiny("--context 4 --steps 1 --out whole")
    for failing in range(8):  # two saves of four files
        writes, words = itertools.count(), f"--context 4 --steps 1 --out {failing}"

        def fsync(descriptor, writes=writes, failing=failing):
            if next(writes) == failing:
                os.ftruncate(descriptor, 10)
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert "No space left" in refusal(tiny, words)
        assert failing == 0 or train.read(str(failing)).step == (failing - 1) // 4
        tiny(f"{words} --resume")
        assert_same_run("whole", str(failing))
        assert {p.name for p in contents(str(failing))} == {p.name for p in contents("whole")}


def test_a_kill_at_any_moment_of_setting_aside_keeps_every_file(monkeypatch):
    tiny("--context 4 --steps 1 --out old")
    for moment in range(5):  # two snapshots and three other files
        out, calls, rename = shutil.copytree("old", str(moment)), itertools.count(), Path.rename
        with monkeypatch.context() as patch:

            def dying(*paths, calls=calls, moment=moment, rename=rename):
                return sys.exit("killed") if next(calls) == moment else rename(*paths)

            patch.setattr(Path, "rename", dying)
            assert refusal(tiny, f"--out {out} --overwrite") == "killed"
        assert train.read(out).finished
        assert sorted(contents(out).values()) == sorted(contents("old").values())


def test_a_file_that_is_held_open_for_a_moment(monkeypatch):
    replace_file, attempts = os.replace, itertools.count()

    def busy(source, target):
        if next(attempts) < 2:
            raise PermissionError(errno.EACCES, "in use by another process")
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", busy)
    files.write(Path("file"), b"new")
    assert contents() == {Path("file"): b"new"}


def test_a_run_is_also_saved_once_a_minute(monkeypatch):
    clock = itertools.count(0, 25)
    monkeypatch.setattr(train, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with during_update(5, lambda run: sys.exit("power cut")):
        refusal(tiny, "--steps 1e6 --eval-every 1e6 --out run")
    assert train.read("run").step == 3


def test_divergence_keeps_the_last_good_checkpoint():
    with during_update(3, lambda run: run.model.unembed.data.fill_(math.inf)):
        assert "diverged by step 3" in refusal(tiny, "--steps 100 --weight-average 0.9 --out a")
    assert train.read("a").step == log("a")[-1]["step"] == 2
    assert "diverged by step 1" in refusal(tiny, "--lr 1e12 --out b")
    assert train.read("b").step == 0


@posix
@slow
@pytest.mark.parametrize("flags", ["--n 3 --init source", SMALL_MODEXP])
def test_kills_at_random_moments(flags):
    """15 kills each. A run is saved often early on, and by any signal but SIGKILL."""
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
            next(line for line in process.stdout if re.match(rb"step +[1-9]", line))
            time.sleep(chance.uniform(0, 0.1))
            process.send_signal(number)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode != 0
        assert train.read("broken").step >= reached + (number != signal.SIGKILL)
        reached = train.read("broken").step
    train.main([*flags.split(), "--out", "broken"])
    assert_same_run("whole", "broken")


def python(text, *words, seconds=120):
    """Run a script in a group of its own, which is killed whole if it hangs."""
    Path("script.py").write_text(text)
    how = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    env = os.environ | dict(PYTHONPATH=str(ROOT))
    with subprocess.Popen([sys.executable, *words, "script.py"], env=env, **how) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_stop_is_no_error_that_a_sweep_could_step_over(number, kind):
    with interrupted_at(1, number), pytest.raises(kind), contextlib.suppress(Exception):
        fit(Markov(context=4), out="a")
    assert train.read("a").step == 1


POOL = """
import multiprocessing, os, signal, time, train
from concurrent.futures import ProcessPoolExecutor
from tasks import Markov
def job(seed):
    train.fit(Markov(context=4), steps=1e5, eval_size=8, seed=seed, out=str(seed), device="cpu")
signal.signal(signal.SIGINT, signal.default_int_handler)
fork = multiprocessing.get_context("fork")
with {pool} as pool:
    {start}(job, [0, 1])
    while len(list(os.popen("ls 0/snapshots 2> /dev/null"))) < 2:
        time.sleep(0.1)
    {end}
"""


@linux
@slow
@pytest.mark.parametrize(
    ("pool", "start", "end"),
    [
        ("fork.Pool(1)", "pool.imap", "1 / 0"),
        ("fork.Pool(1)", "pool.imap", "os.killpg(0, signal.SIGINT); time.sleep(9)"),
        ("ProcessPoolExecutor(1, fork)", "pool.map", "os.killpg(0, signal.SIGINT); time.sleep(9)"),
        ("ProcessPoolExecutor(1, fork)", "pool.map", "os.killpg(0, signal.SIGTERM)"),
    ],
)
def test_a_worker_that_is_stopped_saves_and_ends(pool, start, end):
    code, output = python(POOL.format(pool=pool, start=start, end=end), seconds=60)
    assert code and f"saved at step {train.read('0').step}:" in output
    assert not Path("1").exists()


FORKED = """
import multiprocessing, torch
{first}
torch.set_num_threads(2)
torch.ones(2**20).exp()
def job(threads):
    import tasks, train
    run = train.fit(tasks.Markov(), steps=2, threads=threads, device="cpu", save="a.pt")
    return run.step
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(job, {threads}))
"""


@linux
@slow
@pytest.mark.parametrize(("first", "threads"), [("import train", [1, 0, 2]), ("", [1])])
def test_a_forked_worker_trains_after_its_parent_has_used_threads(first, threads):
    if not hasattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all"):
        threads = [1]  # With an older OpenMP, more threads hang in plain torch too.
    code, output = python(FORKED.format(first=first, threads=threads), seconds=60)
    assert (code, output.splitlines()[-1]) == (0, str([2] * len(threads)))


@posix
@slow
@pytest.mark.parametrize("words", [f"train.py {TINY} --out a", "tasks.py ", "probe.py --help"])
def test_a_pipe_that_nobody_reads_ends_a_command_quietly(words, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(command(*words.split(" ", 1)), stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, re.sub(rb"  \.\.\. .*\n", b"", result.stderr)) == (0, b"")
    assert "train" not in words or train.read("a").finished


# train.py: flags and machines --------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--n 1", "--n"),
        ("--n 8", "--n"),
        ("--n 2.5", "--n"),
        ("--n 4 --context 3", "--context"),
        ("--parents tree", "--parents"),
        ("--keep 0.5", "--parents"),
        ("--pool 1e9", "--pool"),
        ("--task modexp --p 60", "--p"),
        ("--task modexp --p 1000003", "--p"),
        ("--task modexp --curriculum 10-9-4", "--curriculum"),
        ("--task modexp --curriculum 10-10-0", "--curriculum"),
        ("--task compose --curriculum 0-0-99999999999", "--curriculum"),
        ("--task modexp --hard-pairs 29", "--hard-pairs"),
        ("--task compose --preset paper", "--preset"),
        ("--task compose --heads 5 --width 32", "--heads"),
        ("--squared-relu", "--mlp"),
        ("--task relay --preset paper", "--preset"),
        ("--task compose --width 4096 --layers 100", "limit"),
        ("--task modexp --eval-size 1e6", "--eval-size"),
        ("--task modexp --p 593 --batch-size 6e4", "--batch-size"),
        ("--arch standard --context 2000 --heads 128 --width 128", "limit"),
        ("--task regression --ex 3", "--ex"),
        ("--task sorting", "regression"),
        ("--arch round", "standard"),
        ("--link quad", "--link"),
        ("--width 32", "--arch standard"),
        ("--steps -1", "--steps"),
        ("--out=", "--out"),
        ("--lr nan", "--lr"),
        ("--train-goal accuracy=nan", "--train-goal"),
        ("--train-goal zero_shot=1", "accuracy"),
        ("--stop-at-goal", "--train-goal"),
        ("--freeze typo", "blocks.0.attn.Q"),
        ("--freeze *", "--freeze"),
        ("--device cuda:99", "--device"),
        ("--device meta", "--device"),
        ("--init ckpt.pt", "--save ckpt.pt"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, named):
    assert named in refusal(tiny, flags)
    assert os.listdir() == []


@slow
def test_a_refusal_is_one_line_on_stderr():
    result = shell("train.py", "--device cuda", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize(
    ("plain", "typed"),
    [
        (
            "--task markov --parents free --arch onehot",
            "--task Markov --parents=FREE --arch OneHot",
        ),
        ("--eval-size 10 --batch-size 10", "--eval-size 1e1 --batch_size 10"),
        ("--freeze unembed,*.Q", "--freeze unembed --freeze *.Q"),
        (SMALL_MODEXP, f"{SMALL_MODEXP} --curriculum 3,3,2"),
    ],
)
def test_ordinary_ways_of_typing(plain, typed):
    tiny(f"{plain} --steps 0 --out a"), tiny(f"{typed} --steps 0 --out b")
    assert Path("a/config.json").read_text() == Path("b/config.json").read_text()


def test_paths_with_spaces_accents_a_tilde_and_a_star(tmp_path, monkeypatch, drawn):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    tiny("", "--out", "~/mes données/a-seed0", "--save", "~/π model.pt")
    tiny("--seed 1", "--out", "~/mes données/a-seed1")
    assert train.read("home/π model.pt").step == 2
    for main, words in [(plots.main, []), (transfer.main, ["drift"]), (probe.main, ["look"])]:
        main([*words, "~/mes données/*"])
    assert [len(seeds) for seeds in drawn[0][0][0]["series"].values()] == [2]


def test_long_names_are_short_and_unique():
    names = {store.folder_name("markov", {"a" * 300: i}) for i in range(2)}
    assert len(names) == 2 and max(map(len, names)) < 100


def test_help_shows_the_tasks_own_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(["--help", "--task", "modexp"])
    assert re.search(r"--layers X [^[]* \[4\].*updates \[20000\]", printed(capsys))


@slow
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


def test_too_many_activations_are_refused_at_once():
    model, calls = building.untrained(Config(positions=48, width=96)), []
    model.embed.register_forward_hook(lambda *_: calls.append(1))
    x = torch.zeros(1, 48, dtype=torch.long).expand(1_000_000, 48)
    with pytest.raises(UserError, match="limit"):
        train.predict(model, x, slice(None), probe.without_head(0, 0))
    with pytest.raises(UserError, match="limit"):
        probe.activations(model, x)
    assert calls == [1]


def test_fit_takes_objects_and_leaves_the_caller_as_it_was():
    torch.manual_seed(5)
    state, tiny_floats = torch.get_rng_state(), torch.full((2**17,), 1e-30)
    torch.set_num_threads(2)
    assert (tiny_floats * 1e-10).all()  # this starts the worker threads
    flushed = []
    with (
        torch.no_grad(),
        during_update(1, lambda _: flushed.append(not (tiny_floats * 1e-10).any())),
    ):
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
    assert [row["step"] for row in tuned.rows] == [0, 1, 2]
    for bad, advice in [(dict(stpes=3), "no --stpes"), (dict(preset="slow"), "quick or paper")]:
        with pytest.raises(UserError, match=advice):
            fit(Markov(), **bad)


def test_fits_in_threads_end_on_the_weights_of_fits_in_turn():
    def trained(seed, folder):
        return flat(fit(Markov(context=5), seed=seed, out=f"{folder}{seed}").model.state_dict())

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(trained, range(6), ["threads"] * 6))
    assert all(torch.equal(found[seed], trained(seed, "alone")) for seed in range(6))


def test_apples_gpu_is_seeded_and_put_back(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: "before")
    for name in ("manual_seed", "set_rng_state"):
        monkeypatch.setattr(torch.mps, name, calls.append)
    with machine.seeded(7):
        assert calls == [7]
    assert calls == [7, "before"]


def test_windows_quotes_and_two_drives(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert [cli.quoted(path) for path in (r"runs\a", r"my runs\a")] == [r"runs\a", r'"my runs\a"']
    monkeypatch.setattr(logs, "Path", PureWindowsPath)
    monkeypatch.setattr(logs, "os", types.SimpleNamespace(path=ntpath))
    assert logs.short_names([r"C:\runs\a", r"D:\runs\a"]) == [r"C:\runs\a", r"D:\runs\a"]
    assert logs.short_names([r"C:\runs\a", r"C:\runs\b.pt"]) == ["a", "b"]


def test_a_width_that_was_not_typed_suits_the_heads():
    config = starting.start(Markov(n=4), arch="standard").model.config
    assert (config.heads, config.width) == (3, 66)


def test_torchs_newer_setting_of_precision_is_left_as_it_was():
    if not hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        pytest.skip("this torch has only the older setting")
    with machine.matmul_precision("highest"):  # which puts things back for the other tests
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        train.load(fit(Markov()).path)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def one_update(run, watching):
    """train.train's own loop, for a second update under `watching`. Nothing else is done."""
    batch = next(train.batches(run))

    def batches(run):
        yield batch
        with watching:
            yield batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "batches", batches)
        patch.setattr(train, "Exam", lambda *_: None)
        train.train(replace(run, rows=[{}], step=1), None)


@pytest.mark.parametrize("task", [Markov(), Regression(), Compose()])
def test_an_update_stays_on_the_device(task, monkeypatch):
    """The meta device has no values, so waiting for one raises. Stray CPU tensors are listed."""
    run, devices, make = starting.start(task, steps=10**6, layers=2), set(), train.make_optimizers
    run.model.to("meta")
    monkeypatch.setattr(train, "make_optimizers", lambda *a: make(*a)[:1])  # no fused AdamW there
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            devices.update(x.device.type for x in tensors if x.ndim > 0)
            return function(*args, **kwargs or {})

    one_update(run, Spy())
    assert devices == {"meta"}


@compiler
@slow
@pytest.mark.parametrize("task", ["--task markov", SMALL_MODEXP])
def test_compiled_training_equals_eager(task):
    tiny(f"{task} --out eager")
    tiny(f"{task} --out compiled --compile")
    torch.testing.assert_close(weights("compiled"), weights("eager"), rtol=0, atol=2e-4)


@slow
def test_without_a_compiler_only_compile_is_refused(tmp_path):
    env = dict(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    assert shell("train.py", TINY, **env).returncode == 0
    assert "needs a C++ compiler" in shell("train.py", f"{TINY} --compile", **env).stderr


def test_every_run_is_compiled_and_its_backward_pass_is_outside_autocast(monkeypatch):
    from torch._functorch import config

    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(getattr(config, "backward_pass_autocast", "off"))
        return graph

    def forward(x):
        return x + 1

    monkeypatch.setattr(torch, "compile", lambda function: function)  # It only tries the compiler.
    for size in range(2, 12):
        with machine.Machine(device="cpu", compile=True).in_use():
            real(forward, backend=backend, dynamic=False)(torch.ones(size))
    assert graphs == ["off"] * 10


def in_slices(monkeypatch, size):
    def slices(model, x):
        return [slice(start, start + size) for start in range(0, len(x), size)]

    monkeypatch.setattr(machine, "slices", slices)


@cuda
@pytest.mark.parametrize("task", [*EVERY_TASK, f"{SMALL_MODEXP} --mixed-precision true"])
@pytest.mark.parametrize("size", [8, 4])
def test_cuda_training_follows_the_cpu(task, size, monkeypatch):
    in_slices(monkeypatch, size)  # one slice, or two
    tiny(f"{task} --steps 6 --out cpu --mixed-precision false")
    monkeypatch.setattr(machine, "has_bfloat16", lambda device: True)  # an older card emulates it
    tiny(f"{task} --steps 6 --out gpu --device cuda")
    start, cpu, gpu = (flat(weights(p)) for p in ("cpu/snapshots/step-0000000.pt", "cpu", "gpu"))
    assert (gpu - cpu).norm() < 0.4 * (cpu - start).norm()  # a model that stood still scores 1
    assert all(w.is_cpu for w in torch.load("gpu/ckpt.pt", weights_only=True)["model"].values())


def assert_replays_change_nothing(task, **settings):
    settings |= dict(steps=12, batch_size=8, eval_size=16, eval_every=5, device="cuda")
    train.fit(task, out="plain", **settings)
    train.fit(task, out="replayed", compile=True, **settings)
    torch.testing.assert_close(weights("replayed"), weights("plain"), rtol=0, atol=1e-6)


@cuda
@pytest.mark.parametrize("task", [Markov(), Regression(), Compose(), Modexp()])
@pytest.mark.parametrize("size", [8, 4])
def test_cuda_replays_give_the_plain_weights(task, size, monkeypatch):
    in_slices(monkeypatch, size)
    assert_replays_change_nothing(task, clip=0.1, freeze="*.V")


@cuda
def test_cuda_replays_follow_dropout_and_batches_of_new_shapes(monkeypatch):
    forward, batches = MLP.forward, train.batches

    def dropping(self, x, hook):
        return torch.nn.functional.dropout(forward(self, x, hook), 0.5, self.training)

    def shrinking(run):
        for x, y, at, shares in batches(run):
            rows = 8 - run.step // 4
            yield x[:rows], y[:rows], at, shares

    monkeypatch.setattr(MLP, "forward", dropping)
    monkeypatch.setattr(train, "batches", shrinking)
    assert_replays_change_nothing(Regression())


@cuda
def test_cuda_replays_refuse_a_loss_that_reads_values_back():
    Path("reading.py").write_text(
        "from tasks import Markov\n"
        "class Reading(Markov):\n"
        "    def loss(self, output, target):\n"
        "        return super().loss(output, target) * (1 + 0 * output.sum().item())\n"
    )
    flags = "--import reading.py --task reading --steps 5 --device cuda --compile"
    result = shell("train.py", flags)
    assert result.returncode
    assert result.stderr.splitlines()[-1].startswith("error: --compile cannot record")


@cuda
@pytest.mark.parametrize("task", [Markov(), Regression(), Modexp()])
def test_cuda_updates_never_wait_for_the_gpu(task):
    @contextlib.contextmanager
    def no_waiting():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run = starting.start(task, steps=10**6)
    before = run.model.cuda().unembed.detach().clone()
    one_update(run, no_waiting())
    assert not torch.equal(run.model.unembed, before)


@posix
@slow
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
    assert [row["sequences"] for row in log("two")] == [0, 8, 16]


THREADS_AT_EXIT = """
import atexit, pathlib, train, tasks
names = lambda: [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: print("at exit:", sum("gloo" in name for name in names())))
train.fit(tasks.Markov(context=4), steps=2, eval_size=8, device="cpu")
print("running:", any("gloo" in name for name in names()))
"""


@linux
@slow
def test_torchruns_threads_end_before_python_does():
    """One that is left can abort the process, though only now and then."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    code, output = python(THREADS_AT_EXIT, *words.split())
    if code == 0 and "running: False" in output:
        pytest.skip("this torch does not name its threads")
    assert (code, output.splitlines()[-2:]) == (0, ["running: True", "at exit: 0"])


def test_a_replay_warms_up_and_records_on_one_stream_of_its_own_device(monkeypatch):
    """torch.cuda is a stand-in here, which notes the stream of each pass and each wait."""
    events, streams, errors = [], ["usual"], []

    class Stream(str):
        def wait_stream(self, other):
            events.append(f"{self} waits for {other}")

    @contextlib.contextmanager
    def on(stream):
        streams.append(stream)
        yield
        streams.pop()

    def backward(x):
        if errors:
            raise errors[0]
        events.append(f"pass on {streams[-1]}")

    stand_in = types.SimpleNamespace(
        Stream=Stream,
        stream=on,
        current_stream=lambda: Stream(streams[-1]),
        graph=lambda graph, stream="first", **_: on(stream),
        CUDAGraph=lambda: types.SimpleNamespace(replay=lambda: events.append("replay")),
    )
    model, x = torch.nn.Linear(1, 1, device="meta"), torch.ones(1)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", stand_in)
        step = replay.Replay(backward, model)
        step(x), step(x), step(x)
        warm_up = ["meta waits for usual", "pass on meta", "usual waits for meta"]
        assert events == [*warm_up, "pass on meta", "replay", "replay"]
        for error, advice in [(torch.OutOfMemoryError, "--batch-size"), (RuntimeError, "reads")]:
            errors[:] = [error()]
            with pytest.raises(UserError, match=advice):
                step.record([x])


# train.py: a task of one's own -------------------------------------------------------------------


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


SLIPS = {  # what is changed in a batch, other methods, and what the refusal must name
    "real answers": (lambda b: dict(y=b.y[..., None] + 0.5), {}, "`loss`"),
    "flat y": (lambda b: dict(y=b.y[:, 0]), {}, ": y"),
    "large token": (lambda b: dict(x=b.x + 1), {}, ": x"),
    "float tokens": (lambda b: dict(x=b.x.float()), {}, ": x"),
    "long x": (lambda b: dict(x=b.x.repeat(1, 2)), {}, ": x"),
    "few rows": (lambda b: dict(x=b.x[:8], y=b.y[:8]), {}, ": x"),
    "far at": (lambda b: dict(at=b.at + 1), {}, ": at"),
    "ignored label": (lambda b: dict(y=b.y - 100), {}, ": y"),
    "few weights": (lambda b: dict(weights=[1]), {}, "weights"),
    "large weights": (lambda b: dict(weights=[1, 1, 1]), {}, "weights"),
    "odd latent": (lambda b: dict(latents={"block": np.arange(4)}), {}, "block"),
    "nan": (lambda b: dict(y=b.y[..., None] / 0), dict(loss=squared), "NaN"),
    "no seed": (lambda b: dict(y=np.random.randint(4, size=b.y.shape)), {}, "`rng`"),
    "mean loss": (lambda b: {}, dict(loss=lambda s, o, t: o.mean()), "loss"),
    "broadcast": (
        lambda b: dict(y=b.y[:, :1] + 0.5, at=[5], weights=[1], latents={}),
        dict(loss=squared, shape=(4, 1, 6)),
        "loss",
    ),
    "mean metric": (lambda b: {}, dict(metrics=lambda s, o, b: {"m": o.mean()}), "metric m"),
    "flat ideal": (lambda b: {}, dict(ideal=lambda s, b: b.y), "ideal"),
    "short graph": (lambda b: {}, dict(graph=lambda s: np.zeros((1, 5))), "graph"),
    "no property": (lambda b: {}, dict(shape=lambda s: (4, 4, 6)), "@property"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_a_task_is_explained_before_any_folder_is_made(slip):
    change, methods, advice = SLIPS[slip]
    with pytest.raises(UserError, match=advice):
        fit(slipped(change, **methods))
    assert os.listdir() == []


def cut_short(b, last):
    return dict(x=b.x[:, : last + 1], at=[0, 1, last])


@pytest.mark.parametrize("where", ["train", "test"])
@pytest.mark.parametrize(
    "change",
    [cut_short, lambda b, n: dict(at=[0, 1, n]), lambda b, n: dict(weights=np.eye(3)[n - 3])],
)
def test_a_sampler_that_draws_its_layout_once_in_each_call_is_refused(change, where, monkeypatch):
    def sample(self, rng, batch_size, split="train", real=Relay.sample):
        batch = real(self, rng, batch_size)
        return replace(batch, **change(batch, rng.integers(4, 6) if split == where else 5))

    saved(starting.start(Relay()), "a.pt")
    monkeypatch.setattr(Relay, "sample", sample)
    assert "pad" in refusal(tiny, "--task relay")
    assert "pad" in refusal(probe.main, "decode a.pt --size 20 --fit 20".split())
    assert os.listdir() == ["a.pt"]


def test_the_splits_may_have_lengths_of_their_own():
    def sample(self, rng, batch_size, split="train"):
        batch = Relay.sample(self, rng, batch_size)
        return replace(batch, **cut_short(batch, 5 if split == "test" else 3))

    assert fit(type("Mine", (Relay,), dict(sample=sample))()).finished


def test_an_inherited_ideal_that_is_worse_than_chance_is_refused():
    class Noisy(Regression):
        def sample(self, rng, batch_size, split="train"):
            batch = super().sample(rng, batch_size, split)
            batch.x[:, 1::2, 0] += torch.tensor(rng.normal(size=(batch_size, 20))).float()
            return batch

    with pytest.raises(UserError, match="ideal"):
        fit(Noisy(answers="all"))


@pytest.mark.parametrize("A", [3, 60])  # 60 is also the size of a small batch
def test_any_latent_that_broadcasts_works(A):
    def change(b):
        latents = dict(block=np.arange(A) // 2, first=b.x[:, 0], column=b.x[:, :1], same=7)
        answers = dict(y=b.x[:, [0] * A], at=[5] * A, weights=np.ones(A) / A)
        return answers | dict(latents=latents)

    batch = train.held_out(slipped(change), 20)
    assert {value.shape for value in batch.latents.values()} == {(20, A)}
    assert probe.block_starts(batch) == list(range(0, A, 2))
    assert (batch.latents["first"] == batch.y.numpy()).all()


def test_an_answer_at_its_own_position_is_remarked_on(capsys):
    starting.start(Relay()), starting.start(Markov(answers="all", pool=4))
    assert capsys.readouterr().err == ""
    starting.start(slipped(lambda b: dict(at=[0, 3, 5])))
    assert "`at`" in capsys.readouterr().err


def test_rows_that_come_class_by_class_are_mixed():
    task = slipped(lambda b: vars(b.take(b.x[:, 0].argsort())))
    x, y, *_ = next(train.batches(starting.start(task)))
    assert len(y.unique()) == 4 and torch.equal(x[:, 0], y[:, 0])
    test = train.held_out(task, 200)
    assert set(test.latents["first"][160:, 0]) == {0, 1, 2, 3}
    assert (test.latents["first"] == test.y.numpy()).all()


def test_fields_become_flags_unless_they_are_forgotten_or_taken():
    @dataclass
    class Mine(Relay):
        sizes: tuple = (1, 2)
        noise: float = 0
        K: int = flag(2, "a capital")

    class Bare(Relay):
        vocab: int = 3

    @dataclass
    class Walk(Relay):
        steps: int = 3

    tiny("--task mine --steps 0 --noise 0.5 --K 3 --out a")
    assert train.load("a")[1] == Mine(noise=0.5, K=3)
    assert "@dataclass" in refusal(tiny, "--task bare")
    assert "steps" in refusal(tiny, "--task walk")
    for task in (Walk(), Mine(sizes=(np.float64(1),))):
        with pytest.raises(UserError, match=r"steps|sizes"):
            fit(task)


@pytest.mark.parametrize("inner", [Relay(), [Relay()]])
def test_a_task_that_holds_another_is_refused_before_training(inner):
    @dataclass
    class Outer(Relay):
        inner: object = None

    with pytest.raises(UserError, match=r"Outer\.inner"):
        fit(Outer(inner=inner))


def test_a_task_in_a_file_of_ones_own(monkeypatch):
    Path("own_tasks.py").write_text("from tasks import Markov\nclass Own(Markov):\n    pass")
    monkeypatch.setattr(sys, "path", list(sys.path))
    tiny("--task own --import own_tasks.py --steps 0 --out a")
    assert type(train.load("a")[1]) is tasks.TASKS.pop("own")
    assert "--import" in refusal(probe.main, ["shots", "a"])


# probe.py ----------------------------------------------------------------------------------------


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


def wired_induction(task, idle=0):
    """Mechanism 1, by hand. The last coordinates of the stream hold the copies and the votes."""
    model = Transformer(Config("onehot", 3, 3, 56, layers=2 + idle, heads=2)).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    first, second, graph, I = (
        model.blocks[-2].attn,
        model.blocks[-1].attn,
        task.graph(),
        torch.eye(3),
    )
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
def test_activations_of_a_model_wired_by_hand(relay, monkeypatch):
    model, _, batch = relay
    in_slices(monkeypatch, 64)
    found = probe.activations(model, batch.x)
    assert set(found) == set(itertools.product(range(3), ["pattern", "z", "resid"]))
    assert found[1, "pattern"][:, 1, :, 0].min() == pytest.approx(1)
    assert torch.equal(found[2, "resid"][..., 30:].argmax(-1), batch.x[:, :1].expand(400, 6))
    assert found[0, "resid"][..., 30:].max() == 0


MEMORY = """
import resource, probe, train
model, task = train.load({path!r})
x = train.held_out(task, 4000).x
probe.activations(model, x[:200], ["resid", "z", "mlp"], [-1])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
kept = probe.activations(model, x, ["resid", "z", "mlp"], [-1]).values()
growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(1024 * growth / sum(each.nbytes for each in kept))
"""


@linux
@slow
@as_shipped
def test_activations_need_little_more_memory_than_they_keep():
    launcher = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]])"
    text = MEMORY.format(path=str(ROOT / "pretrained/modexp-10-10-4.pt"))
    _, output = python(text, "-c", launcher)  # A child of ours would start with our own peak.
    assert 0.3 < float(output.split()[-1]) < 3


def test_attention_by_block_is_a_mean_over_the_last_blocks_positions():
    batch, patterns = train.held_out(Modexp(11, "3-3-2"), 2), torch.zeros(16, 16)
    patterns[[12, 13, 14, 15], [0, 6, 11, 15]] = 1  # the blocks start at 0, 6 and 12
    assert probe.attention_by_block(patterns, batch).tolist() == [0.25, 0.5, 0.25]


@as_shipped
def test_attention_by_block_of_a_model_wired_by_hand(relay, capsys):
    rows = probe.Attention()(*relay)
    text = " ".join(capsys.readouterr().out.split())
    assert "head 1.0 0.50 0.33 0.17 head 1.1 1.00 0.00 0.00" in text  # 3, 2 and 1 of 6 positions
    assert rows[0][3]["values"][:, 0] == pytest.approx(1)


@as_shipped
@pytest.mark.parametrize("task", [Markov(), Markov(parents="free"), Markov(n=3)])
@pytest.mark.parametrize("idle", [0, 1])  # layers before the circuit
def test_induction_of_a_model_wired_by_hand(task, idle, capsys):
    model, batch, K = wired_induction(task, idle), train.held_out(task, 100), task.n - 1
    circuit = probe.induction(model, task, batch)
    assert (circuit["copiers"].tolist(), circuit["copy_layers"].tolist()) == (
        [1, 0][:K],
        [idle] * K,
    )
    assert (circuit["match_layer"], circuit["matchers"].tolist()) == (idle + 1, [True, False])
    for k in range(K):
        torch.testing.assert_close(circuit["match"][k, 0], (20 + k) * torch.eye(3))
    matches = task.counts(batch).sum((1, 2))
    uniform = (matches[matches > 0] / (41 + K)).mean().item()  # which the idle head also gives
    assert [*circuit["found"], circuit["uniform"]] == pytest.approx([1, uniform, uniform], abs=1e-4)
    rows = probe.Induction()(model, task, batch)
    assert re.search(rf"uniform (\S+ ){{{K}}}{uniform:.2f} 1. Copy", printed(capsys))
    assert [panel["says"][:7] for panel in rows[0]] == ["1. Copy", "2. Matc", "3. Vote"]
    assert [row[0]["values"][7].argmax() for row in rows] == task.graph()[:, 7].tolist()
    assert rows[0][2]["values"].tolist() == [[1, 0.25, 0], [0, 1, 0.25], [0.25, 0, 1]]


@as_shipped
def test_each_step_of_induction_is_scored_by_itself():
    task, steps = Markov(answers="all"), ("has_copy", "has_match")
    smeared, blind = (
        Transformer(Config(layers=1, heads=1, width=6, smear=True)),
        wired_induction(task),
    )
    blind.blocks[1].attn.Q.zero_()
    attn, embed = smeared.requires_grad_(False).blocks[0].attn, smeared.embed
    embed.table[:], embed.previous[:] = 50 * torch.eye(6)[:3], 50 * torch.eye(6)[3:]
    attn.Q[0], attn.K[0] = 9 * torch.eye(6), torch.ones(3).diag(-3)  # the token, and the one before
    found = [probe.induction(model, task, train.held_out(task, 200)) for model in (smeared, blind)]
    assert [[bool(circuit[step]) for step in steps] for circuit in found] == [[0, 1], [1, 0]]
    assert found[0]["match"][0].mean(0).argmax(-1).tolist() == [0, 1, 2]
    short = Markov(context=2)  # where uniform attention gives the parent a half
    blind.blocks[0].attn.Q.zero_()
    assert not probe.induction(blind, short, train.held_out(short, 20))["has_copy"]


@as_shipped
def test_a_vote_needs_every_token_and_a_match_needs_a_copy_that_comes_in_time():
    task = Markov(answers="all")
    model, batch = wired_induction(task), train.held_out(task, 50)
    model.unembed[58] = torch.tensor([1.0, 0, 0])  # Token 2 now votes for 0.
    assert not probe.induction(model, task, batch)["has_vote"]
    same_layer, earlier = (probe.parent_messages(model, task.graph(), [(0, 1)], i) for i in (0, 1))
    assert not same_layer.any() and torch.equal(earlier[0, :, 50:53], torch.eye(3))


@dataclass
class LookUp(Task):
    """The keys 3 and 4 each get a value from 0 to 2. Then comes one of them again."""

    shift: int = 0  # from a value's token to its class

    shape = (7, 7, 5)

    def sample(self, rng, batch_size, split="train"):
        values = rng.integers(3, size=(batch_size, 2))
        asked = rng.integers(2, size=batch_size)
        x = np.column_stack([0 * asked + 3, values[:, 0], 0 * asked + 4, values[:, 1], asked + 3])
        y = np.take_along_axis(values, asked[:, None], 1) + self.shift
        return Batch(x, y, [4], [1])

    def graph(self):
        return np.array([[-1, 0, -1, 2, -1]])


@as_shipped
def test_a_look_ups_vote_is_judged_on_its_answers_and_its_copy_can_be_the_embeddings():
    config = Config(d_in=7, d_out=7, layers=1, heads=1, width=14, smear=True)
    model, I = Transformer(config).requires_grad_(False), torch.eye(14)
    attn, model.embed.table[:], model.embed.previous[:] = model.blocks[0].attn, *(50 * I).split(7)
    attn.Q[0], attn.K[0], attn.V[0], attn.O[0] = 9 * I, torch.ones(7).diag(-7), I, 99 * I
    model.unembed[:] = I[:, :7] * (torch.arange(7) < 3)  # Only the values vote for themselves.
    batch = train.held_out(LookUp(), 200)

    def headings(task=None):
        task = task or LookUp()
        [panels] = probe.Induction()(model, task, train.held_out(task, 200))
        return [panel["says"] for panel in panels]

    assert train.evaluate(model, LookUp(), batch)["accuracy"] == 1
    assert [says[:7] for says in headings()] == ["1. Copy", "2. Matc", "3. Vote"]
    assert "embedding" in headings()[0]
    assert "not judged" in headings(LookUp(shift=4))[2]
    model.unembed[0, 3] = 2  # A key's logit is no rival, since another path may hold it down.
    assert probe.induction(model, LookUp(), batch)["has_vote"]
    model.unembed[0, 1] = 2
    assert not probe.induction(model, LookUp(), batch)["has_vote"]
    two_back = type("Mine", (LookUp,), dict(graph=lambda _: np.array([[-1, -1, 0, 1, 2]])))
    assert "embedding" not in headings(two_back())[0]


def test_the_heads_of_a_circuit_where_they_disagree():
    shares = torch.tensor([[0.9, 0.0], [0.6, 0.6], [0.2, 0.8]])  # Layer 1 has the best mean.
    layer, matchers = probe.matching_heads(shares, shares > 0.5)
    assert (layer, matchers.tolist()) == (0, [True, False])
    layer, matchers = probe.matching_heads(shares, shares > 1)
    assert (layer, matchers.tolist()) == (2, [True, True])
    shares = torch.tensor([[0.3, 0.3], [0.45, 0.5], [0.8, 0], [1, 1]])  # No layer reads the last.
    found = [probe.copying_head(shares, torch.tensor(enough)) for enough in (0.4, 0.6, 0.9)]
    assert found == [(1, 1), (2, 0), (2, 0)]


@as_shipped
@pytest.mark.parametrize(("share", "has_it"), [(0.22, False), (0.28, True)])
def test_a_copy_needs_a_quarter_of_the_way_and_a_match_half(share, has_it, monkeypatch):
    def mixed(model, x, sites, real=probe.activations):
        uniform, found = train.uniform_attention(x.shape[1]), real(model, x, sites)
        weights = [share, 2 * share]
        return {key: uniform.lerp(value, weights[key[0]]) for key, value in found.items()}

    task = Markov()
    monkeypatch.setattr(probe, "activations", mixed)
    circuit = probe.induction(wired_induction(task), task, train.held_out(task, 50))
    assert (bool(circuit["has_copy"]), bool(circuit["has_match"])) == (has_it, has_it)


def test_a_probe_is_scaled_by_the_rows_that_fit_it():
    features = np.array([[-1.0], [1], [-1], [1], [1000], [-1000]])
    found = probe.linear_probe(features, features[:, 0], 4)  # Ridge shrinks the slope to 4 / 5.
    assert found == pytest.approx([1 - 0.2**2] * 2)


def test_the_nulls_of_a_probe_go_by_the_rows_that_fit_it():
    labels = np.array([0, 0, 0, 1, 1, 1, 1, 1, 0])
    assert probe.linear_probe(np.eye(2)[labels], labels, 4, guess=True).tolist() == [0] * 4 + [1]
    values = np.array([1.0, 3, 4, 8])  # The guess is 2, and the scored rows have a variance of 4.
    assert probe.linear_probe(values[:, None], values, 2, guess=True).tolist() == [0, -8]


def test_a_number_is_right_within_30_percent():
    output = torch.tensor([[[12.5], [13.5], [0.2], [-8.0]]])
    assert probe.hits(output, np.array([[10, 10, 0.1, -10]])).tolist() == [[1, 0, 0, 1]]


def test_a_probe_finds_a_planted_feature_and_nothing_else():
    labels, noise = rng().integers(5, size=500), rng(1).standard_normal((500, 20))
    planted = noise + 3 * rng(2).standard_normal((5, 20))[labels]
    assert probe.linear_probe(1e4 + planted, labels, 400).mean() > 0.98
    assert probe.linear_probe(noise, labels, 400).mean() < 0.35
    assert probe.linear_probe(noise, noise[:, 0] - noise[:, 3], 400).mean() > 0.99
    assert probe.linear_probe(noise, 0 * labels, 400).mean() == 1  # one class


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [2, 3, 20])
def test_a_probe_is_scikit_learns_fit_and_gives_its_errors(classes):
    from sklearn import linear_model, pipeline, preprocessing

    labels = rng().integers(classes, size=3000)
    features = rng(1).normal(size=(3000, 8)) + rng(2).normal(size=(20, 8))[labels]
    theirs = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=50)
    )
    cut = 15 * classes  # With so few rows, another penalty would show.
    wanted = theirs.fit(features[:cut], labels[:cut]).predict(features[cut:]) == labels[cut:]
    assert (probe.linear_probe(features, labels, cut) == wanted).all()
    features[3, 1] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        probe.linear_probe(features, labels, cut)


@pytest.mark.filterwarnings("error")
def test_probes_that_use_all_their_iterations_say_nothing_of_it():
    features = rng().normal(size=(300, 6, 60)).cumsum(2).cumsum(2)  # These are slow to fit.
    labels = rng(1).integers(9, size=(300, 6))
    torch.set_num_threads(2)
    alone = probe.linear_probe(features[:, 0], labels[:, 0], 200)
    assert (probe.probe_each_shot(features, labels, 200)[:, 0] == alone).all()


@pytest.mark.parametrize(
    ("fitted", "scored", "cause"),
    [
        (np.arange(400) % 4, 4 + np.arange(400) % 4, "100%"),
        (np.arange(400) % 4, 2 + np.arange(400) % 4, "50%"),
        (np.full(400, 0.1), np.full(400, 0.1), "vary"),
        (np.full(400, 0.1, "float32"), np.full(400, 0.1, "float32"), "vary"),
        (np.arange(400.0), np.arange(400) / 10 + 0.1 - np.arange(400) / 10, "vary"),
        (np.zeros(400), np.arange(400.0), "vary"),
    ],
)
def test_a_latent_that_no_probe_could_read_is_refused(fitted, scored, cause, relay):
    model, _, batch = relay
    both = (replace(batch, latents={"odd": each[:, None]}) for each in (fitted, scored))
    with pytest.raises(UserError, match=cause) as refused:
        probe.decode(model, *both, ["odd"])
    assert "odd" in str(refused.value)
    with pytest.raises(UserError, match=cause):
        probe.linear_probe(rng().normal(size=(800, 2)), np.append(fitted, scored), 400)


def test_a_small_sample_that_misses_classes_by_luck_is_still_probed():
    for seed, (classes, cut, size) in enumerate([(59, 60, 60), (59, 100, 1000), (9, 40, 20)] * 50):
        labels = rng(seed).integers(classes, size=cut + size)
        assert checks.check_labels(labels, cut, "y") is None


def test_a_probes_r_squared_is_against_the_mean_and_not_against_zero():
    signal, noise = rng().normal(size=(2, 4000))
    found = probe.linear_probe(signal[:, None], 10 + signal + noise, 2000).mean()
    assert found == pytest.approx(0.5, abs=0.05)


def test_a_probe_is_scored_on_rows_that_it_has_not_seen():
    features, labels = np.eye(2)[[0, 1] * 10], np.array([0, 1] * 8 + [1, 0] * 2)
    assert probe.linear_probe(features, labels, 16).tolist() == [False] * 4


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


def test_the_interval_of_a_share_against_the_textbook():
    assert stats.interval(np.ones((20, 1), bool))[:, 0] == pytest.approx([0.839, 1], abs=1e-3)
    half = stats.interval(np.arange(100)[:, None] < 50)
    assert half[:, 0] == pytest.approx([0.404, 0.596], abs=1e-3)


@pytest.mark.parametrize(("slope", "truth", "widest"), [(1, 0.5, 0.25), (0.1, 0.095, 0.08)])
def test_the_interval_of_an_r_squared_covers_the_truth_and_little_more(slope, truth, widest):
    signal, noise = rng().normal(size=(2, 300, 100))  # 100 test sets
    labels = signal + noise
    low, high = stats.interval(1 - (slope * signal - labels) ** 2 / labels.var(0), labels)
    assert ((low < truth) & (truth < high)).mean() > 0.88 and (high - low).max() < widest


@as_shipped
def test_decode_finds_the_layer_that_fetches(relay):
    [[first, second]] = probe.Decode(latents="first,second", fit=200)(*relay)
    scores = {name: values[2] for name, values in ys(first).items()}
    assert [scores.pop(name) for name in ("layer 1", "layer 2")] == [1, 1]
    assert scores.pop("untrained") > 0.5  # random heads average all positions, the first too
    assert scores == pytest.approx(
        dict.fromkeys(["layer 0", "shuffled", "majority"], 0.25), abs=0.2
    )
    assert ys(second)["untrained"][2] > 0.45  # and the second, which the wired model does not fetch
    assert ys(second)["layer 0"] == pytest.approx([1, 0.25, 0.25], abs=0.08)
    assert ys(second)["shuffled"][0] < 0.8


def test_the_untrained_null_is_read_where_the_trained_model_does_best(monkeypatch):
    model, batch = starting.start(Relay(), layers=3).model, train.held_out(Relay(), 100)

    def planted(which, batch, _):
        """Shot s holds y at layer s. In the untrained model, shot 0 holds it at layer 1 instead."""
        stream = np.zeros((3, 100, 3, 4))
        for shot, layer in enumerate([0, 1, 2] if which is model else [1, 1, 2]):
            stream[layer, :, shot] = np.eye(4)[batch.y[:, shot]]
        return np.concatenate([stream, stream], axis=1)

    monkeypatch.setattr(probe, "residuals", planted)
    found = probe.decode(model, batch, batch, ["y"])["y"]["untrained"].mean(0)
    assert found[0] < 0.5 and found[1:].tolist() == [1, 1]


@as_shipped
def test_one_shot_is_probed_as_it_is_among_all(relay, capsys):
    [[every]], [[one]] = (
        probe.Decode(latents="second", fit=200, shot=s)(*relay) for s in (None, 1)
    )
    assert ys(one)["probe"] == pytest.approx([ys(every)[f"layer {i}"][1] for i in range(3)])
    [at_the_last, _] = re.findall(r"interval layer 0 (\S+)", printed(capsys))
    assert float(at_the_last) == pytest.approx(ys(every)["layer 0"][2], abs=1e-3)
    assert [*ys(one)["majority"], *ys(one)["shuffled"]] == pytest.approx(
        [ys(every)["majority"][1]] * 3 + [ys(every)["shuffled"][1]] * 3
    )
    with pytest.raises(UserError, match="no shot 3"):
        probe.Decode(shot=3)(*relay)


@as_shipped
def test_decode_fits_on_fresh_sequences_and_shows_the_tasks_ingredients(relay, monkeypatch):
    model, task, batch = relay
    monkeypatch.setattr(Relay, "ingredients", {"second": ("second",)})
    batch.latents["second"] = (batch.latents["second"] + 1) % 4  # in the test sequences alone
    [[panel]] = probe.Decode(latents="second", fit=200, shot=0)(model, task, batch)
    assert (ys(panel)["probe"], ys(panel)["ingredients"]) == ([0] * 3, [1] * 3)


@as_shipped
def test_the_papers_protocol_fits_on_four_fifths_and_scores_the_last(relay):
    model, task, batch = relay
    second = batch.latents["second"].copy()  # which layer 0 holds at shot 0
    second[320:] = (second[320:] + 1) % 4
    batch.latents["second"] = second
    [[panel]] = probe.Decode(latents="second", protocol="paper", shot=0)(model, task, batch)
    assert ys(panel)["probe"] == [0, 0, 0]
    with pytest.raises(UserError, match="--fit"):
        probe.Decode(protocol="paper", fit=500)(*relay)


def test_the_ingredients_null_reads_a_copy_but_not_a_sum(relay):
    model, _, batch = relay
    first, second = batch.latents["first"], batch.latents["second"]
    batch.latents |= dict(copy=first, sum=(first + second) % 4)
    both, names = (
        [probe.at_shots(batch.take(slice(i, None, 2)), [0]) for i in (0, 1)],
        ["copy", "sum"],
    )
    found = probe.decode(model, *both, names, dict.fromkeys(names, ("first", "second")))
    assert found["copy"]["ingredients"].mean() == 1 and found["sum"]["ingredients"].mean() < 0.5


@pytest.mark.parametrize("config", CONFIGS[:4:2])
def test_ablating_a_head_equals_zeroing_its_output_weights(config):
    model, x = model_and_input(config)
    ablated = train.predict(model, x, slice(None), probe.without_head(1, 0))
    assert not torch.allclose(ablated, model(x))
    model.blocks[1].attn.O.data[0] = 0
    torch.testing.assert_close(ablated, model(x))


@as_shipped
def test_ablate_tells_a_head_that_adds_a_constant_from_one_that_fetches(relay):
    model, task, batch = relay
    constant = model.blocks[0].attn
    constant.V[0, 4:10, 30], constant.O[0] = -5, torch.eye(34)  # it cancels a bias towards 0
    model.unembed[4:10, 0] = 45
    silenced, averaged = (probe.ablate(model, task, batch, mean)["accuracy"] for mean in (0, 1))
    assert silenced == pytest.approx(np.array([[0.25, 1], [1, 0.25], [1, 1]]), abs=0.06)
    assert averaged == pytest.approx(np.array([[1, 1], [1, 0.25], [1, 1]]), abs=0.06)
    batch.y[:40] = (batch.y[:40] + 1) % 4  # The intact model now gets a tenth wrong.
    panels = probe.Ablate()(model, task, batch)[1]  # of the accuracy
    assert "(0.90 in the intact model)" in panels[0]["says"]
    assert ["silenced" in panel["says"] for panel in panels] == [True, False]
    assert [panel["values"][0, 0] for panel in panels] == pytest.approx([0.25, 0.9], abs=0.06)
    for head in [(3, 0), (0, 2)]:
        with pytest.raises(UserError, match="there is no"):
            train.evaluate(*relay, probe.without_head(*head))


@as_shipped
def test_shots_counts_the_latent_that_is_asked_for(relay):
    scores = [ys(probe.Shots(against=name)(*relay)[0][0])["model"] for name in ("y", "second")]
    assert scores == [[1] * 3, pytest.approx([0.25] * 3, abs=0.07)]


def test_interchange_refuses_a_mismatch():
    words = ["interchange", ROOT / "pretrained/compose.pt", "--size=60", "--split=mismatch-a"]
    assert "--split" in refusal(probe.main, [*words, "--anyway"])


def test_holding_a_head_at_its_mean_keeps_each_positions_own_mean():
    z = torch.arange(8.0).view(2, 2, 2, 1)  # (B, H, T, E)
    held = probe.without_head(0, 1, mean=True)(0, "z", z)
    assert held.flatten().tolist() == [0, 1, 4, 5, 4, 5, 4, 5]


@pytest.mark.parametrize("analysis", [probe.Ablate, probe.Patch, probe.Trace])
def test_too_many_sequences_are_refused_before_any_pass(analysis):
    model, task = building.untrained(Config(positions=48, width=128)), Relay(vocab=3)
    model.embed.register_forward_hook(lambda *_: pytest.fail("it ran the model"))
    x = torch.zeros(1, 48, dtype=torch.long).expand(100_000, 48)
    with pytest.raises(UserError, match=r"limit.*--size"):
        analysis()(model, task, replace(train.held_out(task, 2), x=x, at=torch.tensor([1, 3, 47])))


@as_shipped
def test_every_table_has_heads_over_its_columns_and_ablate_prints_what_it_draws(relay, capsys):
    probe.Attention()(*relay), probe.Patch(size=20)(*relay)
    assert len(re.findall("(on|at) block 0 block 1 ", printed(capsys).replace("| ", ""))) == 1 + 3
    drawn_row, *_ = probe.Ablate()(*relay)
    assert printed(capsys).count("head 0 1 layer 0") == len(drawn_row) == 2


def test_trace_names_the_strong_heads_and_the_layer_from_which_a_part_decides():
    def in_words(streams, writers):
        route = probe.Route(torch.tensor(streams), torch.tensor(writers), [])
        return probe.Trace().in_words(Transformer(Config(layers=3, heads=2, mlp=1)), "f", route)

    strong = [[0.2, 0.09, 0.9], [0, 0.6, 0.9], [0, 0, 0]]  # The last column is the MLP.
    weak = [[0.01, 0.02, 0.9], [0.05, 0, 0.9], [0, 0, 0]]
    assert re.search(r"layer 1 on.*: 1.1 \(0.60\), 0.0 \(0.20\)$", in_words([0.4, 0.5, 1], strong))
    assert re.search(r"layer 2 on.*: 1.0 \(0.05\)$", in_words([0.6, 0.4, 1], weak))
    assert not re.search(r"layer \d", in_words([0.1, 0.2, 0.3], weak))


@pytest.fixture
def two_legs(relay):
    """Head 1.0 takes the first token to position 3, and head 2.1 takes it on from there."""
    model, task, batch = relay
    for weight in model.blocks.parameters():
        weight.zero_()
    first, second, I = model.blocks[1].attn, model.blocks[2].attn, torch.eye(4)
    first.K[0] = first.O[0] = second.K[1] = second.O[1] = torch.eye(34)
    first.Q[0, 4:10, 4], first.V[0, :4, 26:30] = 50, I
    second.Q[1, 4:10, 4 + 3], second.V[1, 26:30, 30:] = 50, I
    return model, task, batch


@as_shipped
@pytest.mark.parametrize(
    ("cuts", "wanted"),
    [
        ((), [[1, 0, 0], [0, 1, 0], [0, 0, 1]]),  # The blocks begin at 3 and 5.
        ((3, 4), [[1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        ((4,), [[1, 0], [1, 0], [0, 1]]),
        (np.array([1, 3]), [[1, 0, 0], [0, 0, 1], [0, 0, 1]]),
    ],
)
def test_patch_follows_a_token_along_the_route_that_was_wired(two_legs, cuts, wanted):
    model, _, batch = two_legs
    first, *others = probe.patch(model, batch, cuts=cuts)
    assert first.numpy() == pytest.approx(np.array(wanted), abs=1e-4)
    assert len(others) == len(wanted[0]) - 1
    assert all(part.isnan().all() for part in others)


@as_shipped
def test_trace_finds_the_head_that_works_before_the_answers_position(two_legs, capsys):
    model, _, batch = two_legs
    first, *others = probe.trace(model, batch)
    assert first.streams.tolist() == pytest.approx([0, 0, 1], abs=1e-4)
    assert first.writers.numpy() == pytest.approx(np.array([[0, 0], [1, 0], [0, 1]]), abs=1e-4)
    assert all(not part.moves_the_answer and part.writers.isnan().all() for part in others)
    [[curves, writers]] = probe.Trace()(*two_legs)
    assert list(curves["series"]) == ["block 0"] and writers["xticks"] == ["head 0", "head 1"]
    assert re.search(r"block 0: [^:]* layer 2 on\. Its strongest heads: 1\.0", printed(capsys))


@as_shipped
def test_patch_has_a_panel_for_each_part_of_the_cuts_and_the_shot_that_were_typed(two_legs):
    [row] = probe.Patch(cuts=" 1, 3", shot=1)(*two_legs)  # Shot 1 stands at position 3.
    assert [panel["title"] for panel in row] == ["position 0", "positions 1-2", "the last token"]
    assert row[0]["values"] == pytest.approx(np.array([[1, 0, 0], [0, 0, 1], [0, 0, 1]]), abs=1e-4)
    assert plots.figure([row]).axes
    [[panel, _]] = probe.Patch(cuts="1", shot=0)(*two_legs)  # There head 2.1 reads both positions.
    assert panel["values"][1] == pytest.approx([0.5, 0.5], abs=0.01)


def test_patch_and_trace_say_when_the_embedding_carries_a_token_across_a_cut(capsys):
    for smear in (False, True):
        model = building.untrained(Config(d_in=4, d_out=4, smear=smear))
        probe.Trace()(model, Relay(), train.held_out(Relay(), 10))
        assert ("--smear" in printed(capsys)) == smear


@pytest.mark.parametrize("analysis", [probe.Patch, probe.Trace])
@pytest.mark.parametrize("cuts", ["4,2", "2,2", "0", "6", "-1", "1.5", "two"])
def test_cuts_out_of_order_or_out_of_range_are_refused(analysis, cuts, relay):
    with pytest.raises(UserError, match="--cuts"):
        analysis(cuts=cuts)(*relay)


@as_shipped
def test_twins_are_paired_at_random_so_rows_in_class_order_do_no_harm(relay):
    model, _, batch = relay
    two_classes = batch.take(batch.x[:, 0] < 2)
    in_order = two_classes.take(two_classes.x[:, 0].argsort().repeat_interleave(3))
    assert probe.trace(model, in_order)[0].streams.tolist() == pytest.approx([0, 1, 1], abs=1e-4)


@as_shipped
@pytest.mark.parametrize("task", [Regression(examples=3), Compose(curriculum="1-1-2")])
def test_trace_against_whole_forward_passes(task):
    model = starting.start(task, layers=2, heads=2, init_scale=4, zero_init=False).model
    batch, shot = train.held_out(task, 30), len(train.held_out(task, 1).at) - 1
    x = batch.x[:, : batch.at[shot] + 1]
    twins = x.clone()
    first_part = slice(2 if task.block_names else 6)
    order = np.random.default_rng(0).permutation(30)
    twins[order, first_part] = x[np.roll(order, 1), first_part]
    donated = probe.activations(model, twins)

    def answer(x, hooks=()):
        output = train.predict(model, x, [-1], list(hooks))[:, 0]
        return output.softmax(-1) if task.block_names else output

    def effect(layer, site, where):
        def change(value):
            value[where] = donated[layer, site][where]

        way = answer(twins) - answer(x)
        return ((answer(x, [HookAt(layer, site, change)]) - answer(x)) * way).sum() / (way**2).sum()

    found = probe.trace(model, batch, shot)[0]
    for layer in (0, 1):
        places = [("z", np.s_[:, 0]), ("z", np.s_[:, 1]), ("mlp", np.s_[:])]
        wanted = [effect(layer, *place).item() for place in [*places, ("resid", np.s_[:, -1])]]
        assert [*found.writers[layer], found.streams[layer]] == pytest.approx(wanted, abs=1e-3)


def test_the_distance_between_unrelated_answers_ignores_their_level():
    y = torch.tensor([[[100.0, 7]], [[101, 7]], [[103, 9]]])  # The steps are 1, 8 and 13, squared.
    assert probe.unrelated_distance(y) == pytest.approx(22 / 3)


SCALED = "h = self.embed(x)  #", "h = 3 * self.embed(x)  #"
SKIP = "return self.norm(h) @", "return self.norm(h + 3 * self.embed(x)[:, at]) @"


def edited_copy(model, change, monkeypatch):
    edit_model(monkeypatch, change)
    edited = building.Transformer(model.config).requires_grad_(False)
    edited.load_state_dict(model.state_dict())
    return edited


@as_shipped
def test_a_forward_that_scales_the_embedding_is_followed(monkeypatch):
    task = Compose(curriculum="1-1-2")
    model = starting.start(task, layers=2, init_scale=4, zero_init=False).model
    edited, same = edited_copy(model, SCALED, monkeypatch), copy.deepcopy(model)
    for table in (same.embed.table, same.embed.previous, same.embed.position):
        table.data *= 3

    def numbers(model):
        batch = train.held_out(task, 40)
        routes = probe.trace(model, batch)
        found = [probe.patch(model, batch), *(r.writers for r in routes)]
        return torch.cat([each.flatten() for each in found])

    torch.testing.assert_close(numbers(edited), numbers(same), atol=1e-3, rtol=0)
    assert (numbers(edited) - numbers(model)).abs().max() > 0.1
    assert probe.learn_swap(edited, task, train.held_out(task, 99), "inner", steps=1).layer == 0


@as_shipped
def test_a_further_skip_is_followed_and_interchange_refuses_it(relay, monkeypatch):
    model, task, batch = relay
    model.unembed[:4] = torch.eye(4)  # It reads the last token once, and thrice by the skip.
    edited = edited_copy(model, SKIP, monkeypatch)
    as_numbers = replace(batch, y=torch.eye(4)[batch.y])
    assert probe.trace(edited, as_numbers)[2].streams.tolist() == pytest.approx([1 / 4] * 3)
    assert probe.patch(edited, as_numbers)[2].numpy() == pytest.approx(
        np.tile([0, 0, 0.25], (3, 1))
    )
    with pytest.raises(UserError, match="forward"):
        probe.learn_swap(edited, task, batch, "first", layer=1, steps=1)


@pytest.mark.parametrize("task", [Markov(context=5), Regression(examples=3)])
def test_trace_finds_no_route_in_a_model_that_hardly_answers(task):
    model = starting.start(task).model
    model.unembed.data *= 1e-3
    assert not any(part.moves_the_answer for part in probe.trace(model, train.held_out(task, 30)))
    assert plots.figure(probe.Trace()(model, task, train.held_out(task, 30))).axes


def two_hop():
    return runpy.run_path(ROOT / "docs/exercises/two_hop.py")["TwoHop"]


@pytest.mark.parametrize(("rows", "queries"), [(4, 4), (2, 1), (7, 3)])
def test_two_hops_by_dictionaries_in_its_own_sequences_and_in_twins(rows, queries):
    batch = train.held_out(two_hop()(rows, queries), 300)
    assert batch.at.tolist() == list(range(4 * rows, 4 * rows + queries))
    same_row = []
    for x, y, other in zip(
        batch.x.tolist(), batch.y.tolist(), batch.x.roll(1, 0).tolist(), strict=True
    ):
        link = dict(zip(x[: 4 * rows : 2], x[1 : 4 * rows : 2], strict=True))
        assert y == [link[link[a]] for a in x[4 * rows :]]
        assert sorted(x[: 2 * rows]) == sorted(other[: 2 * rows]) == list(range(2 * rows))
        assert sorted(x[2 * rows : 4 * rows]) == list(range(rows, 3 * rows))
        same_row.append(x[1] == x[2 * rows])
    assert np.mean(same_row) == pytest.approx(1 / rows, abs=0.08)  # Places give nothing away.


@as_shipped
@slow
def test_patch_trace_and_ablate_agree_on_how_a_two_hop_model_works():
    run = train.fit(two_hop()(), seed=100, out="run")
    batch = train.held_out(run.task, 128)
    assert run.rows[-1]["accuracy"] > 0.98
    where = probe.patch(run.model, batch, cuts=[8, 16])[0]  # if the first table is changed
    assert where[-2, 0] < 0.5  # Both ways need it to have left the table before the last layer.
    heads = probe.trace(run.model, batch, cuts=[8, 16])[0].writers[:, :2].numpy()
    first_to_carry = tuple(np.argwhere(heads > 0.5)[0])
    assert probe.ablate(run.model, run.task, batch, mean=True)["accuracy"][first_to_carry] < 0.9


@as_shipped
def test_a_swap_that_only_scrambles_scores_what_the_wrong_donor_does(relay):
    """The directions are right for `first`, so for the unrelated `second` they are useless."""
    model, task, _ = relay
    directions, batch = torch.eye(34)[:, 30:], train.held_out(task, 3000)
    useful = probe.try_swap(model, task, batch, probe.Swap("first", 1, 2, directions))
    batch.latents |= dict(first=batch.latents["second"], second=batch.latents["first"])
    useless = probe.try_swap(model, task, batch, probe.Swap("first", 1, 2, directions))
    found = [each[kind].mean() for each in (useful, useless) for kind in ("learned", "wrong donor")]
    assert found == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3], abs=0.04)  # of the 3 other tokens


@as_shipped
def test_interchange_finds_the_directions_only_where_the_value_is(relay, capsys):
    def followed(layer):
        command = probe.Interchange(latents="first", layer=layer, rank=4, fit=200, steps=40)
        [[panel]] = command(*relay)
        return {kind: panel["series"][kind][0] for kind in ("learned", "random")}

    assert followed(None) == pytest.approx(dict(learned=1, random=0), abs=0.05)
    assert "after layer 1 at shot 2, with rank 4" in printed(capsys)
    assert followed(0) == dict(learned=0, random=0)
    assert probe.learn_swap(*relay, "first", steps=0).directions.shape == (34, 11)
    with pytest.raises(UserError, match="does not use second"):
        probe.Interchange(latents="second", rank=4)(*relay)


@as_shipped
def test_interchange_is_scored_on_the_test_pairs(relay):
    model, task, batch = relay
    first = batch.latents["first"]
    lying = replace(batch, latents=batch.latents | dict(first=(first + 1) % 4)).take(slice(99))
    found = probe.interchange(model, task, batch, lying, "first", layer=1, rank=4, steps=40)
    assert 20 < len(found["learned"]) < 99
    assert found["learned"].mean() < 0.05
    command = probe.Interchange(latents="first", layer=1, shot=1, rank=4, fit=200, steps=40)
    [[panel]] = command(model, task, lying)
    assert panel["series"]["learned"] < 0.05 and "at shot 1" in panel["says"]


def test_a_swap_goes_in_the_layer_whose_trial_went_best(monkeypatch):
    monkeypatch.setattr(probe.SwapSearch, "trial", lambda _, layer, *more: [0.2, 0.9, 0.4][layer])
    model, batch = starting.start(Relay(), layers=4).model, train.held_out(Relay(), 50)
    assert probe.learn_swap(model, Relay(), batch, "first", steps=0).layer == 1


def test_a_swap_that_would_not_change_the_answer_is_not_counted():
    task = Compose()
    batch = train.held_out(task, 500)
    _, wanted, usable = probe.pairs(task, batch, "inner", 8)
    b, inner = batch.latents["b"][:, 8], batch.latents["inner"][:, 8]
    assert len(usable) > 100
    for i in usable:
        assert wanted[i] == task.g[b[i], inner[i - 1]] != batch.y[i, 8] and b[i] != b[i - 1]


@as_shipped
def test_look_reads_the_tokens_as_they_are_typed_and_invents_none():
    task = Markov(answers="all")
    [attention, answer], *_ = probe.Look(input="0 1, 2 0")(wired_induction(task), task, None)
    assert attention["xticks"] == [0, 1, 2, 0]
    looks_at = dict(zip(attention["yticks"], attention["values"].argmax(1), strict=True))
    assert (looks_at["0.1"], looks_at["1.0"]) == (2, 1)  # the parent, and the follower of 0
    assert "tokens" in attention["xlabel"]
    assert answer["series"]["ideal"] == pytest.approx(np.array([0.1, 1.1, 0.1]) / 1.3)
    assert answer["series"]["model"] == pytest.approx(torch.tensor([0, 1, 0.25]).softmax(0), 1e-4)
    for text, named in [("0 3", "0 to 2"), ("a b", "0 to 2"), ("0 1 0 2 2", "42")]:
        with pytest.raises(UserError, match=named):
            probe.Look(input=text)(wired_induction(Markov()), Markov(), None)


@as_shipped
def test_look_keeps_each_heads_whole_pattern_for_all():
    task = Markov(answers="all")
    _, *rows = probe.Look(input="0 1 2 0")(wired_induction(task), task, None)
    panels = {panel["title"]: panel for panel in itertools.chain(*rows) if panel["detail"]}
    assert len(panels) == 4 and panels["head 0.1"]["yticks"] == [0, 1, 2, 0]
    assert panels["head 0.1"]["values"].argmax(1).tolist() == [0, 0, 1, 2]


def test_look_gives_no_ideal_for_tokens_that_cannot_occur(capsys):
    task = Compose()
    model, real = starting.start(task, layers=1).model, train.held_out(task, 1).x[0, :17].tolist()
    clashing = [*real[:2], real[0], (real[1] + 1) % 6, *real[4:]]  # f has two values at one x.
    for tokens, possible in [(real, True), (clashing, False)]:
        [_, answer], *_ = probe.Look(input=" ".join(map(str, tokens)))(model, task, None)
        assert ("ideal" in answer["series"]) == possible == ("cannot occur" not in printed(capsys))


@pytest.mark.parametrize(
    ("task", "flags", "is_ideal"),
    [
        (Regression(answers="all", pool=2), dict(split="train"), False),
        (Regression(answers="all", pool=2), dict(split="test"), True),
        (Regression(answers="all"), dict(split="train"), True),
        (Compose(), dict(split="mismatch"), False),
        (Compose(), dict(against="inner"), False),
    ],
)
def test_nothing_that_a_model_can_beat_is_called_ideal(task, flags, is_ideal):
    command = probe.Shots(**flags)
    model = starting.start(task, layers=1, eval_size=16).model
    [[panel]] = command(model, task, train.held_out(task, 10, command.split))
    assert any("ideal" in name for name in panel["series"]) == is_ideal


def test_look_shows_a_sequence_of_the_split_that_was_asked_for():
    task = Compose()
    model = starting.start(task, layers=1).model
    [[attention, _]] = probe.Look(split="mismatch")(model, task, None)
    assert attention["xticks"] in train.held_out(task, 100, "mismatch").x[:, :17].tolist()


def test_look_shows_no_ideal_that_reads_latents_which_the_user_did_not_give(relay):
    peeking = slipped(lambda b: {}, ideal=lambda self, b: torch.eye(4)[b.y])
    [_, answer], *_ = probe.Look(input="2 0 1 1")(relay[0], peeking, None)
    assert list(answer["series"]) == ["model"]
    with pytest.raises(UserError, match="2, 4, 6 tokens"):
        probe.Look(input="2 0 1")(*relay)


@pytest.mark.parametrize("task", [Regression(link="cube"), Markov()])
def test_a_dead_model_scores_chance(task):
    model, batch = starting.start(task).model.requires_grad_(False), train.held_out(task, 100)
    model.unembed.zero_()
    [[panel]], (chance, ideal) = (
        probe.Shots()(model, task, batch),
        train.baselines(task, batch).values(),
    )
    found = dict(zip(panel["xticks"], panel["series"]["loss"], strict=True))
    assert [found["model"], found["chance"], found["ideal"]] == pytest.approx(
        [chance, chance, ideal], rel=1e-4
    )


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


def test_a_model_is_asked_about_other_settings_of_its_task(drawn):
    def shots(words):
        probe.main(f"shots {words} --size 16".split())
        return drawn[-1][0][0]

    tiny("--answers all --out all"), tiny("--out last"), tiny("--arch standard --out sinusoids")
    task = Markov(alpha=1, context=9, answers="all")
    wanted = train.evaluate(train.load("all")[0], task, train.held_out(task, 16))["loss_by_shot"]
    curve = shots("all --target alpha=1 --target context=9")
    assert ys(curve)["model"] == pytest.approx(wanted, abs=1e-5) and "never" not in curve["run"]
    assert "never answered at position 40" in shots("last --target context=40")["run"]
    assert "never answered at position 60" in shots("sinusoids --target context=60")["run"]
    assert "--context 41" in refusal(shots, "last --target context=60")
    assert "--lr" in refusal(shots, "last --target lr=1")


@pytest.mark.parametrize("task", EVERY_TASK)
def test_every_analysis_runs_on_every_task(task, capsys, drawn):
    tiny(f"{task} --out run")
    for name in ("shots", "decode", "attention", "ablate", "patch", "trace"):
        probe.main([name, "run", "--size", "20", *["--fit=40"] * (name == "decode")])
        assert json.loads(Path(f"{name}.json").read_text())["panels"][0][0]["title"].startswith(
            "run"
        )
    probe.main(["look", "run"])
    assert re.search(r"\ntruth .*\nmodel ", capsys.readouterr().out)
    assert "choose from" in refusal(probe.main, "decode run --latents typo".split())
    assert "choose from" in refusal(probe.main, "shots run --split typo".split())
    assert "config.json" in refusal(probe.main, "shots run --out run/config.png".split())


# transfer.py -------------------------------------------------------------------------------------


def rows_of(*losses, every=10, **levels):
    levels = levels or dict(ideal_loss=1)
    return [dict(step=every * i, loss=v, chance_loss=3, **levels) for i, v in enumerate(losses)]


def test_updates_to_a_goal_by_hand():
    rows = rows_of(3, 2.1, 1.9, 1.5)
    found = [transfer.updates_to(rows, share) for share in (0.5, 0.75, 0.9, 0)]
    assert found == pytest.approx([15, 30, math.inf, 0])
    assert transfer.updates_to(rows_of(3, 2, 1)) == pytest.approx(18)  # The goal is 1.2.
    assert transfer.updates_to_keep(rows_of(3, 1, 3), 0.5) == math.inf  # met, and lost again
    assert goals.goal_of(rows_of(3, ideal_loss=1, simpler_loss=1.8)).level == pytest.approx(1.08)
    assert transfer.spread([30, math.inf, 10]) == "30 (30, never, 10)"


def log_that_scores_like(output, task, test):
    """A log whose model starts at chance, and then gives these outputs."""
    references = train.references(task, test)
    rows = []
    for step, each in enumerate([torch.zeros_like(output), output]):
        rows.append(train.as_numbers(train.answer_scores(task, each, test)) | references)
        rows[-1]["step"] = step
    return rows


def counter(task, batch, parents):
    """A lower order's counts at every token of a diag chain, written apart from Markov.simpler."""
    counts = np.zeros((*batch.y.shape, task.vocab), dtype=np.float32)
    for i, x in enumerate(batch.x.tolist()):
        for shot, t in enumerate(batch.at.tolist()):
            for s in range(parents, t + 1):
                counts[i, shot, x[s]] += x[s - parents : s] == x[t + 1 - parents : t + 1]
    return torch.tensor(counts)


SPREAD = [
    *(Markov(n=n, answers=answers) for n in (2, 3, 4) for answers in ("last", "all")),
    Markov(n=3, parents="free", context=20, answers="all"),
    Markov(n=3, vocab=2, alpha=1, context=60),
    Markov(vocab=8, pool=4, answers="all"),
    *(Regression(link, answers=answers) for link in tasks.POWERS for answers in ("last", "all")),
    Regression(noise=0.5, examples=8),
    Regression("quad", d=2, examples=100),
    Regression("cube", examples=100),
    *(Compose(curriculum=each) for each in ("4-4-4", "5-5-2", "4-4-12")),
    *(Modexp(23, each) for each in ("10-10-4", "4-4-16")),
]


@pytest.mark.parametrize("task", SPREAD, ids=repr)
def test_the_goal_is_met_near_the_ideal_and_by_nothing_simpler(task):
    test = train.held_out(task, 60 if task.block_names else 300)
    ideal, rivals = task.ideal(test), list(task.simpler(test).values())
    assert rivals
    nearly_ideal = ideal.clamp(min=-20) * 0.9 if ideal.shape[-1] > 1 else ideal * 0.9
    assert transfer.updates_to(log_that_scores_like(nearly_ideal, task, test)) <= 1
    if isinstance(task, Markov) and task.parents == "diag" and task.answers == "all":
        test = test.take(slice(40))
        counts = [counter(task, test, parents) for parents in range(task.n - 1)]
        rivals = [output[:40] for output in rivals]
        rivals += [(each + smoothing).log() for each in counts for smoothing in (0.1, 0.5, 2)]
    for output in rivals:
        assert transfer.updates_to(log_that_scores_like(output, task, test)) == math.inf


@pytest.mark.parametrize("task", [Compose(curriculum="0-0-12"), Compose(curriculum="1-1-4")])
def test_a_goal_that_even_the_ideal_misses_times_no_run(task, capsys):
    test = train.held_out(task, 60)
    rows = log_that_scores_like(9 * torch.eye(6)[test.y], task, test)
    assert transfer.updates_to(rows) == math.inf
    transfer.summarise("a", [rows], [0], None)
    assert "even the ideal" in printed(capsys)
    assert "even the ideal" in transfer.speed_ups([rows], [rows], None)


def test_a_goal_that_something_simpler_meets_times_no_run():
    ability = dict(metric="zero_shot", level=0.9, scores=dict(chance=0.5, copying=0.95, ideal=1))
    rows = [dict(step=10 * i, zero_shot=z, ability=ability) for i, z in enumerate([0, 0.8, 1])]
    assert transfer.updates_to(rows) == math.inf
    ability["scores"]["copying"] = 0.85
    assert transfer.updates_to(rows) == pytest.approx(15)


def test_a_coin_flip_between_the_two_possible_answers_gets_no_time():
    task = slipped(
        lambda b: dict(y=b.y % 2), ideal=lambda s, b: 99 * torch.eye(6)[b.y], shape=(6,) * 3
    )
    test = train.held_out(task, 100)
    coin = torch.tensor([9.0, 9, 0, 0, 0, 0]).expand(100, 3, 6)
    assert transfer.updates_to(log_that_scores_like(coin, task, test)) == math.inf
    assert transfer.updates_to(log_that_scores_like(task.ideal(test), task, test)) == pytest.approx(
        0.9
    )


@pytest.mark.parametrize(
    ("task", "share"),
    [(Markov(answers="all"), 0.9), (Markov(), 0.5), (Markov(3, answers="all"), 0.5)],
)
def test_only_2_grams_with_all_answers_must_come_nine_tenths_of_the_way(task, share):
    found = train.references(task, train.held_out(task, 200))
    way = found["simpler_loss"] - found["ideal_loss"]
    assert found["ability"]["level"] == pytest.approx(found["simpler_loss"] - share * way)


@pytest.mark.parametrize(
    "words",
    [
        "--task regression --examples 4 --noise 10 --source link=lin --target link=quad",
        "--task relay --source task=markov,vocab=4,context=5 --target vocab=4",
    ],
)
def test_without_an_ideal_no_goal_is_made_up(words, capsys, drawn):
    transfer.main(f"compare {words} --seeds 0 {TINY}".split())
    assert re.search(r"speed-up not measured[^=]*--share", printed(capsys))
    [folder] = Path("runs").glob("*-from-*")
    transfer.main(["report", folder])
    text = printed(capsys)
    assert "--share" in text and f"loss {log(folder)[-1]['loss']:.3f}" in text
    assert "never" not in text and "NaN" not in Path(folder, "log.jsonl").read_text()
    assert len(drawn) == 2 and "goal" not in str([panel.get("levels") for panel in drawn[1][0]])
    with pytest.raises(UserError, match="share"):
        transfer.updates_to(log(folder))
    transfer.main(["report", folder, "--share", "0.99"])  # This level may be out of reach.
    assert "not reached" in (text := printed(capsys)) and "never" not in text


@pytest.mark.parametrize(("ideal", "level"), [(None, 0.5), (True, math.log(4) / 2)])
def test_a_tasks_own_goal_stands_even_halfway_or_without_an_ideal(ideal, level):
    task = slipped(
        lambda b: {},
        ideal=lambda s, b: ideal and 99 * torch.eye(4)[b.y],
        ability=lambda s, simpler, best: ("loss", (simpler + best) / 2 if ideal else 0.5),
    )
    assert goals.goal_of(fit(task).rows).level == pytest.approx(level, abs=1e-5)


@pytest.mark.parametrize(
    ("scores", "more", "then", "now"),
    [
        (dict(ideal=1), {}, 2, 1.2),
        (dict(ideal=1), {}, 2.5, 2.5),  # a task's own goal, or regression's
        ({}, {}, 1.5, None),
        ({}, {}, 0.7, 0.7),
        ({"averaging the y's": 2}, {}, 1.5, None),
        ({"counting symbols": 2, "ideal": 1}, {}, 1.5, 1.5),
        ({"counting symbols": 2, "ideal": 1}, dict(loss_by_shot=[1]), 1.5, 1.1),
        (
            {"counting symbols": 2, "counting 2-grams": 2, "ideal": 1},
            dict(loss_by_shot=[1]),
            1.5,
            1.5,
        ),
    ],
)
def test_a_log_whose_goal_has_no_version_gets_todays(scores, more, then, now):
    ability = dict(metric="loss", level=then, scores=dict(chance=3) | scores)
    assert goals.goal_of([dict(ability=ability) | more]).level == pytest.approx(now)


def test_an_older_logs_ideal_is_no_simpler_algorithm():
    row = dict(loss_by_shot_of_ideal=[1, 1], loss_by_shot_of_a=[5, 3], loss_by_shot_of_b=[2, 4])
    assert older.row(row)["simpler_loss"] == 3
    assert "simpler_loss" not in older.row(dict(loss_by_shot_of_ideal=[1, 1]))


@as_shipped
def test_an_older_log_gets_todays_goal_or_a_refusal(capsys, drawn):
    def reported(name):
        transfer.main(["report", ROOT / f"pretrained/{name}.pt"])
        updates = re.search(r"updates to the goal (\w+)", printed(capsys))[1]
        return train.read(ROOT / f"pretrained/{name}.pt").rows, updates

    assert reported("modexp-0-0-24")[1] == "not"  # reached. Its log has no ideal zero-shot score.
    for name, metric, level in [
        ("modexp-4-4-16", "zero_shot", 0.9),
        ("markov-n3-all", "loss", 0.51),
    ]:
        rows, updates = reported(name)
        steps, values = np.transpose([(row["step"], row[metric]) for row in rows])
        assert np.interp(float(updates), steps, values) == pytest.approx(level, abs=0.01)
    with pytest.raises(UserError, match="share"):
        transfer.updates_to(rows)
    transfer.main(["report", RELEASES / "0f7871e/markov"])
    assert "counting symbols" in printed(capsys)


def test_runs_are_printed_under_their_own_goals(capsys, drawn):
    other = dict(ideal_loss=2)
    paths = [write_run("a"), write_run("b", task="b", levels=other), write_run("c", task="c")]
    transfer.main(["report", *paths])
    assert re.findall(r"Goal \d|== \w", printed(capsys)) == [
        "Goal 1",
        "== a",
        "== c",
        "Goal 2",
        "== b",
    ]
    assert list(drawn[0][0][0]["levels"]) == ["chance 3.000"]  # The others would not say whose.
    transfer.main(["report", "a", "c"])
    assert "Goal" not in printed(capsys) and drawn[1][0][0]["levels"]["goal 1.200"] == 1.2


def test_a_fine_tunes_time_has_all_its_sources_updates_beside_it(capsys, drawn):
    task = Markov(context=4)
    for seed, first in enumerate([3, 5]):  # The seeds' sources have stopped at different steps.
        source = fit(
            task, steps=9, seed=seed, stop_at_goal=True, train_goal="loss=0", out=f"{seed}"
        )
        source = replace(source, step=first, reached=3)
        middle = fit(task, init=transfer.transplant(source, "*"), seed=seed, out=f"middle{seed}")
        fit(task, init=middle, seed=seed, steps=1, out=f"last-seed{seed}")
    [line] = logs.group([Path("last-seed0"), Path("last-seed1")])
    assert [each.earlier_updates for each in line.seeds] == [5, 7]
    capsys.readouterr(), transfer.summarise("a", [rows_of(3, 1)] * 2, [5, 7], 0.5)
    assert "sources' updates 11 (10, 12)" in printed(capsys)
    unknown = fit(task, init=fit(task, init=middle.model, out="from-a-model"), out="after-it")
    assert math.isnan(train.read(unknown.path).updates)

    chain = {"steps": 9, "step": 4, "from steps": 100}
    assert older.with_earlier_updates(chain)[logs.EARLIER] == 104
    assert logs.EARLIER not in older.with_earlier_updates(chain | {"from stop_at_goal": True})


@pytest.mark.parametrize(
    ("setting", "values"),
    [("pool", [2, 16, 256, 0]), ("lr", [0, 2, 16]), ("freeze", ["4-4-16", "10-10-4"])],
)
def test_a_sweep_is_printed_and_drawn_in_order_of_size(setting, values, capsys, drawn):
    for value in values:
        write_run(f"a{value}", recipe={"steps": 10, "seed": 0, setting: value})
    transfer.main(["report", *sorted(os.listdir())])
    assert re.findall(r"== a(\S+):", printed(capsys)) == list(map(str, values))
    assert [str(tick).split()[0] for tick in drawn[0][0][0]["xticks"]] == list(map(str, values))


@slow
@as_shipped
def test_a_speed_up_to_the_default_goal_does_not_depend_on_the_evaluations(capsys, drawn):
    found = []
    for every in (100, 10):
        words = "compare --answers all --source n=2 --target n=3 --seeds 0 --context 20"
        transfer.main(f"{words} --steps 1200 --eval-every {every} --eval-size 100".split())
        found.append(float(re.search(r"speed-up (\S+)x \(\1x\)", printed(capsys))[1]))

    updates = {}
    for run in map(train.read, Path("runs").iterdir()):
        if run.task.n == 3 and run.recipe.eval_every == 10:
            halfway = (run.rows[0]["simpler_loss"] + run.rows[0]["ideal_loss"]) / 2
            updates[bool(run.source)] = next(r["step"] for r in run.rows if r["loss"] <= halfway)
    coarse, fine = found
    assert fine == pytest.approx(updates[False] / updates[True], rel=0.06)
    assert coarse == pytest.approx(fine, rel=0.2)


def write_run(name, seed=0, losses=(3, 2), task="markov", lr=1, levels=None, **more):
    """A run folder's config.json and log.jsonl, by hand. Its recipe has 10 steps."""
    config = dict(task=dict(name=task), model={}, recipe=dict(steps=10, seed=seed, lr=lr)) | more
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    rows = rows_of(*losses, **levels or {})
    Path(name, "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Path(name)


def test_report_against_a_count_by_hand(capsys, drawn):
    for seed, last in enumerate([1, 2.2, 2]):
        write_run(f"a-seed{seed}", seed, (3, last))
    transfer.main("report a-seed0 a-seed1 a-seed2".split())
    assert "goal never (9, never, never)" in printed(capsys)
    transfer.main("report a-seed0 a-seed1 a-seed2 --share 0.5".split())
    assert "goal 10 (5, never, 10) gap to the ideal loss 1.000 (0.000, 1.200, 1.000)" in printed(
        capsys
    )
    transfer.main("report a-seed0 a-seed1 a-seed2 --share 0.2".split())
    assert "to the goal 4 (2, 5, 4)" in printed(capsys)
    transfer.main(["report", write_run("b", levels=dict(other=0))])
    assert "--share" in (text := printed(capsys)) and "gap" not in text


def test_a_saved_model_is_reported_from_its_own_log(capsys, drawn):
    tiny("--context 4 --out a --save b.pt"), saved(train.read("a"), "bare.pt")
    capsys.readouterr(), transfer.main(["report", "b.pt"])
    assert f"loss {log('a')[-1]['loss']:.3f}" in printed(capsys)
    transfer.main("report b.pt --out b.csv".split())
    assert str(log("a")[-1]["loss"]) in Path("b.csv").read_text("utf-8-sig")
    assert re.search("no log(?!.*--save)", refusal(transfer.main, ["report", "bare.pt"]))
    assert "transfer.py report" in refusal(plots.main, ["b.pt"])


def test_a_log_that_stops_early_has_no_final_value(capsys, drawn):
    write_run("a-seed0"), write_run("a-seed1", 1, losses=[7], finished=True, step=10)
    transfer.main("report a-seed0 a-seed1".split())
    assert "loss 2.000 (2.000)" in (text := printed(capsys)) and "7.000" not in text
    assert len(drawn[0][0][0]["series"]) == 2


def test_seeds_are_runs_whose_names_and_settings_differ_only_in_the_seed():
    def grouped(*paths):
        return [[path.name for path in line.paths] for line in logs.group(paths)]

    a, b = write_run("a-seed0"), write_run("a-seed1", 1, model=dict(newer=0))
    assert grouped(a, b, a, Path(f"{a}/../{a}")) == [["a-seed0", "a-seed1"]]
    others = [write_run("a-seed2", 2, lr=2), write_run("a-seed3", 3, task="mine"), write_run("a")]
    others += [write_run("rotary-seed4", 4), write_run("a-seed5", 5, origin=dict(n=2))]
    assert len(grouped(a, *others)) == 6


def test_a_sweep_is_drawn_against_its_setting_and_written_as_a_table(drawn):
    runs = {"=1+1-seed0": (4, 0), "=1+1-seed1": (4, 1), "c": (32, 0)}
    for name, (pool, seed) in runs.items():
        tiny(f"--steps 1 --context 4 --pool {pool} --seed {seed} --out {name}")
    transfer.main(["report", *runs])
    loss, last = drawn[0][0][0], [log(name)[-1] for name in runs]
    assert (loss["xlabel"], loss["xticks"]) == ("pool", [4, 32])
    for line, key in dict(test="loss", train="train_loss").items():
        assert loss["series"][line] == [[last[0][key], last[1][key]], [last[2][key]]]
    assert [loss["series"][name][1] for name in ("ideal on the test split", "chance")] == [
        [last[2]["ideal_loss"]],
        [pytest.approx(math.log(3), abs=1e-5)],
    ]
    assert plots.figure(drawn[0]).axes
    assert plots.sweep("freeze", dict.fromkeys(["a", ""], (log("c"),)))[0]["xticks"] == ["", "a"]

    Path("x.csv").write_text("name,mark")
    transfer.main(["report", *runs, "--out", "x.csv"])
    rows = list(csv.DictReader(Path("x.csv").read_text("utf-8-sig").splitlines()))
    found = [(row["run"], row["pool"], row["seed"]) for row in rows]
    assert found == [("'=1+1-seed0", "4", "0"), ("'=1+1-seed1", "4", "1"), ("c", "32", "0")]
    assert float(rows[2]["train_loss"]) == last[2]["train_loss"]
    assert Path(".previous/1/x.csv").read_text() == "name,mark"


def test_similarity_against_a_count_by_hand():
    # Of 1-0, 2-1, 3-2 and 4-3, the 3-gram lacks only the first: its position 1 is a root.
    assert transfer.similarity(Markov(n=2, context=5), Markov(n=3, context=5)) == 3 / 4
    assert transfer.similarity(Markov(n=3, context=5), Markov(n=2, context=5)) == 3 / 4
    # Eq. D.1 gives positions 2, 3, 4, 8, 9, 20, 22 and 26 the one before as a parent.
    assert transfer.similarity(Markov(parents="free"), Markov()) == 8 / 40
    assert transfer.similarity(Regression(), Regression(link="cube")) == 1


def test_speed_ups_against_a_count_by_hand(monkeypatch, capsys, drawn):
    reached = {None: [40, 60, 999], "diag": [10, 20, 30], "free": [999, 30, 999]}

    def trained(task, init, seed, **settings):
        goal = reached[init.task.parents if isinstance(init, train.Run) else None][seed]
        rows = rows_of(*(2 if i >= goal else 3 for i in range(0, 101, 10)))
        source = ("hash", {logs.EARLIER: init.step}) if isinstance(init, train.Run) else ()
        return train.Run(None, task, train.Recipe(seed=seed), *source, step=100 + seed, rows=rows)

    monkeypatch.setattr(train, "fit", trained)
    transfer.main("compare --source n=2 --source parents=free --target n=3 --share 0.5".split())
    text = printed(capsys)
    assert re.search(r"121 \(110, 121, 132\) .* \(4.00x, 3.00x, over 3.33x\)", text)
    assert "never (never, 131, never)" in text
    assert re.findall(r"in common (\S+)", text) == ["0.97", "0.25"]
    transfer.main("compare --source n=2 --target n=3 --share 0.25".split())
    assert "(7.00x, 3.67x, over 4.00x)" in printed(capsys)  # 35 updates against 5, and so on


@pytest.mark.parametrize(
    ("scratch", "tuned", "wanted"),
    [
        ([39, 70, 52], [50, 50, 50], "1.04x (0.78x, 1.40x, 1.04x)"),
        ([20, 60, 90], [40, 10, 90], "1.00x (0.50x, 6.00x, 1.00x)"),  # Each seed has its own pair.
        ([20, 60, 999], [10, 20, 10], "3.00x (2.00x, 3.00x, over 10.00x)"),
        ([20, 999, 999], [10, 20, 10], "over 5.00x (2.00x, over 5.00x, over 10.00x)"),
        ([20, 60, 999], [999, 20, 999], "under 3.00x (under 0.20x, 3.00x, unknown)"),
        ([20], [0], "it starts at the goal (it starts at the goal)"),
    ],
)
def test_each_seeds_ratio_stands_beside_the_median(scratch, tuned, wanted):
    def logs_of(times):
        return [rows_of(*(1.2 + (t - step) / 100 for step in range(0, 101, 10))) for t in times]

    assert transfer.speed_ups(logs_of(scratch), logs_of(tuned), None) == wanted


COMPARE = f"compare --source n=2 --target n=3 --context 4 --seeds 0,1 {TINY} --steps 1".split()


def test_a_comparison_follows_the_table_and_never_mixes_old_with_new(drawn, monkeypatch):
    def runs(pattern):
        return [train.read(path) for path in sorted(Path("runs").glob(f"*/{pattern}ckpt.pt"))]

    transfer.main(COMPARE)
    sources = {store.weights_hash(r.model.state_dict()): r for r in runs("") if r.task.n == 2}
    tuned = [(sources[run.source].recipe.seed, run.recipe.seed) for run in runs("") if run.source]
    assert (len(runs("")), tuned) == (6, [(0, 0), (1, 1)])
    before, preset = contents("runs"), Markov.preset
    transfer.main([*COMPARE, "--resume"])
    monkeypatch.setattr(Markov, "preset", lambda *args: preset(*args) | dict(lr=0.5))
    assert "--lr" in refusal(transfer.main, COMPARE)
    transfer.main([*COMPARE, "--resume"])  # Each run has its own recipe, but a new one would not.
    assert "--lr" in refusal(transfer.main, [*COMPARE, "--resume", "--seeds", "2"])
    assert contents("runs") == before

    with monkeypatch.context() as patch:  # a signal during the last save of the first run
        save = train.save_run
        patch.setattr(
            train, "save_run", lambda *a: (save(*a), a[0].step and signal.raise_signal(15))
        )
        assert "--resume" in refusal(transfer.main, [*COMPARE, "--overwrite"])
    assert (len(runs("")), len(runs(".previous/1/"))) == (1, 6)
    transfer.main([*COMPARE, "--overwrite", "--resume"])
    assert [run.recipe.lr for run in runs("")] == [0.5] * 6
    assert [run.recipe.lr for run in runs(".previous/*/")] == [3e-3] * 6


@pytest.mark.parametrize(
    ("source", "target", "settings"),
    [
        (Markov(context=4), Markov(context=9), dict(arch="standard", width=8)),
        (Markov(context=9), Markov(context=4), {}),
        (Compose(curriculum="1-1-1"), Compose(curriculum="2-2-2"), dict(layers=1)),
    ],
)
def test_a_comparison_of_two_lengths_has_the_longer_model(source, target, settings):
    how = dict(steps=1, eval_size=16, batch_size=8, device="cpu") | settings
    done = transfer.compare(source, target, seeds=[0], **how)
    assert [run.task for [run] in done.values()] == [source, target, target]
    [config] = {run.model.config for [run] in done.values()}
    assert config.positions == max(source.shape[2], target.shape[2])


def test_init_and_compare_from_one_class_to_another():
    how = dict(steps=1, eval_size=16, batch_size=8, device="cpu")
    done = transfer.compare(Markov(context=6), Relay(vocab=3), seeds=[4, 4], **how)
    [source], [scratch], [tuned] = done.values()
    assert source.model.config == scratch.model.config == tuned.model.config
    assert (scratch.task, scratch.source, scratch.recipe.seed) == (Relay(vocab=3), "", 4)
    assert tuned.source == store.weights_hash(source.model.state_dict())
    tiny("--task relay --vocab 3 --steps 0 --out b", "--init", source.path)
    assert log("b")[0]["loss"] == tuned.rows[0]["loss"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("compare", "--source"),
        ("compare --source 2 --target n=3", "n=3"),
        ("compare --source n=2 --target n=4", "--heads"),
        ("compare --source n=2 --target link=quad", "--link"),
        ("compare --source n=2 --target n=3 --seed 4", "--seeds"),
        ("compare --source n=2 --target n=3 --seeds 0,x", "--seed"),
        ("compare --source n=2 --target n=3 --target n=4", "twice"),
        (
            "compare --task modexp --eval-size 9 --source hard_pairs=4 --target hard_pairs=0",
            "pairs",
        ),
        ("compare --source n=2 --target task=regression", "Regression"),
        ("compare --vocab 4 --source task=relay --target n=3 --steps 1", "--vocab"),
        ("compare --n 4 --source n=2 --target n=3 --steps 1", "--n"),
        ("report . --share 0.7 --out a.csv", "--share"),
        ("report . --out a.gif", ".png"),
        ("report .", "log.jsonl"),
        ("contrast", "compare"),
    ],
)
def test_transfer_refuses_before_any_work(flags, named):
    assert named in refusal(transfer.main, flags.split())
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("source", "target"),
    [(Markov(context=5), Markov(n=3, context=5)), (Compose(), Compose(curriculum="3-3-6"))],
)
def test_a_transplant_of_everything_is_the_fine_tune_and_of_nothing_is_scratch(source, target):
    run = fit(source, layers=2, seed=3)
    for kept, init in [("*", run), ("all but", run), ("", None), ("ALL BUT *", None)]:
        fit(target, layers=2, seed=7, init=init, out="wanted", overwrite=True)
        fit(target, seed=7, init=transfer.transplant(run, kept, 7), out="found", overwrite=True)
        assert_same_run("found", "wanted")


def test_a_transplant_keeps_the_named_weights_and_is_a_run_of_its_own(capsys):
    tiny("--context 4 --seed 2 --out a"), tiny("--context 4 --seed 3 --steps 0 --out next")
    learned, start = weights("a"), weights("next")
    for i, (text, word) in enumerate([("*.Q", "Q"), ("all but blocks.*", "unembed"), ("", "?")]):
        transfer.main(["transplant", "a", "--weights", text, "--save", "b.pt"])
        for name, weight in weights("b.pt").items():
            assert torch.equal(weight, (learned if name.endswith(word) else start)[name])
        capsys.readouterr(), tiny(f"--init b.pt --seed {i} --out tuned-seed{i}")
        assert "unfinished" not in printed(capsys)
    tiny("--init a --seed 3 --out tuned-seed3"), tiny("--init b.pt --seed 4 --out tuned-seed4")
    assert [len(line.seeds) for line in logs.group(sorted(Path().glob("tuned*")))] == [1, 1, 2, 1]
    for words in ([], ["--weights", "layer0"]):
        assert "blocks.0.attn.Q" in refusal(
            transfer.main, ["transplant", "a", "--save=c.pt", *words]
        )


def test_a_transplants_default_start_is_none_of_its_ancestors():
    run, starts = fit(Markov(context=4), seed=1), []
    for seed in (0, 0, 2):
        starts.append(building.untrained(run.model.config, run.recipe.seed).unembed)
        new = transfer.transplant(run, "blocks.0.*")
        assert not any(torch.equal(new.model.unembed, start) for start in starts)
        starts.append(new.model.unembed)
        run = fit(run.task, init=new, seed=seed, out="a", overwrite=True)


@as_shipped
def test_a_list_of_patterns_is_the_same_as_their_text():
    run = fit(Markov(context=4))
    for make in (transfer.transplant, lambda run, reset: transfer.graft(run, reset=reset)):
        wanted = make(run, "*.V,unembed")
        for found in (make(run, ["*.V", "unembed"]), make(run, ("*.V", "unembed"))):
            torch.testing.assert_close(found.model.state_dict(), wanted.model.state_dict())
            assert found.origin == wanted.origin


@as_shipped
def test_a_start_that_keeps_nothing_is_not_charged_with_its_sources_updates(capsys, drawn):
    tiny("--context 4 --steps 5 --out a")
    for words, earlier in [
        (["transplant", "--weights="], 0),
        (["transplant", "--weights=all but *"], 0),
        (["graft", "--reset=*"], 0),
        (["transplant", "--weights=unembed"], 5),
    ]:
        transfer.main([*words, "a", "--save", "b.pt"]), tiny("--init b.pt --out b --overwrite")
        capsys.readouterr(), transfer.main(["report", "b", "--share", "0.5"])
        assert not re.search("unfinished" if earlier else "source", printed(capsys))
        assert train.read("b").updates == 2 + earlier
    stored = {"steps": 5, "step": 0, "from steps": 5, "from transplant": "nothing", logs.EARLIER: 5}
    assert older.with_earlier_updates(stored)[logs.EARLIER] == 0


def test_the_last_layers_copying_is_that_of_all_its_heads():
    model = Transformer(Config("onehot", 2, 2, 1, heads=2)).requires_grad_(False)
    attn, model.unembed[:] = model.blocks[1].attn, torch.eye(3)[:, :2]
    attn.V[:], attn.O[0], attn.O[1] = torch.eye(3), torch.eye(3), 5 * torch.eye(3).roll(1, 1)
    assert transfer.copying(model).tolist() == [[1, 5], [0, 1]]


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
    assert not torch.equal(model.unembed, weights("a/snapshots/step-0000000.pt")["unembed"])
    [[_, head, *_]] = transfer.Circuits()([Path("b.pt")])
    assert f"uniform: {np.mean([1 / (t + 1) for t in range(2, 41)]):.2f}" in head["says"]
    tiny("--n 3 --init b.pt --out c")
    assert "3 heads" in refusal(transfer.main, "graft a --target n=4 --save d.pt".split())


@as_shipped
def test_a_graft_keeps_the_first_parent_on_the_head_that_learned_it():
    run = train.Run(wired_induction(Markov()), Markov(), train.Recipe())
    block = transfer.position_block(transfer.graft(run, Markov(n=3)).model, 43)
    assert block[:, 20].argmax(-1).tolist() == [18, 19]


@as_shipped
def test_the_circuits_figure_of_a_model_wired_by_hand(drawn, capsys):
    task = Markov(parents="free")
    saved(train.Run(wired_induction(task), task, train.Recipe()), "a.pt")
    transfer.main("circuits a.pt".split())
    [[[true, idle, copier, votes]]] = drawn
    uniform = np.mean([1 / (t + 1) for t in range(1, 41)])
    assert f"uniform attention {uniform:.2f} cosine mean" in printed(capsys)
    assert (
        f"uniform: {uniform:.2f}" in idle["says"]
        and f"1.00; uniform: {uniform:.2f}" in copier["says"]
    )
    assert true["values"][4, :5].tolist() == [1, 0, 0, 0, 0]  # Eq. D.1
    np.testing.assert_allclose(copier["values"], 50 * true["values"])
    assert (np.nanmax(abs(idle["values"])), copier["title"][-4:]) == (0, "1.00")
    assert votes["values"].tolist() == [[1, 0.25, 0], [0, 1, 0.25], [0.25, 0, 1]]


def test_a_frozen_circuit_does_not_drift():
    tiny("--task regression --freeze blocks.1.* --lr 0.05 --out run")
    last = transfer.drift("run")[-1]
    assert last.pop("step") == 2 and len(last) == 2 * 4  # QK, OV and FFN turn, and the FFN grows
    for name, value in last.items():
        assert (value == pytest.approx(1, abs=1e-4)) == name.startswith("layer 1")


@as_shipped
def test_drift_follows_the_function_and_not_the_raw_matrix():
    run = train.Run(wired_induction(Markov()), Markov(), train.Recipe())
    Q = run.model.blocks[1].attn.Q
    for step, change in enumerate([lambda: 0, lambda: Q[0, 47:50].add_(1000), Q.neg_]):
        change()  # nothing, then entries that act on nothing, then the circuit's sign
        saved(replace(run, step=step), f"a/snapshots/step-{step:07}.pt")
    found = logs.metrics(transfer.drift("a"))
    assert found["layer 1 QK, cosine to step 0"][1] < 0.1
    assert found["match on parent 1, cosine to step 0"] == pytest.approx([1, 1, -1])
    assert found["match on parent 1, score over a mismatch"] == pytest.approx([10, 10, -10])


@as_shipped
def test_the_match_matrix_has_a_row_for_each_query_and_drift_ignores_a_rows_level():
    run = train.Run(wired_induction(Markov()), Markov(), train.Recipe())
    saved(run, "a/snapshots/step-0000000.pt")
    run.model.blocks[1].attn.Q[0, 0, 50:53] += 30  # token 0 now likes every parent more
    saved(replace(run, step=1), "a/snapshots/step-0000001.pt")
    match = probe.induction(run.model, run.task, train.held_out(run.task, 20))["match"][0, 0]
    assert match.tolist() == [[50, 30, 30], [0, 20, 0], [0, 0, 20]]
    [[_, panel, _]] = probe.Induction()(run.model, run.task, train.held_out(run.task, 20))
    assert panel["values"].tolist() == match.tolist() and "asks" in panel["ylabel"]
    found = logs.metrics(transfer.drift("a"))
    assert found["match on parent 1, cosine to step 0"] == pytest.approx([1, 1])
    assert found["match on parent 1, score over a mismatch"] == pytest.approx([10, 10])


def test_a_circuit_that_starts_at_zero_has_no_cosine():
    tiny(f"{SMALL_MODEXP} --out run")
    last = transfer.drift("run")[-1]
    assert "layer 0 QK, cosine to step 0" in last and "layer 0 OV, cosine to step 0" not in last


def test_the_ffn_norm_is_a_ratio_of_squares():
    run = starting.start(
        Regression(d=1, examples=1), seed=3
    )  # so small that another seed would show
    for weight in run.model.blocks[1].mlp.parameters():
        weight.data *= 3
    saved(run, "a/snapshots/step-0000000.pt")
    [row] = transfer.drift("a")
    assert [row[f"layer {i} FFN norm over random"] for i in (0, 1)] == pytest.approx([1, 9])


@slow
def test_the_animation_has_a_frame_for_each_snapshot():
    from PIL import Image

    tiny("--context 6 --steps 1 --lr 0.1 --out a")
    frames = list(transfer.Circuits().frames(Path("a")))
    assert [rows[0][0]["now"] for rows in frames] == [0, 1]
    last = transfer.position_block(train.load("a")[0], 7).detach()
    assert frames[1][0][1]["values"][6] == pytest.approx(last[0, 6].numpy())
    transfer.main("circuits a --out a.gif".split())
    assert Image.open("a.gif").n_frames == 2


# plots.py ----------------------------------------------------------------------------------------


@pytest.mark.parametrize("task", [*EVERY_TASK, "--answers all"])
def test_a_run_is_drawn_as_one_row_unless_all_is_asked_for(task, drawn):
    tiny(f"{task} --out a")
    plots.main(["a"]), plots.main(["a", "--all"]), plots.main(["a", "--only", "loss"])
    [row], everything, picked = drawn[0], *([*itertools.chain(*rows)] for rows in drawn[1:])
    assert 3 <= len(row) <= 4 and len(row) < len(everything)
    [loss] = [panel for panel in picked if panel["xlabel"] == "updates"]
    assert ys(loss)["a"] == [each["loss"] for each in log("a")]
    assert log("a")[0]["ideal_loss"] in loss["levels"].values()


def test_the_curve_by_examples_is_the_logs(drawn):
    tiny("--task regression --examples 4 --answers all --out a")
    plots.main(["a"]), probe.main("shots a --size 16".split())
    for rows, name in zip(drawn, ["a", "model"], strict=True):
        curve = ys(rows[0][0])
        assert curve[name] == pytest.approx(log("a")[-1]["loss_by_shot"], abs=1e-4)
        assert np.mean(curve["ideal"]) == pytest.approx(log("a")[0]["ideal_loss"], abs=1e-4)


def test_curves_stand_beside_uniform_attention_and_under_their_own_steps():
    heads = dict(on_parents=[[[0.9]]], uniform_on_parents=[0.1], loss_by_shot_of_ideal=[1, 1])
    rows = [dict(step=step, loss=1, loss_by_shot=[step, step], **heads) for step in (1, 2, 3)]
    panels = plots.curves({"a": [rows]})
    [parent] = plots.pick(panels, "top head on parent 1")
    assert list(parent["levels"].values()) == [0.1]
    assert ys(panels[-1]) == {f"{n} updates": [n, n] for n in (1, 2, 3)} | {"ideal": [1, 1]}


@pytest.mark.parametrize(("last", "highest"), [(1.5, 3), (5, 5)])
def test_the_loss_axis_ends_a_little_above_chance_or_the_highest_end(last, highest):
    runs = write_run("tuned", losses=(30, last)), write_run("scratch", losses=(3.1, 2))
    low, high = plots.figure(plots.training(*runs)).axes[0].get_ylim()
    assert 0.5 < low < 1 and highest < high < 1.15 * highest
    rows = transfer.Report(share=0.9)([write_run("no-ideal", levels=dict(other=0))])
    assert -0.1 < plots.figure(rows).axes[0].get_ylim()[0] < 0.3  # The goal is in view too.


def test_a_line_through_dots_joins_their_medians():
    panel = dict(kind="dots", ylabel="y", xticks=[1, 2], series={"a": [[1, 2, 9], [0, 4, 5]]})
    [ax] = plots.figure([[panel]]).axes
    assert ax.lines[0].get_ydata().tolist() == [2, 4]


def test_the_order_of_learning_is_drawn_evenly_in_time():
    rows = [dict(step=step, loss_by_shot=[step, 5]) for step in (0, 1, 2, 99)]
    [panel] = plots.order_of_learning(rows)
    assert panel["values"] == pytest.approx(np.array([range(100), [5] * 100]))


def test_a_line_is_the_median_of_its_seeds():
    seeds = [([0, 1], [y, 2 * y]) for y in (1, 2, 9)]
    [ax] = plots.figure([[dict(kind="lines", ylabel="y", series={"a": seeds})]]).axes
    assert ax.lines[0].get_ydata().tolist() == [2, 4]
    assert [list(thin.get_ydata()) for thin in ax.lines[1:]] == [[1, 2], [2, 4], [9, 18]]


def test_a_seed_that_has_stopped_stays_in_the_median():
    seeds = [([0, 1], [9, 1]), ([0, 2], [9, 2]), ([0, 2, 3], [9, 8, 7])]
    [ax] = plots.figure([[dict(kind="lines", ylabel="y", series={"a": seeds})]]).axes
    assert ax.lines[0].get_ydata().tolist() == [9, 5.5, 2, 2]


def test_long_names_are_drawn_by_what_differs():
    names = [f"markov-n3-all-pool32-lr{lr}-weight_decay0.1-batch_size16" for lr in ("1e-05", "0.1")]
    [ax] = plots.figure(plots.training(*map(write_run, names))).axes
    assert [text.get_text() for text in ax.get_legend().texts] == ["markov-lr1e-05", "markov-lr0.1"]


def test_a_signed_matrix_is_centred_on_zero_and_blocks_are_named():
    signed = plots.matrix("a", [[-1, 3]], "Signed")
    plain = plots.matrix("b", [[1, 3]], "Plain") | dict(borders=[0.5], blocks=["a^x", "b^x"])
    left, _, right, _ = plots.figure([[signed, plain]]).axes
    assert (left.images[0].get_clim(), right.images[0].get_clim()) == ((-3, 3), (1, 3))
    assert [tick.get_text() for tick in right.child_axes[0].get_xticklabels()] == ["a^x", "b^x"]
    assert left.get_title() == "Signed"


def test_one_quantity_has_one_colour_scale():
    panels = [
        plots.matrix("", [[v, 0.01]], "", unit=u) for v, u in [(1, "a"), (0.05, "a"), (7, "b")]
    ]
    found = [ax.images[0].get_clim() for ax in plots.figure([panels]).axes if ax.images]
    assert found == [(0.01, 1), (0.01, 1), (0.01, 7)]


def test_names_are_drawn_as_typed():
    names = ["_old", "a$b$", "$x^^$"]
    [ax] = plots.figure(plots.training(*map(write_run, names))).axes
    ax.figure.savefig("a.png")  # fails if a name is read as mathematics
    assert [text.get_text().replace(r"\$", "$") for text in ax.get_legend().texts] == names


def test_a_figure_destroys_no_file_and_is_whole_or_absent(monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda rows, suffix: b"%d panels" % len(rows[0]))
    rows = [[plots.matrix(name, [[1]], name) for name in "ab"]]
    Path("look.png").write_text("mine"), Path("config.json").write_text("{}")
    plots.save(rows, "look.pdf"), plots.save(rows, "look.png"), plots.save(rows, "look.png")
    plots.main("look.json --only a".split())
    kept = {path.as_posix(): data for path, data in contents(".previous").items()}
    assert kept.pop(".previous/1/look.json") == Path("look.json").read_bytes()
    assert kept == {".previous/1/look.png": b"mine", ".previous/2/look.png": b"2 panels"}
    assert len(plots.read_panels(Path("look.json"))[0]) == 2
    before = contents()
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.close(-1))
    for name in ("look.png", "config.png"):
        with pytest.raises(UserError, match=name):
            plots.save(rows, name)
    assert contents() == before


@pytest.mark.parametrize("suffix", ["pdf", "svg"])
def test_an_equal_figure_is_not_set_aside(suffix, monkeypatch):
    for moment in ("1", "99999"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", moment)  # matplotlib reads the time from this
        plots.save([[plots.matrix("a", [[1]], "A")]], f"a.{suffix}")
    assert not Path(".previous").exists()


@posix
def test_figures_that_are_saved_at_once_all_survive(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.01))

    def save(number):
        files.replace_together({Path(name): b"%d" % number for name in ("a.png", "a.json")})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(4)))
    folders = [Path(), *Path(".previous").iterdir()]
    pairs = [(folder / "a.png").read_text() + (folder / "a.json").read_text() for folder in folders]
    assert sorted(pairs) == ["00", "11", "22", "33"]


def test_an_older_figures_margins_and_name_are_still_drawn():
    bars = dict(kind="bars", series={"a": [2, 5]}, margins={"a": [1, 2]}, title="mine\nswap")
    lines = dict(kind="lines", series={"a": [([0, 1], [2, 5])]}, margins={"a": 1})
    Path("a.json").write_text(json.dumps({"panels": [[bars | {"ylabel": ""}, lines]]}))
    [[bars, lines]] = plots.read_panels(Path("a.json"))
    assert (bars["intervals"], lines["intervals"]) == (
        {"a": [[1, 3], [3, 7]]},
        {"a": [[1, 4], [3, 6]]},
    )
    assert plots.figure([[bars]]).axes[0].get_title() == "mine\nswap"


@slow
def test_plots_need_no_display_no_torch_and_no_finished_log():
    for i, task in enumerate(EVERY_TASK):
        tiny(f"{task} --out {i}")
    text = Path("0/log.jsonl").read_text()
    Path("0/log.jsonl").write_text(text[: text.index("\n") + 30])  # a row and a bit
    Path("torch.py").write_text("raise ImportError")
    result = shell("plots.py", "0 1 2", DISPLAY=":77", MPLBACKEND="TkAgg", PYTHONPATH=".")
    assert (result.returncode, result.stdout) == (0, "Drew curves.png\n"), result.stderr
    assert Path("curves.png").stat().st_size > 10_000


@pytest.mark.parametrize("text", ["", "hello\nworld\n", "{}\n", '{"panels": [[{"kind": "pie"}]]}'])
def test_plots_refuse_what_is_no_log_and_no_figure(text):
    Path("log.jsonl").write_text(text), Path("a.json").write_text(text)
    assert "log.jsonl" in refusal(plots.main, ["."]) and "a.json" in refusal(plots.main, ["a.json"])


def test_a_log_as_windows_saves_it():
    row = '{"step": 0, "loss": 1}'
    Path("log.jsonl").write_bytes(f"\ufeff{row}\r\n\r\n{row}\r\n\r\n".encode())
    assert logs.read_log(Path()) == [dict(step=0, loss=1)] * 2


# What earlier releases stored, and what we ship --------------------------------------------------

RELEASES = ROOT / ".ci/releases"


def stored(pattern):
    return pytest.mark.parametrize(
        "path", sorted(RELEASES.glob(pattern)), ids=lambda path: f"{path.parent.name}/{path.name}"
    )


@as_shipped
@stored("*/*-cut")
def test_a_released_run_resumes_to_where_it_ended_then(path):
    shutil.copytree(path, "run")
    before = log("run")
    train.main("--out run --resume --device cpu".split())
    then = str(path).removesuffix("-cut") + ".pt"
    torch.testing.assert_close(weights("run"), weights(then), rtol=0, atol=1e-4)
    assert log("run")[: len(before)] == before and logs.group([Path("run")])[0].finished
    assert plots.training("run")[0]


@as_shipped
def test_a_released_run_resumes_though_a_new_one_would_have_another_task():
    shutil.copytree(RELEASES / "078f311", ".", dirs_exist_ok=True)
    old = train.fit(Compose(symbols=3), out="compose-cut", resume=True, device="cpu")
    assert old.task.test_pairs == train.load("compose.pt")[1].test_pairs != Compose(3).test_pairs
    train.main("--n 3 --context 5 --init markov.pt --out markov-tuned-cut --resume".split())
    assert train.load("markov-tuned-cut")[1].answers == "last" != train.load("markov")[1].answers


@as_shipped
@stored("*[0-9]*")
def test_every_released_checkpoint_opens_whole(path):
    for file in path.rglob("*.pt"):
        run, data = train.read(file), torch.load(file, weights_only=True)
        torch.testing.assert_close(run.model.state_dict(), data["model"], rtol=0, atol=0)
        if nearby := data["config"]["model"].pop("nearby", 0):
            assert run.origin["nearby"] == nearby
        for part in ("task", "model", "recipe"):
            assert run.settings()[part].items() >= data["config"][part].items()


@as_shipped
def test_the_same_command_still_trains_the_released_models():
    tiny("--answers all --context 5 --steps 4 --out markov")
    tiny(f"{SMALL_MODEXP} --width 8 --steps 4 --out modexp")
    for name in ("markov", "modexp"):
        then = weights(RELEASES / "078f311" / name)
        torch.testing.assert_close(weights(name), then, rtol=0, atol=1e-4)


@slow
@stored("*/*.json")
def test_a_released_figure_draws_whole(path):
    rows = plots.read_panels(path)
    assert len(plots.figure(rows).axes) >= sum(map(len, rows))


ANALYSES = {
    "shots": "probe shots modexp.pt --size 50 --where a=2",
    "attention": "probe attention markov.pt --size 50",
    "patch": "probe patch modexp.pt --size 50",
    "look": "probe look markov.pt",
    "trace": "probe trace modexp.pt --size 50",
    "circuits": "transfer circuits regression.pt",
    "ablate": "probe ablate modexp.pt --size 50",
    "decode": "probe decode modexp.pt --size 50 --fit 100 --latents b",
    "interchange": "probe interchange modexp.pt --size 99 --fit 99 --rank 2 --steps 3",
    "induction": "probe induction markov-tuned --size 50",
    "drift": "transfer drift markov-tuned",
}


def numbers_in(path):
    """Of a figure's first panel. The curve that ignores the subtasks is newer than the release."""
    panel = plots.read_panels(path)[0][0]
    panel.get("series", {}).pop("ignoring the subtasks", None)
    return np.array(tree_leaves(panel.get("series") or panel["values"]), dtype=float)


def numbers_of(name, device):
    """Run one of those on the models of a release."""
    figures = shutil.ignore_patterns(*(f"{each}.json" for each in ANALYSES))
    shutil.copytree(RELEASES / "ac19a78", ".", ignore=figures, dirs_exist_ok=True)
    script, *words = ANALYSES[name].split()
    sys.modules[script].main([*words, "--device", device, "--out", f"{device}.png"])
    return numbers_in(Path(f"{device}.json"))


@as_shipped
@pytest.mark.parametrize("name", ["shots", "attention", "look", "circuits"])
def test_an_analysis_finds_the_released_numbers_again(name, drawn):
    then = numbers_in(RELEASES / "ac19a78" / f"{name}.json")
    np.testing.assert_allclose(numbers_of(name, "cpu"), then, atol=2e-3)


@cuda
@pytest.mark.parametrize("name", ANALYSES)
def test_cuda_analyses_give_the_cpus_numbers(name, drawn):
    cpu, gpu = (numbers_of(name, device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cpu, gpu, atol=0.05)


@as_shipped
@pytest.mark.parametrize("path", sorted((ROOT / "pretrained").glob("*.pt")), ids=lambda p: p.stem)
def test_a_pretrained_model_has_learned_and_has_a_witness(path, monkeypatch):
    model, task = train.load(path)
    test = train.held_out(task, 20 if task.block_names else 300)
    loss, chance = (
        train.evaluate(model, task, test)["loss"],
        train.baselines(task, test)["chance_loss"],
    )
    assert loss < chance * (1.05 if path.stem == "regression-cube" else 0.9)
    edit_model(monkeypatch, GELU if model.config.mlp else rotary("t[at]"))
    with pytest.raises(UserError, match="--anyway"):
        train.load(path)


# examples/ ---------------------------------------------------------------------------------------

EXAMPLES = "induction_heads least_squares gradient_descent transience function_vectors".split()
EXAMPLES += ["what_transfers"]


def example_text(name, **capitals):
    """An example's source, with some of its capitals changed."""
    text = (ROOT / "examples" / f"{name}.py").read_text("utf-8")
    for capital, value in capitals.items():
        text, count = re.subn(rf"(?m)^{capital} = .*", f"{capital} = {value}", text)
        assert count == 1
    return text


@pytest.fixture
def example():
    """Import a copy of an example, with some of its capitals changed."""

    def load(name, **capitals):
        module = types.ModuleType(name)
        exec(example_text(name, **capitals), vars(module))
        return module

    yield load
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


def calls_of(module, name):
    """From now on, the arguments and the result of each call of one of a module's functions."""
    function = getattr(module, name)
    calls = []

    def recording(*args, **keywords):
        calls.append((args, function(*args, **keywords)))
        return calls[-1][1]

    setattr(module, name, recording)
    return calls


@pytest.fixture
def no_training(monkeypatch):
    def fail(*args, **keywords):
        pytest.fail("it began to train")

    monkeypatch.setattr(train, "fit", fail)
    monkeypatch.setattr(torch.optim, "Adam", fail)


@pytest.mark.parametrize("name", EXAMPLES)
def test_importing_an_example_trains_nothing(name, example, no_training, capsys):
    random_state = torch.get_rng_state()
    assert callable(example(name).main)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert capsys.readouterr().out == ""
    assert not os.listdir()


@pytest.mark.parametrize(
    ("name", "capital", "value"),
    [
        ("induction_heads", "SYMBOLS", 11),
        ("induction_heads", "LENGTH", 13),
        ("induction_heads", "SHORTEST_PERIOD", 13),
        ("induction_heads", "WINDOW", 5),
        ("least_squares", "SCALES", (0, 1)),
        ("least_squares", "TEST_SIZE", 0),
        ("gradient_descent", "DEPTHS", (2, 3)),
        ("gradient_descent", "EXAMPLES", 0),
        ("transience", "FEW_CLASSES", 8),
        ("transience", "MANY_CLASSES", 1000),
        ("transience", "BURSTY_SHARE", 80),
        ("function_vectors", "SHOTS", 17),
        ("function_vectors", "UNSCORED", 8),
        ("function_vectors", "TOP_HEADS", 7),
    ],
)
def test_an_example_refuses_a_capital_before_it_trains(name, capital, value, example, no_training):
    with pytest.raises(UserError):
        example(name, **{capital: value}).main(0)


EDITED_TASKS = [
    ("induction_heads", "Repeats", dict(SYMBOLS=16, LENGTH=20, SHORTEST_PERIOD=3)),
    ("induction_heads", "Repeats", dict(LONGEST_PERIOD=9)),
    ("transience", "Labelling", dict(FEW_CLASSES=64, LABELS=8, ITEM_SIZE=8)),
    ("transience", "Labelling", dict(BURSTY_SHARE=1, NOISE=0.5)),
    ("function_vectors", "Lookup", dict(FUNCTIONS=3, SYMBOLS=8, SHOTS=4, UNSCORED=1)),
]


@pytest.mark.parametrize(("name", "cls", "capitals"), EDITED_TASKS)
def test_an_examples_task_keeps_every_capital_in_a_field(name, cls, capitals, example):
    shipped = getattr(example(name), cls)()
    edited = getattr(example(name, **capitals), cls)
    changed = [key for key, value in asdict(edited()).items() if value != asdict(shipped)[key]]
    assert len(changed) == len(capitals)
    fields = {key: getattr(shipped, key) for key in changed}
    ours, theirs = train.held_out(shipped, 8), train.held_out(edited(**fields), 8)
    assert edited(**fields).shape == shipped.shape
    assert torch.equal(ours.x, theirs.x)
    assert torch.equal(ours.weights, theirs.weights)


@pytest.mark.parametrize(("name", "cls", "capitals"), EDITED_TASKS[::2])
def test_an_examples_run_opens_after_an_edit(name, cls, capitals, example, drawn):
    task = getattr(example(name), cls)()
    fit(task, steps=1, layers=1, width=8, out="run")
    del tasks.TASKS[cls.lower()]
    Path("edited.py").write_text(example_text(name, **capitals), "utf-8")
    probe.main(["ablate", "run", "--import", "edited.py", "--size", "10"])
    transfer.main(["drift", "run", "--import", "edited.py"])
    assert len(drawn) == 2
    assert asdict(train.read("run").task) == asdict(task)


def test_an_edited_examples_run_is_not_pooled_with_the_others(example):
    for seed, capitals in enumerate([{}, {}, dict(SHORTEST_PERIOD=8, LONGEST_PERIOD=8)]):
        task = example("induction_heads", **capitals).Repeats()
        fit(task, steps=1, layers=1, width=8, seed=seed, out=f"runs/repeats-seed{seed}")
    lines = logs.group(sorted(Path("runs").iterdir()))
    assert sorted(len(line.logs) for line in lines) == [1, 2]


@slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_as_a_notebooks_cell(name, example, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setattr("builtins.display", print, raising=False)
    small = {
        "induction_heads": dict(SYMBOLS=16, WINDOW=50),
        "least_squares": dict(EXAMPLES=5, TEST_SIZE=100),
        "gradient_descent": dict(DEPTHS=(1,)),
        "what_transfers": dict(CONTEXT=10, EASY_STEPS=2, SOURCE_OFFSET=1),
    }
    exec(example_text(name, STEPS=2, **small.get(name, {})), {"__name__": "__main__"})
    assert Path(f"{name}-seed0.png").exists()


def test_the_induction_examples_window_and_null_by_hand(example):
    induction = example("induction_heads", WINDOW=50)
    losses = {0: 3.0, 20: 2.9, 40: 2.0, 60: 1.0, 80: 0.8, 100: 0.7}
    rows = [{"step": step, "loss_by_shot": [9, loss]} for step, loss in losses.items()]
    assert [row["step"] for row in induction.steepest_fall(rows)] == [20, 60]
    pattern = torch.tensor([[1, 0, 0], [0.9, 0.1, 0], [0.2, 0.7, 0.1]])
    found = induction.on_parents(pattern, range(1, 3))
    assert found == pytest.approx({"head 0.0": 0.8, "null: uniform": (1 / 2 + 1 / 3) / 2})


def test_the_regression_examples_rivals_by_hand(example):
    regression = example("least_squares")
    x = torch.tensor([[[1.0, 0], [0, 2], [1, 1], [9, 9]]])
    y = torch.tensor([[[2.0], [6], [5], [45]]])  # beta is (2, 3)
    query = torch.tensor([[[1.0, -1]]])
    assert regression.least_squares(x, y, query).item() == pytest.approx(-1, abs=1e-4)
    assert regression.one_gradient_step(x[:, :3], y[:, :3], query).item() == 7 - 17
    assert regression.nearest_neighbours(x, y, query).item() == pytest.approx(13 / 3)
    assert regression.nearest_neighbours(x[:, :0], y[:, :0], query).item() == 0


def test_the_regression_examples_rivals_are_tuned_once_and_not_on_the_test(example):
    regression = example("least_squares")
    problems = calls_of(regression, "problems")
    regression.transformer = lambda model, x, y, query: torch.zeros(len(x))
    for scale in (1 / 8, 1, 2):
        # With k = 7 and d = 3, the best rate is 1 / 11. Its answers grow with scale^3, and the
        # truth with scale, so the error is 1 - 2 a + 11 a^2 / 7, for a = 7 scale^2 / 11.
        a = 7 * scale**2 / 11
        found = regression.errors(None, 7, scale)
        assert found["one gradient step"] == pytest.approx(1 - 2 * a + 11 * a**2 / 7, rel=0.15)
        assert found["transformer"] == 1
    (_, tuning), (_, test) = problems[0], problems[8]  # The second is the test at a scale of 1.
    assert not torch.equal(tuning[0], test[0])


def test_the_linear_attention_examples_construction_and_rivals_by_hand(example):
    linear = example("gradient_descent", DIMENSIONS=2, EXAMPLES=2)
    linear.device = "cpu"
    tokens = torch.tensor([[[1.0, 0, 2], [0, 2, 6], [1, 1, 0]]])  # x^T y is (2, 12)
    assert linear.Ridge(penalty=1)(tokens).item() == pytest.approx(2 / 2 + 12 / 5)
    step = linear.GradientDescent(1)
    step.rates.data.fill_(0.5)
    assert step(tokens).item() == 0.5 * (2 + 12) / 2
    attention = linear.LinearAttention(1)
    attention.QK.data[0, :-1], attention.OV.data[0, :, -1:] = linear.constructed_weights(0.5)
    assert attention(tokens).item() == pytest.approx(3.5)
    sample = linear.sample
    linear.sample = lambda batch_size: sample(200)
    assert linear.ridge_as_good_as(linear.Ridge(penalty=7)).penalty == pytest.approx(7, rel=0.01)


def test_the_transience_examples_tests_tell_memory_from_context(example, monkeypatch):
    transience = example("transience")
    task = transience.Labelling(classes=32, noise=0)
    classes = torch.tensor(task.class_vectors).float().flatten(0, 1)  # two for each label
    labels = torch.tensor(task.label_vectors).float()

    def remember(x):
        return -torch.cdist(x[:, -1], classes).view(-1, 16, 2).amin(-1)

    def shown_labels(x):
        return torch.cdist(x[:, 1::2], labels).argmin(-1)

    def copy_match(x):
        nearest = (x[:, 0:8:2] - x[:, -1:]).norm(dim=-1).argmin(1, keepdim=True)
        return torch.eye(16)[shown_labels(x).gather(1, nearest)[:, 0]]

    def copy_first(x):
        return torch.eye(16)[shown_labels(x)[:, 0]]

    def avoid_the_context(x):
        return -torch.eye(16)[shown_labels(x)].sum(1)

    def score(strategy, split):
        test = train.held_out(task, 4000, split)
        if split == "not-bursty":
            return (strategy(test.x).argmax(-1) == test.y[:, 0]).float().mean().item()
        return (transience.leads(strategy, test) > 0).float().mean().item()

    monkeypatch.setattr(train, "predict", lambda strategy, x, at: strategy(x)[:, None])
    for strategy, expected in [(remember, [0.5, 0]), (copy_match, [1, 1]), (copy_first, [0.5] * 2)]:
        found = [score(strategy, "new-classes"), score(strategy, "swapped")]
        assert found == pytest.approx(expected, abs=0.03)
    assert score(remember, "not-bursty") == 1
    for strategy in (copy_match, avoid_the_context):
        assert score(strategy, "not-bursty") == pytest.approx(1 / 16, abs=0.015)
    new_items = train.held_out(task, 200, "new-classes").x[:, -1]
    assert torch.cdist(new_items, classes).min() > 0.5


def test_the_function_vector_examples_null_by_hand(example):
    vectors = example("function_vectors")
    assert (np.sort(vectors.Lookup().tables) == np.arange(16)).all()  # No output is favoured.
    tables = np.array([[0, 1, 2, 3], [0, 2, 3, 1], [0, 1, 3, 2]])
    assert vectors.best_without_the_function(tables, range(0, 4, 2)) == pytest.approx(5 / 6)
    assert vectors.best_without_the_function(tables, range(1, 4, 2)) == pytest.approx(3 / 6)


def test_the_function_vectors_rivals_by_hand(example):
    vectors = example("function_vectors", LAYERS=2, TOP_HEADS=1)
    writes = {"a": torch.tensor([[1.0], [2]]), "b": torch.tensor([[10.0], [20]])}
    streams = [torch.tensor([[1.0], [3]]), torch.tensor([[4.0], [8]])]
    vectors.head_vectors = lambda model, prompts: ({"a": 0.1, "b": 0.5}, writes)
    vectors.mean_by_function = lambda model, prompts, site: streams
    found = [
        [(each.layer, *each.vectors.flatten().tolist(), each.replace) for each in settings]
        for settings in vectors.methods(None, None).values()
    ]
    assert found == [
        [(0, 10, 20, False), (1, 10, 20, False)],  # the best head
        [(0, 11, 22, False), (1, 11, 22, False)],  # all heads
        [(0, -1, 1, False), (1, -1, 1, False), (0, -2, 2, False), (1, -2, 2, False)],
        [(0, 1, 3, True), (1, 4, 8, True)],
    ]
    controls = vectors.controls(vectors.Steering(0, writes["b"])).values()
    assert [(each.layer, *each.vectors.flatten().tolist()) for each in controls] == [
        (1, 10, 20),
        (0, 20, 10),
    ]


@slow
@as_shipped
def test_the_induction_example_forms_two_heads_that_each_carry_their_part(example):
    induction = example("induction_heads", STEPS=500)
    falls = calls_of(induction, "steepest_fall")
    parents = calls_of(induction, "on_parents")
    losses = calls_of(induction, "final_losses")
    patches = calls_of(induction, "patched_answers")
    induction.main(1)
    (rows,), (before, after) = falls[0]
    assert induction.last_loss(before) - induction.last_loss(after) > 1.2
    assert induction.on_matches(after) - induction.on_matches(before) > 0.35
    assert induction.on_matches(rows[0]) == pytest.approx(rows[0]["uniform_on_matches"], abs=0.05)
    early, late = (found["head 0.0"] for _, found in parents)
    assert early > 0.8
    assert late < 0.2
    loss = losses[0][1]
    assert loss["two layers"] < 0.05
    assert loss["null: one layer"] > 1
    assert loss["without head 0.0"] > 1
    assert loss["without head 1.0"] > 1
    for (_, shares), answer in zip(patches, "ECK", strict=True):
        assert {name[0]: share for name, share in shares.items()}[answer] > 0.8


@slow
@as_shipped
def test_the_regression_example_nears_least_squares_but_only_at_its_own_scale(example):
    regression = example("least_squares", STEPS=600, TEST_SIZE=1000)
    figures = calls_of(regression, "draw")
    regression.main(1)
    (by_examples, by_scale, _), _ = figures[0]
    errors = by_examples[7]
    assert errors["least squares"] < 1e-4
    assert errors["transformer"] < 0.04  # The full training gets under 0.02.
    assert errors["one gradient step"] == pytest.approx(4 / 11, abs=0.06)  # (d + 1) / (k + d + 1)
    assert errors["nearest neighbours"] > 0.4
    assert by_examples[0]["transformer"] == pytest.approx(1, abs=0.05)
    assert by_scale[8]["transformer"] > 0.3
    assert by_scale[8]["least squares"] < 1e-4
    assert by_scale[2]["one gradient step"] > 4
    _, right = sys.modules["matplotlib.pyplot"].gcf().axes
    assert right.get_ylim()[1] > by_scale[8]["one gradient step"]


@slow
@as_shipped
def test_the_linear_attention_example_learns_a_gradient_step_and_two_layers_beat_two(example):
    linear = example("gradient_descent", STEPS=1000)
    comparisons = calls_of(linear, "compare")
    rivals = calls_of(linear, "ridge_as_good_as")
    linear.main(1)
    ((one_layer, one_step), _), ((two_layers, two_steps), _) = comparisons
    ridge = rivals[0][1]
    tokens, y = linear.sample(50_000)

    def loss(learner):
        return linear.relative_error(learner(tokens), y)

    assert loss(linear.LinearAttention(1).to(y.device)) == pytest.approx(1, abs=0.05)
    assert loss(one_step) == pytest.approx(6 / 16, abs=0.02)  # (d + 1) / (N + d + 1)
    assert loss(one_layer) == pytest.approx(loss(one_step), abs=0.01)
    assert loss(ridge) == pytest.approx(loss(one_layer), abs=0.02)
    assert linear.correlation(one_layer(tokens), one_step(tokens)) > 0.99
    assert linear.correlation(one_layer(tokens), ridge(tokens)) < 0.97
    constructed = linear.constructed_weights(one_step.rates.item())
    torch.testing.assert_close(linear.learned_weights(one_layer), constructed, rtol=0, atol=0.1)
    assert loss(two_layers) + 0.01 < loss(two_steps) < 0.25


@slow
@as_shipped
def test_the_transience_example_fades_with_few_classes_and_not_yet_with_many(example):
    transience = example("transience")
    few = transience.history(transience.fit(transience.Labelling(), seed=1))
    assert few[0]["new-classes"] == pytest.approx(0.5, abs=0.06)
    best = max(few, key=lambda row: row["new-classes"])
    assert best["new-classes"] > 0.9
    assert few[-1]["new-classes"] < 0.65
    assert few[-1]["mean lead"] < best["mean lead"] / 2
    assert few[-1]["not-bursty"] > 0.95
    outvoted = next(row for row in few if row["swapped"] < 0.25)
    assert outvoted["new-classes"] > few[-1]["new-classes"] + 0.1
    assert outvoted["step"] <= 480

    transience.STEPS = 480
    many = transience.history(transience.fit(transience.Labelling(transience.MANY_CLASSES), seed=1))
    assert min(many[-1]["new-classes"], many[-1]["swapped"]) > 0.9
    assert many[-1]["not-bursty"] < 0.15


@slow
@as_shipped
def test_the_function_vector_example_steers_only_with_the_right_vector(example):
    vectors = example("function_vectors")
    figures = calls_of(vectors, "draw")
    vectors.main(0)
    (scores, with_examples, null, _), _ = figures[0]
    assert with_examples > 0.95
    assert scores["the function vector"] > null + 0.35
    assert scores["another function's vector"] < null
    assert scores["the function vector, after the last layer"] < null + 0.15
    assert scores["the stream's mean, swapped in"] < 0.4


@as_shipped
@pytest.mark.parametrize("parent", [0, 1])
def test_the_transfer_examples_starts_redraw_only_where_one_head_looks(parent, example):
    source = starting.start(Markov(), seed=101)
    attn = source.model.blocks[0].attn.requires_grad_(False)
    attn.Q[parent], attn.K[parent] = 0, torch.eye(47)
    attn.Q[parent, 3:, 3:] = 20 * torch.ones(43).diag(-1)  # It looks one position back.
    source.rows = [train.evaluate(source.model, source.task, train.held_out(source.task, 20))]
    old = copy.deepcopy(source.model.state_dict())
    scratch = starting.start(Markov(n=3), seed=1).model.state_dict()

    nothing, everything, *redrawn = example("what_transfers").starts_from(source, 1).values()
    torch.testing.assert_close(nothing.model.state_dict(), scratch)
    torch.testing.assert_close(everything.model.state_dict(), old)
    redrawn.append(task_transfer.forgetting(source, "match", 1))
    for start, layer, heads in zip(redrawn, [0, 0, 1], [parent, 1 - parent, [0, 1]], strict=True):
        wanted = copy.deepcopy(old)
        for name in (f"blocks.{layer}.attn.Q", f"blocks.{layer}.attn.K"):
            wanted[name][heads] = scratch[name][heads]
        torch.testing.assert_close(start.model.state_dict(), wanted)


# Speed that must change no number, and long waits -------------------------------------------------


def test_evaluation_keeps_float32_and_leaves_torchs_precision_alone():
    x, layer = torch.tensor(rng().normal(size=(500, 96))).float(), torch.nn.Linear(96, 96, False)
    with machine.evaluating(layer):
        error = layer(x) - x.double() @ layer.weight.double().T
    assert error.abs().max() < 1e-5  # bfloat16 would give 1e-2
    assert torch.get_float32_matmul_precision() == "highest" and layer.training


def test_a_silent_loop_says_the_time_that_is_left(monkeypatch, capsys):
    now = [100.0]
    clock = types.SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(waiting, "PATIENCE", 3)
    monkeypatch.setattr(waiting, "time", clock)
    monkeypatch.setattr(cli, "time", clock)
    monkeypatch.setattr(cli, "last_said", 100.0)
    for _ in waiting.progress(range(2), "layers"):
        for _ in waiting.progress(range(3), "heads"):
            now[0] += 2
    # At 4 s the heads speak. At 6 s so do the layers, of which one has taken all that time.
    heads, layers = "  ... 2 of 3 heads, ETA 0:00:02\n", "  ... 1 of 2 layers, ETA 0:00:06\n"
    assert capsys.readouterr() == ("", heads + layers + heads)
    for _ in waiting.progress(range(9), "updates"):  # This one is never silent for long.
        cli.say("a row of the log")
        now[0] += 2
    assert not capsys.readouterr().err

    half_read = transfer.snapshots(fit(Markov(context=4)))
    next(half_read), next(half_read)
    for _ in waiting.progress(range(3), "heads"):
        now[0] += 2
    assert capsys.readouterr().err == heads


CROWDED = """
import ctypes, os, time, torch
from nanoicl import sharing
os.cpu_count = lambda: 256
os.sched_getaffinity = lambda pid: set(range(int(os.environ["CORES"])))
sharing.seconds_kept_waiting = lambda: time.monotonic() * float(os.environ["WAITING"])
torch.set_num_threads(int(os.environ["THREADS"]))
teams = []
class Library(ctypes.CDLL):
    def GOMP_parallel(self, function, data, size, flags):
        teams.append(size)
        self["GOMP_parallel"](function, data, size, flags)
ctypes.CDLL = Library
import train
time.sleep(1)
print(max(teams, default=0))
"""


@slow
@linux
@pytest.mark.parametrize(
    ("variables", "team"),
    [
        ("", 3),
        ("WAITING=0.1", 0),
        ("OMP_WAIT_POLICY=ACTIVE", 0),
        ("CORES=1", 0),
        ("THREADS=1", 0),
        ("CORES=256", 0),
    ],
)
def test_on_a_crowded_machine_the_spare_threads_follow_our_own_cores(variables, team):
    env = os.environ | dict(WAITING="1", CORES="3", THREADS="2") | cli.assignments(variables)
    output = subprocess.check_output([sys.executable, "-c", CROWDED], cwd=ROOT, env=env, text=True)
    assert int(output) == team


def test_a_race_ends_at_the_result_or_at_its_limit():
    markov, compose = race.RACES["markov"], race.RACES["compose"]
    assert markov.finish(0, 30, dict(loss=0.42, ideal_loss=0.4)).arrived
    assert not markov.finish(0, 30, dict(loss=0.44, ideal_loss=0.4)).arrived
    assert compose.finish(0, 30, dict(loss=9, zero_shot=0.96)).arrived
    assert not compose.finish(0, 30, dict(loss=0, ideal_loss=0, zero_shot=0.94)).arrived
    short = race.Race(Markov(context=4, answers="all"), "layers=1,width=8,lr=1e-9", eval_every=2)
    stopped = race.gpt(short, seed=0, limit=0)
    assert stopped.updates == 2 and not stopped.arrived
    we = race.Finish(seconds=2, updates=5, shortfall=0, loss=1)
    assert race.ratio(we._replace(seconds=7), we) == "3.5"
    assert race.ratio(stopped._replace(seconds=20), we) == "over 10.0"


def test_the_gpt_is_scored_on_the_same_average_of_its_weights_as_ours(monkeypatch):
    scored = []

    def updates(model, run, batches):
        for step in range(1, 201):
            model.unembed.bias.data[0] = step > 150
            yield step

    monkeypatch.setattr(baselines, "updates", updates)
    monkeypatch.setattr(
        machine, "evaluating", lambda model: scored.append(model) or torch.no_grad()
    )
    race.gpt(race.Race(Compose(), "layers=1,width=8", eval_every=200), seed=0)
    assert scored[-1].unembed.bias[0].item() == pytest.approx(1 - 0.98**50, abs=1e-4)


def test_the_plain_gpt_cannot_see_the_future():
    model = baselines.Stock(Config(mlp=4, width=8))
    x = torch.tensor([[0, 1, 2, 0], [0, 1, 2, 1]])
    for training in (True, False):
        with torch.set_grad_enabled(training):
            first, second = model.train(training)(x)
        assert first[:3].allclose(second[:3], atol=1e-6) and not first[3].allclose(second[3])


@posix
def test_a_commands_cost_has_its_own_memory_and_its_longest_silence():
    script = Path("hog.py").resolve()
    script.write_text("import time; held = b'x' * 2**26; time.sleep(0.3); print(); time.sleep(0.1)")
    found = costs.cost_in(".", str(script))
    assert 64 < found.megabytes < 120  # This process, with torch, has far more.
    assert found.silence >= 0.3 and found.seconds >= found.silence + 0.1


# experiments/ and the docs -----------------------------------------------------------------------


@pytest.fixture
def run_cheaply(monkeypatch):
    """A function that runs the words of one `python ...` command, on a tiny budget."""
    check = tasks.Settings.__post_init__

    def shrink(self):
        check(self)
        for name, most in dict(steps=2, batch_size=8, eval_size=16, size=60, fit=60).items():
            if hasattr(self, name) and getattr(self, "protocol", "") != "paper":
                value = getattr(self, name)
                setattr(self, name, most if value is None else min(value, most))

    def run(script, *words):
        words = [path for word in words for path in sorted(glob.glob(word)) or [word]]
        sys.modules[script.removesuffix(".py")].main(words)

    monkeypatch.setattr(tasks.Settings, "__post_init__", shrink)
    monkeypatch.setattr(plots, "draw", lambda rows, suffix: b"")
    monkeypatch.setattr(plots, "animate", lambda frames, path: path.touch())
    shutil.copytree(ROOT / "pretrained", "pretrained")
    return run


def commands(page):
    lines = re.findall(r"python (\w+\.py [^#`&\n]*)", (ROOT / page).read_text())
    return [shlex.split(line) for line in lines]


def test_every_block_of_commands_pastes_into_zsh():
    """Which passes a comment on to the program, as arguments."""
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")]:
        for block in re.findall(r"```bash\n(.*?)```", page.read_text("utf-8"), re.S):
            assert "#" not in block, page.name


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def caesar():
    """The forking guide's task, as if it had been pasted into tasks.py."""
    exec(python_blocks("docs/forking.md")[0], dict(vars(tasks)))
    return tasks.TASKS["caesar"]


@slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("analyses", "compose", "forking", "exercises/README")),
    ],
)
def test_a_pages_commands(page, caesar, run_cheaply):
    alive = dict(vars(probe))  # a class that nothing refers to stops being a command
    exec(python_blocks("docs/forking.md")[-1], alive)
    Path("distances.py").write_text(python_blocks("docs/forking.md")[1])
    Path("docs/exercises").mkdir(parents=True)
    shutil.copy(ROOT / "docs/exercises/solutions.py", "docs/exercises/work.py")
    shutil.copy(ROOT / "docs/exercises/two_hop.py", "docs/exercises")
    for words in commands(page):
        run_cheaply(*words)
    named = {word for words in commands(page) for word in words if re.search(r"^runs/|\.pt$", word)}
    assert named
    assert all(glob.glob(name) for name in named)


@slow
def test_a_new_task_is_one_class(caesar):
    train.main("--task caesar --letters 4 --steps 400 --out run".split())
    guess, *later = log("run")[-1]["accuracy_by_shot"]
    assert guess == pytest.approx(1 / 4, abs=0.05)
    assert min(later) > 0.95
    assert train.load("run")[1] == caesar(letters=4)
    plots.main(["run"])
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


@as_shipped
@slow
def test_the_python_of_the_guide_to_forking(run_cheaply, capsys):
    *_, script, vector, analysis = python_blocks("docs/forking.md")
    exec(script + vector, names := {})
    without = train.predict(names["model"], names["ours"].x, [16]).argmax(-1)[:, 0].numpy()
    task, latents = names["task"], names["twins"].latents
    wanted = task.g[latents["b"][:, 8], task.f[latents["a"][:, 0], latents["x"][:, 8]]]
    right = [(each == wanted).mean() for each in (names["answers"], without)]
    assert right == pytest.approx([1.0, 0.32], abs=0.01)
    assert names["three"].origin["n"] == 2
    assert names["silenced"]["zero_shot"] == pytest.approx(0.03, abs=0.01)
    exec(analysis, names := dict(vars(probe)))
    run = starting.start(Markov(), init_scale=1e-6)  # it attends to all 42 positions equally
    [[panel]] = names["Entropy"]()(run.model, run.task, train.held_out(run.task, 10))
    assert panel["values"] == pytest.approx(np.full((2, 2), math.log(42)), abs=1e-4)


@as_shipped
@slow
def test_the_shortest_loop_learns_in_context(capsys):
    [loop] = python_blocks("docs/background.md")
    assert len([line for line in loop.splitlines() if line and "import" not in line]) <= 12
    torch.manual_seed(0)
    exec(loop, {})
    guess, *later = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert guess > 1.05 and max(later) < 0.42  # counting symbols scores 0.55 at best


@as_shipped
@slow
@pytest.mark.parametrize(("answers", "outcome"), [("work", "failed"), ("mine.py", "passed")])
def test_each_exercise_fails_on_its_stub_and_passes_on_its_solution(answers, outcome):
    shutil.copy(ROOT / "docs/exercises/solutions.py", "mine.py")
    words = [sys.executable, "-m", "pytest", "-q", ROOT / "docs/exercises/check.py"]
    printed = subprocess.run(words, env=os.environ | {"ANSWERS": answers}, capture_output=True)
    summary = rf"^(15 {outcome}, 1 skipped|16 {outcome}) in"  # One of them needs transformers
    assert re.search(summary, printed.stdout.decode(), re.M), printed.stdout.decode()


# An exercise, a piece of its solution, another right form of it, and a plausible wrong one.
VARIANTS = [
    (1, "len(followers) + 0.3", "np.float64(len(followers)) + 0.3", "len(context) + 0.3"),
    (2, "(len(context) + 3)", "np.float32(len(context) + 3)", "10"),
    (3, "np.arange(25) % period", "np.mod(range(25), period)", "np.arange(25) % (0 * period + 8)"),
    (
        3,
        "x[:, :-1], x[:, 1:], torch",
        "x[:, :24], x[:, 1:].int(), torch",
        "x[:, 1:], x[:, 1:], torch",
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
    (7, "subtasks != examples", "np.flatnonzero(subtasks - examples)", "subtasks >= 0"),
    (7, "output[:, -1].argmax", "output.softmax(-1)[:, 11].argmax", "output[:, 8].argmax"),
    (
        8,
        "positions.cpu()[:, None]",
        "positions.view(-1, 1)",
        "torch.arange(len(positions))[:, None]",
    ),
    (
        8,
        "100 ** -(torch.arange(half) / half)",
        "1e4 ** -(torch.arange(half).double() / half)",
        "torch.ones(half)",
    ),
    (9, ".tril() / x.shape[1]", ".div(x.shape[1]).tril()", ".tril() / 5"),
    (
        9,
        'pattern = hook(self.layer, "pattern", pattern[:, :, at])',
        'pattern = hook(self.layer, "pattern", pattern[:, :, at].clone())',
        'hook(self.layer, "pattern", pattern := pattern[:, :, at])',
    ),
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
    (14, "z[:, head, position] = 0", "z[:, head, position] *= 0", "z[:, head] = 0"),
    (15, "later - half + 1]", "torch.arange(1, half + 1)]", "later - half]"),
    (16, "[patch, freeze]", "[freeze, patch]", "[patch]"),
]


@as_shipped
@slow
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
@slow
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
        assert sum("image/png" in output.get("data", {}) for output in outputs) == 12
        found = {name: float(n) for name, n in re.findall(r"^(\w[^:\n]+): (\d\.\d+)$", text, re.M)}
        assert found["loss, intact"] < 0.42 < 0.5 < found["loss without the copying head"]
        assert found["pool of 4, new tables"] > 0.8 > 0.45 > found["pool of 256, new tables"]
        assert found["zero-shot accuracy"] > 0.9
        for ours, null in [("curriculum", "vanilla"), ("modexp", "its vanilla twin")]:
            assert found[f"best probe, {ours}"] > 0.8 > 0.6 > found[f"best probe, {null}"]
            assert found[f"{ours}, learned"] > found[f"{ours}, random"] + 0.2
            assert found[f"{ours}, learned"] > found[f"{ours}, wrong donor"] + 0.2


def test_each_cell_of_the_tour_can_run_twice():
    """No cell changes a name that an earlier one has set."""
    cells, taken = json.loads((ROOT / "docs/tour.ipynb").read_text("utf-8"))["cells"], set()
    for cell in [cell for cell in cells if cell["cell_type"] == "code"]:
        table = symtable.symtable("".join(cell["source"]), "cell", "exec")
        assigned = {name.get_name() for name in table.get_symbols() if name.is_assigned()}
        assert not assigned & taken
        taken |= assigned


@as_shipped
@slow
def test_each_shipped_model_has_the_settings_of_its_command(monkeypatch):
    page = (ROOT / "pretrained/README.md").read_text()
    listed = re.findall(r"\| `(\S+)` \| `(.*?)` \|", page)
    assert {name for name, _ in listed} == {path.name for path in ROOT.glob("pretrained/*.pt")}
    shutil.copytree(ROOT / "pretrained", "pretrained")
    for name, flags in listed:
        monkeypatch.setattr(train, "train", lambda run, *_: sys.exit(run))
        with pytest.raises(SystemExit) as started:
            train.main(flags.split())
        shipped = train.read(f"pretrained/{name}")
        assert f"| `{name}` | `{flags}` | {'yes' if shipped.rows else 'no'} |" in page
        assert started.value.code.settings() == shipped.settings(), name


def test_intervals_against_a_table_of_students_t():
    found = [verdicts.Estimate(0, [(1, n)], runs=2).interval[1] for n in (1, 2, 13, 1000)]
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
        ("mean > 7", [9, 10, 11], "holds"),  # their interval is 7.5 to 12.5
        ("mean > 8", [9, 10, 11], "undecided"),
        ("mean > 13", [9, 10, 11], "does not hold here"),
        ("mean < 13", [9, 10, 11], "holds"),
        ("mean < 7", [9, 10, 11], "does not hold here"),
        ("mean > 7", [10, 10], "undecided"),
        ("mean > 128x", [9, 10, 11], "holds"),
        ("mean > 256x", [9, 10, 11], "undecided"),
        ("each > 7", [9, 10, 11], "holds"),
        ("each > 8", [9, 10, 11], "undecided"),
        ("each > 9.5", [9, 10, 11], "holds in some models"),
        ("each < 9.5", [9, 10, 11], "holds in some models"),
        ("each > 13", [9, 10, 11], "does not hold here"),
    ],
)
def test_the_rule_for_a_verdict(rule, values, label):
    assert verdicts.Check("", rule, verdicts.mean(values)).label == label


@pytest.mark.parametrize(
    ("rule", "null", "label"),
    [
        ("each > 7", [1], "holds"),
        ("each > 7", [10], "does not hold here"),  # It only equals its null.
        ("each > 9.5", [11, 12, 13], "does not hold here"),
        ("each > 7", [8, 9, 11], "undecided"),
        ("each < 13", [1], "does not hold here"),
        ("each < 13", [20, 21, 22], "holds"),
    ],
)
def test_a_check_that_cannot_beat_its_null_does_not_hold(rule, null, label):
    assert verdicts.Check("", rule, verdicts.mean([9, 10, 11]).beside(null)).label == label


def test_a_finding_is_as_weak_as_its_weakest_check():
    rules = ["mean > 7", "each > 9.5", "mean > 8", "mean > 13"]
    checks_ = [verdicts.Check("", rule, verdicts.mean([9, 10, 11])) for rule in rules]
    found = [verdicts.weakest(checks_[:n] + checks_[:1]) for n in (1, 2, 3, 4)]
    assert found == ["holds", "holds in some models", "undecided", "does not hold here"]


def test_the_later_seeds_decide_alone(monkeypatch):
    def result(name):
        steps = 400 if "from" not in name else 100 if int(name[-2:]) > 25 else 200
        return dict(log=dict(step=[0, steps], loss=[1, 0]), levels=dict(chance=1, ideal=0))

    monkeypatch.setattr(study, "result", result)
    [check] = findings.FINDINGS["right-parent-helps"].checks()
    assert (2**check.found.value, check.found.runs) == pytest.approx((4, 15))
    [check] = findings.FINDINGS["graft-is-fast"].checks()
    assert check.found.runs == 5


@pytest.mark.parametrize("damage", ["missing", "cut short", "NaN"])
def test_a_damaged_result_is_refused_before_any_page_is_written(damage, monkeypatch):
    shutil.copytree(study.RESULTS, "results")
    text = (path := Path("results/own-lin-seed22.json")).read_text()
    path.write_text(re.sub(r'("median_error":)[^,]+', r"\1NaN", text) if damage == "NaN" else "{")
    if damage == "missing":
        path.unlink()
    monkeypatch.setattr(study, "RESULTS", Path("results"))
    monkeypatch.setattr(Path, "write_text", lambda *_: pytest.fail("it wrote a page"))
    study.result.cache_clear()
    assert path.name in refusal(claims.main, [])


@pytest.mark.parametrize("works", [True, False])
def test_the_rules_on_causes_tell_their_effect_from_its_absence(works, monkeypatch):
    def result(name):
        wobble = int(name[-1]) / 1000
        has_the_head = re.search("from-(lin|head|qk)", name) if works else "from-rest" in name
        early = ("10-10-4" in name) == works
        read = 0.9 if "10-10-4" in name else 0.3
        return dict(
            errors=[(0.2 if has_the_head else 0.5) + wobble] * 2,
            sizes=[1, 1],
            arrival=dict(a=[0, 0.1 + 0.8 * early + wobble, 1]),
            settings=dict(task=dict(curriculum="10-10-4")),
            probes=dict(shots=[20], inner={"layer 0": [read]}),
            swap={"learned": read, "wrong donor": 0.25},
        )

    monkeypatch.setattr(study, "result", result)
    of_transfer = ["copying-head-is-needed", "copying-head-is-enough", "its-qk-is-enough"]
    for name in [*of_transfer, "a-arrives-early", "a-arrives-late", "arrival-predicts"]:
        assert claims.label(name) == (verdicts.HOLDS if works else verdicts.FAILS), name


@pytest.mark.parametrize(
    ("updates", "holding"),
    [
        (dict(scratch=800, plain=400, spare=200, parent=800, match=400), "1 1 1 1 0 0 1"),
        (dict(scratch=800, plain=400, spare=500, parent=300, match=900), "1 0 0 0 1 1 0"),
        (dict(scratch=300, plain=400, spare=400, parent=200, match=500), "0 0 0 0 1 1 0"),
    ],
)
def test_the_rules_on_heads_tell_their_effect_from_its_absence(updates, holding, monkeypatch):
    def result(name):
        steps = updates[name.split("-")[1]]
        return dict(log=dict(step=[0, steps], loss=[1, 0]), levels=dict(chance=1, ideal=0))

    monkeypatch.setattr(study, "result", result)
    names = ["quick-fine-tune-helps", "freeing-the-spare-head-helps", "parent-head-helps"]
    names += ["parent-head-is-needed", "match-helps", "match-is-needed"]
    names += ["freeing-helps-the-slowest"]
    assert [str(int(claims.label(name) == verdicts.HOLDS)) for name in names] == holding.split()


def test_the_runs_on_new_data_are_pooled_by_their_source():
    pooled = task_transfer.by_source(
        np.array(task_transfer.NEW_DATA) % 100 * np.repeat([2, 0.5], 4)
    )
    assert pooled == pytest.approx(task_transfer.SLOWEST)


def test_the_owners_commands_are_short_and_reach_their_losses_in_19_seeds_of_20():
    assert sum(starting.start(Markov(n=n)).recipe.steps for n in (2, 3)) <= 10_000
    for kind, n, most in [("diag", 2, 0.02), ("plain", 3, 0.045), ("scratch", 3, 0.084)]:
        runs = task_transfer.seeds(f"heads-{kind}")
        recipe = starting.start(Markov(n=n)).recipe
        for key in ("steps", "lr", "schedule", "weight_decay", "batch_size"):
            assert {run["settings"]["recipe"][key] for run in runs} == {getattr(recipe, key)}
        assert np.mean([task_transfer.logged_gap(run) < most for run in runs]) >= 0.95


@pytest.mark.parametrize(
    "flags", [dict(parents="free"), dict(n=4), dict(vocab=5), dict(context=99)]
)
def test_a_chain_that_may_need_longer_keeps_its_budget(flags):
    assert Markov(**flags).preset("quick")["steps"] == 12_000


def test_the_kept_results_have_the_recipes_that_would_train_them_again():
    for name, (kind, _) in task_transfer.RUNS.items():
        task, settings = task_transfer.KINDS[kind].task, task_transfer.KINDS[kind].settings
        planned = asdict(train.Recipe()) | task.preset(settings.get("preset", "quick")) | settings
        kept = study.result(name)["settings"]["recipe"]
        assert all(kept[key] == planned[key] for key in ("steps", "lr", "schedule")), name


def test_a_shuffled_head_keeps_its_numbers_and_loses_their_order():
    head = starting.start(Regression(examples=2)).model.blocks[0].attn
    before = copy.deepcopy(head)
    task_transfer.shuffle_entries(head, 0)
    for old, new in zip(before.parameters(), head.parameters(), strict=True):
        assert torch.equal(old.flatten().sort().values, new.flatten().sort().values)
        assert (old == new).float().mean() < 0.1


def test_every_planned_run_has_results_and_every_source_ran_to_its_end():
    names = {path.stem for path in study.RESULTS.iterdir()}
    assert names == set(curricula.RUNS | task_transfer.RUNS)
    sources = task_transfer.seeds("own-diag", "own-free", "own-lin")
    assert [run["step"] for run in sources] == [1024 * 128] * 43


def test_the_hard_cases_interval_widens_when_one_pair_has_all_the_errors(monkeypatch):
    def fewer_than(errors):
        def seeds(*vanilla):
            counts = dict(errors=[[9] * 20 + [n * len(vanilla)] for n in errors])
            counts["answers"] = [[10] * 21] * 3
            return [dict(hard=counts, settings=dict(task=dict(curriculum="10-10-4")))] * 3

        monkeypatch.setattr(curricula, "seeds", seeds)
        return next(findings.FINDINGS["fewer-hard-errors"].checks()).found

    even, lumped = fewer_than([2, 2, 2]), fewer_than([6, 0, 0])
    assert [even.value, lumped.value] == pytest.approx([-0.2, -0.2])
    assert even.interval[1] < 0 < lumped.interval[1]


@pytest.mark.parametrize(
    ("name", "zero_shot", "errors", "label"),
    [
        ("long-block-recovers", 1.0, 0, "holds"),
        ("long-block-recovers", 0.1, 0, "does not hold here"),  # it has only one strategy
        ("vanilla-levels-off", 0, 200, "holds"),
        ("vanilla-levels-off", 0, 1, "does not hold here"),  # level, but with no failure
    ],
)
def test_a_rule_is_not_met_without_the_papers_effect(name, zero_shot, errors, label, monkeypatch):
    run = dict(
        test=dict(model=[zero_shot] * 24),
        mismatch=dict(model=[0.0] * 23 + [0.5]),
        hard=dict(errors=[[errors] * 24], answers=[[1000] * 24]),
    )
    monkeypatch.setattr(curricula, "seeds", lambda *_: [run] * 3)
    assert next(findings.FINDINGS[name].checks()).label == label


@pytest.mark.parametrize("page", claims.PAGES)
def test_a_page_agrees_with_the_results(page, monkeypatch):
    text = (ROOT / page).read_text("utf-8")
    assert claims.rewritten(page) == text, "run python experiments/claims.py"
    monkeypatch.setattr(claims, "label", lambda name: "something else")
    assert not re.search(r"\*\*(holds|does not|undecided)", claims.rewritten(page), re.I)


@as_shipped
@slow
@pytest.mark.parametrize("name", [*curricula.CURRICULA, curricula.VANILLA])
def test_a_shipped_modexp_model_is_the_one_that_was_measured(name):
    run, kept = train.read(ROOT / f"pretrained/modexp-{name}.pt"), curricula.seeds(name, arm="four")
    found = train.evaluate(run.model, run.task, train.held_out(run.task, 2000))
    assert found["accuracy_by_shot"] == pytest.approx(kept[0]["test"]["model"], abs=2e-3)
    assert run.step == kept[0]["step"]


@slow
@pytest.mark.parametrize(
    ("script", "runs"),
    [
        (curricula, "deep-4-4-16-seed1 shallow-0-*1 p83-10-* traced-10-*6"),
        (task_transfer, "*-seed[12]1"),
    ],
)
def test_a_study_makes_results_like_the_shipped_ones(script, runs, run_cheaply, monkeypatch):
    monkeypatch.setattr(study, "RESULTS", Path("results"))
    for name in ("SIZE", "FIT"):
        monkeypatch.setattr(script, name, 60, raising=False)
    script.main(runs.split())
    paths = list(Path("results").glob("*.json"))
    assert len(paths) > 1
    for path in paths:
        made, shipped = (json.loads(p.read_text()) for p in (path, ROOT / "experiments" / path))
        assert made.keys() == shipped.keys()
        shipped["settings"]["model"].pop("nearby", None)
        for part in ("task", "model"):
            assert made["settings"][part].items() >= shipped["settings"][part].items()
    assert "none of the runs" in refusal(script.main, ["5-5-14*"])


@slow
def test_every_figure_of_the_results_draws_and_is_on_a_page():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text("utf-8") for page in pages)
    assert {*claims.FIGURES} == {path.stem for path in ROOT.glob("docs/figures/*")}
    for name, make in claims.FIGURES.items():
        plots.figure([make()])
        assert f"figures/{name}.png" in text


def test_a_run_is_timed_between_its_evaluations():
    run = dict(log=dict(step=[0, 100, 200, 300], loss=[2.0, 1.0, 0.6, 0.9]))
    found = [task_transfer.updates_to(run, goal) for goal in (1.0, 0.9, 0.5, 3)]
    assert found == pytest.approx([100, 125, 300, 1])
    assert verdicts.ratio([800, 400], [100, 100]).value == pytest.approx(2.5)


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


def test_the_formula_finds_its_own_factor_and_nothing_of_a_linear_function():
    batch = train.held_out(Regression(), 20_000)
    assert task_transfer.formula(batch).square().mean() < 0.01 * batch.y.square().mean()
    own = 0.3 * batch.x[:, 1::2, 0].sum(1) * batch.x[:, -1].norm(dim=1) ** 2
    torch.testing.assert_close(task_transfer.formula(replace(batch, y=own)), own)


@posix
@as_shipped
@pytest.mark.parametrize("config", CONFIGS[:2])
def test_the_literal_baseline_is_the_same_model(config):
    model, x = model_and_input(config)
    torch.testing.assert_close(baselines.Literal(model)(x), model(x))


@posix
def test_the_benchmark_reads_the_time_to_the_goal_from_the_log(monkeypatch, capsys):
    from experiments import speed

    scores = [(0, 0.1, 1), (250, 0.991, 1), (500, 0.98, 0.5)]
    rows = [dict(step=n, seconds=n / 10, zero_shot=z, last_shot=last / 2) for n, z, last in scores]
    monkeypatch.setattr(train, "fit", lambda *_, **__: types.SimpleNamespace(rows=rows))
    speed.main("--curricula 10-10-4,0-0-24 --seeds 7".split())
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| 10-10-4 | 7 | 250 | 25 | 500 | 0.980 |",
        "| 0-0-24 | 7 | never | never | 500 | 0.250 |",
    ]


@posix
@slow
def test_the_benchmark_prints_two_times_and_their_ratio():
    result = shell("experiments/speed.py", "--only regression --turns 1")
    cells = result.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert cells[:2] == ["regression", "quick"] and cells[3] == "literal"
    assert float(cells[5]) == pytest.approx(float(cells[4]) / float(cells[2]), rel=0.1)
