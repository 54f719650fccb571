"""The exercises' checks. They test work.py, or the file that the variable ANSWERS names.

pytest docs/exercises/check.py -k ex01
"""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

import probe  # noqa: E402
import train  # noqa: E402
import transfer  # noqa: E402
from model import Config  # noqa: E402
from tasks import Markov, Regression  # noqa: E402

yours = importlib.import_module(os.environ.get("ANSWERS", "work"))
MARKOV = Markov(n=2)


def pretrained(name):
    return train.read(ROOT / "pretrained" / f"{name}.pt")


def markov_loss(logits, batch):
    return float(MARKOV.loss(logits, batch.target).mean())


def test_ex01_count_followers():
    batch = train.held_out(MARKOV, 200)
    found = torch.tensor([yours.count_followers(x[:-1], x[-1]) for x in batch.x.tolist()])
    torch.testing.assert_close(found, MARKOV.ideal(batch)[:, 0].exp())


def test_ex02_count_symbols():
    assert yours.count_symbols([0] * 5 + [2] * 2, 2) == pytest.approx([0.6, 0.1, 0.3])
    assert yours.count_symbols([0] * 5 + [2] * 2, 1) == pytest.approx([1 / 3] * 3)
    batch = train.held_out(MARKOV, 4000)
    found = torch.tensor([[yours.count_symbols(x[:-1], x[-1])] for x in batch.x.tolist()])
    print(f"\nCounting symbols has a loss of {markov_loss(found.log(), batch):.2f}.")


@pytest.mark.parametrize("score", [2, 10])
def test_ex03_share_on_parent(score):
    grafted = transfer.graft(pretrained("markov-n2"), strength=score).model
    patterns = train.mean_attention(grafted, train.held_out(MARKOV, 4).x)[0]
    for t in (1, 5, 40):
        wanted = pytest.approx(yours.share_on_parent(score, t), abs=1e-4)
        assert wanted in patterns[:, t, t - 1].tolist()


def test_ex04_blindfold():
    batch = train.held_out(MARKOV, 2000)
    for layer, head in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        model = pretrained("markov-n2").model
        loss = train.evaluate(model, MARKOV, batch, yours.blindfold(layer, head))["loss"]
        model.blocks[layer].attn.Q.data[head] = 0  # then all its scores are equal
        assert loss == pytest.approx(train.evaluate(model, MARKOV, batch)["loss"], abs=1e-4)
        print(f"\nWith head {layer}.{head} blindfolded, the loss is {loss:.2f}.", end="")


def test_ex05_logit_lens():
    run = pretrained("modexp-10-10-4")
    batch = train.held_out(run.task, 200)
    found = yours.logit_lens(run.model, batch.x)
    right = (found[:, :, 40].argmax(-1) == batch.y[:, 20]).double().mean(1)
    print(f"\nZero-shot accuracy after each layer: {right.round(decimals=2).tolist()}")
    for layer in (3, 2, 1, 0):
        torch.testing.assert_close(found[layer], run.model(batch.x), atol=1e-3, rtol=1e-3)
        del run.model.blocks[layer]


def test_ex06_keep_the_copier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = pretrained("regression-lin")
    run = yours.keep_the_copier(source, 3)
    assert (run.task, run.step) == (Regression(link="quad"), 3)
    before, after = source.model.state_dict(), run.model.state_dict()
    kept = [name for name in before if torch.equal(before[name], after[name])]
    assert kept == [f"blocks.0.attn.{matrix}" for matrix in "QKVO"]


def test_ex07_caesar_ideal():
    found = yours.caesar_ideal(torch.tensor([[1, 3, 4, 1, 0, 2], [4, 0, 2, 3, 2, 3]]), 5)
    torch.testing.assert_close(found[:, 0], torch.full((2, 5), 0.2))  # no peeking at the first y
    torch.testing.assert_close(found[:, 1:], torch.eye(5)[torch.tensor([[1, 2], [3, 3]])])


@pytest.mark.parametrize("width", [8, 47])
def test_ex08_rotate(width):
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, 1, 1, width).expand(2, 1, 1, 12, width)  # alike at every position
    turned = yours.rotate(q)
    torch.testing.assert_close(turned.norm(dim=-1), q.norm(dim=-1))
    scores = (turned @ yours.rotate(k).mT)[0, 0]
    assert (scores[1:, 1:] - scores[:-1, :-1]).abs().max() < 1e-3, "only t - s may matter"
    assert scores[-1].std() > 0.01, "the score must depend on t - s"


def test_ex09_linear_attention():
    torch.manual_seed(0)
    attn, x, sites = yours.LinearAttention(Config("onehot", 3, 1, 5), 0), torch.randn(1, 5, 8), []
    found = attn(x, torch.tensor([1, 4]), lambda layer, site, value: sites.append(site) or value)
    for row, t in zip(found[0], (1, 4), strict=True):
        circuits = list(zip(attn.W_QK, attn.W_OV, strict=True))
        terms = [(x[0, t] @ QK @ s) * (s @ OV) for QK, OV in circuits for s in x[0, : t + 1]]
        torch.testing.assert_close(row, sum(terms) / 5)
    assert sites == ["pattern", "z"], "call the hook as Attention does"


def test_ex10_gradient_step_and_least_squares():
    run = pretrained("regression-lin")
    batch = train.held_out(run.task, 8000)
    x, y, query, truth = batch.x[:, :-1:2], batch.x[:, 1::2, 0], batch.x[:, -1], batch.y[:, 0, 0]
    beta = torch.zeros(3, requires_grad=True)
    ((x[0] @ beta - y[0]).square().mean() / 2).backward()
    found = {f"one step at {r}": yours.gradient_step(x, y, query, r) for r in (0.5, 0.83, 1)}
    torch.testing.assert_close(found["one step at 0.5"][0], -0.5 * beta.grad @ query[0])
    found["least squares"] = yours.least_squares(x, y, query)
    torch.testing.assert_close(found["least squares"], truth, atol=1e-2, rtol=0)
    found["the model"] = train.predict(run.model, batch.x, batch.at)[:, 0, 0]
    for name, guess in found.items():
        loss = (guess - truth).square().mean() / truth.square().mean()
        print(f"\nRelative loss of {name}: {loss:.2f}", end="")


def test_ex11_induction_by_hand():
    model, batch = yours.induction_by_hand(), train.held_out(MARKOV, 2000)
    circuit = probe.induction(model, MARKOV, batch)
    assert circuit["on_parents"][0] > 0.9, "layer 0 must attend to the position before"
    assert circuit["found"][0] > 0.85, "layer 1 must attend to the followers of the query"
    loss = train.evaluate(model, MARKOV, batch)["loss"]
    print(f"\nThe loss is {loss:.2f}. Chance is 1.10, and the ideal 0.57.")
    assert loss < 0.85, "the attended token must vote for itself, and not too loudly"


def test_ex12_together():
    for split, share in dict(train=0.5, test=1).items():
        batch = train.held_out(yours.Together(), 1000, split)
        x = batch.x[:, 0::2].double()
        y = torch.cat([batch.x[:, 1::2, :1], batch.y], 1).double()
        quadratic = (y >= 0).all(1)[:, 0]  # 21 linear answers are all but never all positive
        assert quadratic.double().mean() == pytest.approx(share, abs=0.06)
        products = (x[..., None] * x[..., None, :]).flatten(2)
        for features, rows in [(x, ~quadratic), (products, quadratic)]:
            fitted = features[rows] @ features[rows].pinverse() @ y[rows]
            torch.testing.assert_close(fitted, y[rows], atol=1e-2, rtol=1e-3)
