"""The training loop, and what it needs: batches, an optimiser, evaluation and settings.

    python train.py --task markov --n 2 --save ckpt.pt
    python train.py --task markov --n 3 --init ckpt.pt

From Python, `fit` trains and `load` opens a trained model. `--preset paper` is Appendix A of
Transfer, or Sec. 2.2 of Curricula. The shape letters are explained in model.py.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model import EVERYWHERE, Config, Hook, Positions, Transformer, no_hook
from nanoicl import checks, flags, folder, keep_released_names, keeper, machine, muon, source
from nanoicl.flags import Settings, UserError, flag, list_flag, user_path
from tasks import Batch, Task


def train(run: Run, out: Path, compile: bool = False) -> None:
    """Train run.model on run.task until run.finished, saving to the folder `out`."""
    task, recipe = run.task, run.recipe
    optimizer = muon.Together(make_optimizers(run), run)  # AdamW and Muon, driven as one
    network = machine.Network(run.model, compile, recipe.mixed_precision)  # the model, but faster
    exam = Exam(task, recipe.eval_size, recipe.goal)  # fixed sequences, on which the log is taken

    with keeper.keeping(run, out, optimizer, exam) as evaluate_and_save:  # which evaluates step 0
        for batch in batches(run):  # new sequences for every update
            machine.seed_dropout(recipe.seed, run.step)  # in case you add some
            for part in network.slices(batch):  # the whole batch, unless it is too large at once
                output = network(part.x, part.at)  # (B, A, d_out): a prediction for each answer
                losses = task.loss(output, part.y)  # (B, A): by default, the cross-entropy
                loss = (losses @ part.weights).sum() / len(batch.x)  # the weights (A,) sum to 1
                loss.backward()  # the parts' gradients add up to that of the batch's mean loss
            if recipe.clip:
                nn.utils.clip_grad_norm_(run.model.parameters(), recipe.clip)
            optimizer.step(lr=recipe.rate(run.step))
            optimizer.zero_grad()
            run.step += 1
            if recipe.weight_average:
                # The model that is evaluated and saved is then a running average of the weights.
                # It is kept aside, and the updates go on from the weights themselves. It is a
                # plain mean at first, so that the random initial ones are soon forgotten.
                optimizer.average_weights(share=max(1 - recipe.weight_average, 1 / run.step))
            evaluate_and_save()  # exam.take(run) in float32, when it is due. Ctrl-C stops us here.


def batches(run: Run) -> Iterator[Batch]:
    """The remaining batches. They depend on the seed and the step alone, so a run can resume."""
    size, device = run.recipe.batch_size, machine.device_of(run.model)
    rank, ranks = machine.world()
    ahead = checks.batches_at_once(run.task, size, run.recipe.steps)  # one large draw is faster
    first = run.step
    for step in range(first, run.recipe.steps):
        if run.finished:
            break
        if step == first or step % ahead == 0:
            rng = np.random.default_rng([run.recipe.seed, step // ahead, 1])  # never held_out's
            many = checks.checked_sample(run.task, rng, ahead * size, "train")
            labels = many.target if run.recipe.labels == "soft" else many.y
            tensors = (many.x, labels, many.at, many.weights)
            x, y, at, weights = (t.to(device, non_blocking=device.type == "cuda") for t in tensors)
        start = step % ahead * size
        mine = slice(start + rank, start + size, ranks)  # all, unless several processes share them
        yield Batch(x[mine], y[mine], at, weights)


def make_optimizers(run: Run) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices if the recipe asks for it, and AdamW for all the rest."""
    recipe, weights = run.recipe, dict(run.model.named_parameters())
    for name in checks.matching(recipe.freeze, weights):
        weights[name].requires_grad_(False)
    trained = [weight for weight in weights.values() if weight.requires_grad]
    matrices = {weight for weight in run.model.blocks.parameters() if weight.ndim > 1}
    in_muon = matrices if recipe.optimizer in ("muon", "normuon") else set()
    for_muon = [weight for weight in trained if weight in in_muon]
    for_adamw = [weight for weight in trained if weight not in in_muon]
    # Muon orthogonalises each matrix's Nesterov momentum, head by head. That leaves small entries,
    # so its learning rate, for the decay too, is four times --lr. NorMuon also makes the updates
    # of a matrix's neurons even in size.
    normuon = recipe.optimizer == "normuon"
    optimizers = [
        muon.Muon(for_muon, recipe.weight_decay, even=normuon, lr_factor=4, momentum=0.92),
        torch.optim.AdamW([{"params": for_adamw}], weight_decay=recipe.weight_decay, fused=True),
    ]
    for optimizer, state in zip(optimizers, run.moments, strict=False):  # if the run is resumed
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return optimizers


# Evaluation --------------------------------------------------------------------------------------


class Exam:
    """What a run's log is measured on. A training loss below the test loss means memorising."""

    def __init__(self, task: Task, size: int, goal: Collection[str] = ()):
        self.task, self.test, self.seen = task, held_out(task, size), held_out(task, size, "train")
        self.goal, self.baselines = goal, baselines(task, self.test) | _curves(task, self.test)

    def take(self, run: Run) -> dict[str, Any]:
        """A row of the log. An evaluation that meets the goal counts towards Run.finished."""
        row = self.row(run.model)
        if run.recipe.goal and not run.recipe.missed(row):
            run.reached += 1
        return row

    def row(self, model: Transformer) -> dict[str, Any]:
        row = evaluate(model, self.task, self.test)
        one_split = torch.equal(self.seen.x, self.test.x) and torch.equal(self.seen.y, self.test.y)
        seen = row if one_split else evaluate(model, self.task, self.seen)
        logged = [key for key in seen if key in ("loss", *self.goal)]
        return row | {f"train_{key}": seen[key] for key in logged} | self.baselines


def held_out(task: Task, size: int, split: str = "test") -> Batch:
    """The evaluation set: the same sequences for every run and every step."""
    return checks.checked_sample(task, np.random.default_rng(0), size, split)


def predict(model: Transformer, x: Tensor, at: Positions, hook: Hook = no_hook) -> Tensor:
    """model(x, at) without gradients, as a CPU tensor. The hook is called for each slice."""
    x, device = checks.sequences(x, model.config.d_in), machine.device_of(model)
    checks.require_sites(model, x, hook)
    with machine.in_mode(model, training=False):
        parts = x.split(machine.slice_size(model, x))
        return torch.cat([model(part.to(device), at, hook).cpu() for part in parts])


def evaluate(model: Transformer, task: Task, test: Batch, hook: Hook = no_hook) -> dict[str, Any]:
    """The loss and the task's metrics. A hook sees every position, of one slice at a time."""
    if hook is no_hook:
        output = predict(model, test.x, test.at)
    else:
        output = predict(model, test.x, EVERYWHERE, hook)[:, test.at]
    metrics = {"loss": task.loss(output, test.target), **task.metrics(output, test)}
    metrics = {name: value.float() for name, value in metrics.items()}
    row = {name: value.mean(0) @ test.weights for name, value in metrics.items()}
    row |= task.summary(metrics)
    if len(test.at) > 1:
        row |= {f"{name}_by_shot": value.mean(0) for name, value in metrics.items()}
    if (graph := task.graph()) is not None:
        with checks.if_hooked():
            row["parent_attention"] = parent_attention(model, test.x[:256], graph)
    return {name: value.double().round(decimals=6).tolist() for name, value in row.items()}


def baselines(task: Task, test: Batch) -> dict[str, float]:
    """The loss of a model that outputs zeros, and of the ideal one."""
    zeros = torch.zeros(*test.y.shape[:2], task.shape[1])
    return {
        name: round(float(task.loss(output, test.target).mean(0) @ test.weights), 6)
        for name, output in dict(chance_loss=zeros, ideal_loss=task.ideal(test)).items()
        if output is not None
    }


def _curves(task: Task, test: Batch) -> dict[str, list[float]]:
    """The loss after each number of examples, of the ideal predictor and of simpler ones."""
    if len(test.at) == 1 or task.block_names:
        return {}
    return {
        f"loss_by_shot_of_{name}": task.loss(output, test.target).mean(0).numpy().round(6).tolist()
        for name, output in ({"ideal": task.ideal(test)} | task.simpler(test)).items()
        if output is not None
    }


def mean_attention(model: Transformer, x: Tensor) -> Tensor:
    """(layers, H, T, S): every head's attention pattern, averaged over the sequences."""
    total = torch.zeros(model.config.layers, model.config.heads, x.shape[1], x.shape[1])

    @checks.needs("pattern")
    def add_up(layer: int, site: str, value: Tensor) -> None:
        if site == "pattern":
            total[layer] += value.sum(0).cpu()

    predict(model, x, EVERYWHERE, add_up)
    return total / len(x)


def causal_matrices(graph: np.ndarray) -> Tensor:
    """(K, T, S): the paper's name for M^k, which is 1 where s is the k-th parent of t."""
    return torch.tensor(graph[..., None] == np.arange(graph.shape[1])).float()


def parent_attention(model: Transformer, x: Tensor, graph: np.ndarray) -> Tensor:
    """(H, K): the share of each first-layer head's attention that lands on each true parent."""
    pattern, matrices = mean_attention(model, x)[0], causal_matrices(graph)
    return torch.einsum("hts,kts->hk", pattern, matrices) / matrices.sum((1, 2))


# A run, and its settings -------------------------------------------------------------------------


@dataclass
class Recipe(Settings):
    """How it is trained."""

    steps: int = flag(2000, "optimiser updates")
    batch_size: int = flag(64, "sequences in an update", 1, 65_536)
    optimizer: str = flag("adamw", "the Muons train only the blocks", choices="adamw muon normuon")
    lr: float = flag(1e-3, "peak learning rate", 1e-12, 1e30)
    schedule: str = flag("cosine", "hold: warm up, hold, decay", choices="cosine hold constant")
    weight_decay: float = flag(0.0, "decoupled, as in AdamW")
    clip: float = flag(0.0, "largest gradient norm; 0 for no clipping")
    labels: str = flag("soft", "soft: the true distribution, if known", choices="soft sampled")
    freeze: str = list_flag("", "weights not to train, as in blocks.1.*,unembed")
    seed: int = flag(0, "of the initial weights and the training data", 0, 2**32 - 1)
    eval_every: int = flag(250, "updates between evaluations", 1)
    eval_size: int = flag(2000, "sequences in the fixed evaluation set", 1, 1_000_000)
    zero_init: bool = flag(False, "a new model's blocks start by adding nothing to the stream")
    weight_average: float = flag(0.0, "the model is a running average with this decay", 0, 0.9999)
    mixed_precision: bool = flag(False, "train in bfloat16, where the hardware has it")
    train_goal: str = flag("", "a metric to reach on the training split, as in accuracy=0.9")
    stop_at_goal: bool = flag(False, "stop when it has been met 3 times; off with --steps")

    @property
    def goal(self) -> dict[str, float]:
        return checks.goal(self.train_goal)

    def missed(self, row: dict[str, Any]) -> list[str]:
        """Where an evaluation falls short of the goal. A loss must be low, and all else high."""

        def met(name: str, value: float, wanted: float) -> bool:
            return value <= wanted if "loss" in name or name == "kl" else value >= wanted

        return [k for k, wanted in self.goal.items() if not met(k, row[f"train_{k}"], wanted)]

    def rate(self, step: int) -> float:
        """The learning rate of an update, counting from 0."""
        done = step / self.steps
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        if self.schedule == "hold":  # up over 50 updates, and down over the last fifth
            return self.lr * min((step + 1) / 50, 1, (1 - done) / 0.2)
        return self.lr


@dataclass
class Run:
    """A model, how it is trained and how far it has come: the contents of a checkpoint."""

    model: Transformer
    task: Task
    recipe: Recipe
    source: str = ""  # the fingerprint of the weights it was fine-tuned from
    step: int = 0
    seconds: float = 0.0
    log: str = field(default="", repr=False)  # the text of log.jsonl
    moments: list[dict] = field(default_factory=list, repr=False)  # the optimisers' state
    origin: dict[str, Any] = field(default_factory=dict, repr=False)  # the source's settings
    path: Path | None = None  # its folder or file, once it has one
    reached: int = 0  # how many evaluations have met the recipe's goal
    code: dict[str, str] = field(default_factory=dict, repr=False)  # fingerprints of the source
    defaults: dict[str, Any] = field(default_factory=dict, repr=False)  # the settings not given

    def settings(self) -> dict[str, Any]:
        """All that decides the result, given the code."""
        task = {"name": type(self.task).__name__.lower(), **asdict(self.task)}
        model, recipe = asdict(self.model.config), asdict(self.recipe)
        return dict(task=task, model=model, recipe=recipe, source=self.source)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The log: a dict for each evaluation."""
        return [json.loads(line) for line in self.log.splitlines()]

    @property
    def finished(self) -> bool:
        """At the last step, or when three evaluations have met the goal on the training split.

        Waiting for three lets the test split catch up, since it lags. Its scores have no say.
        """
        return self.step == self.recipe.steps or (self.recipe.stop_at_goal and self.reached >= 3)

    @property
    def evaluation_due(self) -> bool:
        return self.step % self.recipe.eval_every == 0 or self.step == self.recipe.steps

    @property
    def snapshot_due(self) -> bool:
        """At the end, after each tenth, and 24 more times early on, when the circuits form."""
        steps = self.recipe.steps
        early = (round(0.2 * steps * 0.8**i) for i in range(24))
        return self.finished or self.step % math.ceil(steps / 10) == 0 or self.step in early


_Init = Run | Transformer | Config | str | os.PathLike | None  # what a run may start from


def fit(
    task: Task,
    *,
    preset: str = "quick",
    init: _Init = None,
    out: str | os.PathLike | None = None,
    save: str | os.PathLike | None = None,
    resume: bool = True,
    overwrite: bool | str = False,
    **settings: Any,
) -> Run:
    """Train a model, or fine-tune `init`, and return the run. Each flag of train.py is a keyword.

    source = fit(Markov(n=2), steps=2000)
    tuned = fit(Markov(n=3), init=source, lr=1e-3)
    """
    sizes, recipe, where = flags.keywords(settings, Config, Recipe, machine.Machine)
    with machine.using(machine.Machine(**where)) as device:
        run = start(task, preset, init, **sizes, **recipe)
        parent = init.path if isinstance(init, Run) else init
        parent = parent if isinstance(parent, str | os.PathLike) else None
        typed = flags.changed(task) | sizes | recipe
        out = user_path(out or folder.default_name(task, typed, preset, parent))
        save = user_path(save) if save else None

        def under(task: Task, defaults: dict[str, Any]) -> Run:
            """This same command under other defaults, which a stored run may have begun with."""
            return _start(task, _defaults(task, preset) | defaults, init, sizes, recipe)

        with keeper.opening(run, under, out, save, parent, resume, overwrite) as run:
            run.model.to(device)
            keeper.announce(run, out)
            train(run, out, where.get("compile", False))
    keeper.advise(run, preset, recipe)
    return run


def start(task: Task, preset: str = "quick", init: _Init = None, **settings: Any) -> Run:
    """A run at step 0. A setting beats the task's preset, which beats the defaults."""
    checks.check_task(task, Config, Recipe, machine.Machine)
    sizes, recipe = flags.keywords(settings, Config, Recipe)
    run = _start(task, _defaults(task, preset), init, sizes, recipe)
    usual = flags.defaults_of(type(task), Config, Recipe) | _defaults(task, preset)
    run.defaults = flags.left_out(usual, task, sizes | recipe) | {"preset": preset.lower()}
    run.code = {
        "model.py": source.fingerprint(type(run.model), Config),
        "the task": source.fingerprint(type(task)),
        "train.py": source.fingerprint(train, _start, Run, Recipe),
    }
    return run


def _start(task: Task, usual: dict[str, Any], init: _Init, sizes: dict, recipe: dict) -> Run:
    """`usual` is the preset. `sizes` and `recipe` hold only what the user has given, which wins."""
    _, usual_sizes, usual_recipe = flags.keywords(usual, type(task), Config, Recipe)
    if "steps" in recipe:  # whoever asks for a number of steps wants them all
        usual_recipe["stop_at_goal"] = False
    how = Recipe(**usual_recipe | recipe)
    if init is None:
        d_in, d_out, positions = checks.shape_of(task)
        init = Config(d_in=d_in, d_out=d_out, positions=positions, **usual_sizes | sizes)
        if not init.standard and (odd := sizes.keys() & {"width", "nearby", "smear", "qk_norm"}):
            raise UserError(f"a onehot model has no {flags.option(min(odd))}: add --arch standard")
    if isinstance(init, Config):
        run = Run(untrained(init, how.seed), task, how)
        for weight in checks.output_weights(run.model) if how.zero_init else []:
            nn.init.zeros_(weight)  # every block's O and W2
    elif isinstance(init, nn.Module):
        run = Run(machine.copy_of(init), task, how, folder.fingerprint(init))
    else:  # fine-tuning: the source's weights, with a new task and recipe and a fresh optimiser
        old = init if isinstance(init, Run) else read(init)
        model, task = machine.copy_of(old.model), inherit(old.task, task)
        run = Run(model, task, how, folder.fingerprint(model), origin=folder.lineage(old))
    checks.check_run(run, sizes)
    return run


def _defaults(task: Task, preset: str) -> dict[str, Any]:
    if preset.lower() not in ("quick", "paper"):
        raise UserError(f"--preset must be quick or paper, not {preset!r}")
    return dict(width=64, mlp=4) | task.preset(preset.lower())


def untrained(config: Config, seed: int = 0) -> Transformer:
    checks.check_model(config)
    with machine.seeded(seed):
        return Transformer(config)


def inherit(source: Task, task: Task) -> Task:
    """The new task, but with what the source drew for itself, such as its held-out pairs."""
    if type(source).__name__ != type(task).__name__ or source.shape[:2] != task.shape[:2]:
        return task
    return replace(task, **{name: getattr(source, name) for name in flags.filled_in(task)})


def read(path: str | os.PathLike) -> Run:
    """The run in a checkpoint file or a run folder, on the CPU."""
    with folder.reading(path) as data:
        stored = data["config"]
        task, config = flags.stored_task(stored["task"]), Config(**stored["model"])
        checks.check_fit(config, task)
        run = Run(untrained(config).eval(), task, Recipe(**stored["recipe"]), stored["source"])
        folder.restore(run, data)
    run.path = user_path(path)
    folder.warn_if_changed(run, data)
    return run


def load(path: str | os.PathLike) -> tuple[Transformer, Task]:
    """The model in a checkpoint file or a run folder, and the task it learned."""
    run = read(path)
    return run.model, run.task


# The command line --------------------------------------------------------------------------------


def _parse(argv: list[str]) -> tuple[Task, Any]:
    parser = flags.Parser("Train a transformer on an in-context learning task. Defaults are in [].")
    task = parser.read_task(argv)
    parser.add_choice("--preset", ["quick", "paper"], "our tuned recipe, or the paper's")
    parser.add_argument("--init", type=user_path, help="fine-tune this checkpoint or run folder")
    parser.add_argument("--out", type=user_path, help="the run folder [runs/, named by the flags]")
    parser.add_argument("--save", type=user_path, help="also write the final model to this file")
    parser.add_argument("--resume", action="store_true", help="go on, if this command was stopped")
    parser.add_argument("--overwrite", action="store_true", help="set this folder's run aside")
    defaults = _defaults(task, parser.peek(argv).preset)
    for settings in (Config, Recipe, machine.Machine):
        parser.add_settings(settings, defaults)
    args = parser.parse_args(argv)
    typed = flags.chosen(vars(args), type(task), Config, Recipe)
    args.out = args.out or folder.default_name(task, typed, args.preset, args.init)
    return task, args


@flags.script
def main(argv: list[str]) -> None:
    task, args = _parse(argv)
    files = {name: getattr(args, name) for name in ("init", "out", "save", "resume", "overwrite")}
    files["overwrite"] = args.overwrite and (keeper.UNLESS_STOPPED if args.resume else True)
    settings = flags.chosen(vars(args), Config, Recipe, machine.Machine)
    fit(task, preset=args.preset, **files, **settings)
    machine.say(f"Next, draw the curves: {flags.command('plots')} {flags.quoted(args.out)}")


keep_released_names(globals(), "train")  # so that older programs go on working
if __name__ == "__main__":
    main()
