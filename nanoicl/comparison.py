"""The one model of a comparison, and the names and the state of its run folders."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from model import Config
from nanoicl import cli, files, folders, machine, starting, store
from nanoicl.building import fitted, following, untrained
from nanoicl.cli import UserError
from nanoicl.recipe import Recipe
from nanoicl.starting import Request
from tasks import Task, name_of

Sources = Task | Sequence[Task] | dict[str, Task]


class Plan:
    """The runs of a comparison have labels: each source's, "scratch", and "from" each source's.

    `flags` has the task's flags that name a label's folders, if a command line typed them.
    """

    def __init__(
        self,
        sources: Sources,
        target: Task,
        settings: dict[str, Any],
        anyway: bool,
        flags: Mapping[str, list[str]],
    ):
        for name in ("init", "out", "save", "seed"):
            if name in settings:
                raise UserError(f"compare sets --{name} itself: drop it, or use --seeds")
        self.typed = starting.typed_settings(settings)
        self.anyway = anyway
        self.sources = self.labelled(sources)
        self.tasks = self.sources | {"scratch": target}

        alone = {}  # what each task would ask for by itself
        for label, task in self.tasks.items():
            alone[label] = Request(task, self.typed, anyway=anyway, task_flags=flags.get(label))
        own_configs = {label: request.start().model.config for label, request in alone.items()}
        self.config = self.shared_config(own_configs)

        # A run whose model is not the one that its task would get by itself has a longer name.
        self.names = {label: request.folder_name() for label, request in alone.items()}
        for label in self.sources:
            if own_configs[label] != self.config:
                self.names[label] += f"-positions{self.config.positions}"
            self.tasks[f"from {label}"] = target
            self.names[f"from {label}"] = f"{self.names['scratch']}-from-{self.names[label]}"
        if own_configs["scratch"] != self.config:
            self.names["scratch"] += f"-like-{self.names[next(iter(self.sources))]}"
        if len(set(self.names.values())) < len(self.names):
            raise UserError("the sources and the target must all differ")

    def labelled(self, sources: Sources) -> dict[str, Task]:
        if isinstance(sources, dict):
            return sources
        tasks = [sources] if isinstance(sources, Task) else sources
        return {Request(task, self.typed).folder_name(): task for task in tasks}

    def shared_config(self, own_configs: dict[str, Config]) -> Config:
        """A fair comparison has one model, which reads the longest task, and one test split."""
        positions = max(each.positions for each in own_configs.values())
        first = next(iter(self.sources))
        config = replace(own_configs[first], positions=positions)
        target = self.tasks["scratch"]
        borrows_the_model = name_of(target) != name_of(self.sources[first])
        for label in self.sources if borrows_the_model else own_configs:
            other = replace(own_configs[label], positions=positions)
            with cli.advice("the sources and the target must share one model", UserError):
                starting.require_same(asdict(config), asdict(other))
        fitted(untrained(config), target)  # This refuses a target with other inputs or outputs.
        if any(following(target, source) != target for source in self.sources.values()):
            raise UserError("the sources and the target must hold out the same pairs")
        return config

    def folder(self, label: str, seed: int) -> Path:
        name = store.shortened(self.names[label], 250 - len(str(seed)))
        return Path("runs", f"{name}-seed{seed}")

    def clear_folders(self, seeds: list[int], resume: bool, overwrite: bool) -> None:
        """Keep all the old runs, or set them all aside. So old and new are never mixed."""
        occupied = {}
        for label in self.tasks:
            for seed in seeds:
                if store.holds_a_run(self.folder(label, seed)):
                    occupied[self.folder(label, seed)] = self.request(label, seed)
        try:
            for out, request in occupied.items():  # Ask what fit will ask, but before any trains.
                run = folders.choose_run(out, request, resume, overwrite=False)
                if resume and len(occupied) < len(self.tasks) * len(seeds):
                    cure = f"the missing runs need {out}'s recipe: type it, or add --overwrite"
                    with cli.advice(cure, UserError):
                        starting.require_same(run.flat(), asdict(request.start().recipe))
            if resume:
                return
        except UserError:
            if not overwrite:
                raise
        set_all_aside(list(occupied))

    def request(self, label: str, seed: int) -> Request:
        """A fine-tune whose source has gone is asked to be from scratch, and so is refused."""
        init: Config | Path = self.config
        source = label.removeprefix("from ")
        if source != label and store.holds_a_run(self.folder(source, seed)):
            init = self.folder(source, seed)
        return Request(self.tasks[label], self.typed | {"seed": seed}, init, self.anyway)


def set_all_aside(outs: list[Path]) -> None:
    """Lock every folder before any is changed. Fine-tunes go first, so none outlives its source."""
    machine.wait_for_all()
    with contextlib.ExitStack() as locks:
        for out in outs:
            locks.enter_context(files.locked(out))
        for out in reversed(outs):
            store.set_aside(out)
    machine.wait_for_all()


def distinct_seeds(seeds: Sequence[Any]) -> list[int]:
    checked = [Recipe(seed=seed).seed for seed in seeds]
    return list(dict.fromkeys(checked))


def typed_flags(task: Task, shared: list[str], sides: dict[str, Task]) -> dict[str, list[str]]:
    """For each --source and --target, the task's flags that were typed inside it or outside.

    One that is outside must reach every side that does not set it.
    """
    shared = [name for name in shared if name != "task"]
    inside = {text: list(cli.assignments(text)) for text in sides}
    for name in shared:
        if any(name_of(side) != name_of(task) for side in sides.values()):
            cure = f"write {name}=... inside each --source or --target that it is for"
            raise UserError(f"{cli.option(name)} would not reach a task of another class: {cure}")
        if all(name in names for names in inside.values()):
            raise UserError(f"every --source and --target sets {name}: drop {cli.option(name)}")
    return {text: shared + names for text, names in inside.items()}
