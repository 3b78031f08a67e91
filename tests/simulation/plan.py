"""What a history is made of, and how a seed chooses that."""

from dataclasses import dataclass, replace
from random import Random

from tests.simulation.faults import Fault
from tests.simulation.model import JOB_KINDS, KINDS

_CHORES = ("commit", "compact", "alter", "truncate", "foreign commit", "burst", "cut off", "rest")
_RESTARTS = ("stop", "kill", "power", "read-only restart")
JOBS = (
    *("delete", "delete partitions", "cancelled delete", "expire rows", "expire partitions"),
    *("replace", "staged replace", "abandoned replace", "cancelled replace"),
    *("tag", "as of", "restore", "purge", "rebucket", "set option", "evolve"),
    *("insert", "large insert", "revise", "large revise"),
)
_PUBLISHABLE = {"merge-on-read": "deletion-vectors", "sum": "sum with vectors"}


@dataclass(frozen=True)
class Plan:
    seed: int
    kind: str
    partitioned: bool = False
    machines: int = 1
    producers: int = 2
    requests: int = 2
    chores: tuple[str, ...] = ()
    fault_rate: float = 0
    fault_kinds: tuple[Fault, ...] = tuple(Fault)
    fault_devices: tuple[str, ...] = ("disk", "store")
    is_cramped: bool = False
    """Whether the log and the memory hold only a few requests."""
    compaction_s: float = 0
    """How long each compaction is held up, so that commits pass it."""
    levels: int = 14
    has_neighbour: bool = False
    """Whether the first machine has a second table, whose steps no fault strikes."""
    sweeps: bool = False
    """Whether orphans are removed every few seconds."""
    closes: bool = False
    """Whether tables are closed after a second without use."""
    routes_early: bool = False
    """Whether even a request or two are routed to their buckets in the background."""
    jobs: tuple[str, ...] = ()
    """They begin in this order, and overlap."""
    deletes_by_swap: bool = False
    """Whether even a few tombstones count as too many for the log."""
    catches_up: bool = False
    """Whether jobs plan again for as long as their rounds get shorter, however short those are."""
    iceberg: str | None = None
    """The option `rtd.iceberg` with which the table is created."""
    only_fault: tuple[int, Fault] | None = None

    @classmethod
    def of(cls, seed):
        random = Random(f"plan {seed}")
        machines = random.choice([1, 1, 2])
        # Nothing fences the deletes of a drop, so it is safe only where no other daemon uses the name.
        chores = _CHORES + _RESTARTS + (("takeover",) * 4 if machines == 2 else ("drop",))
        is_cramped = random.random() < 0.15
        return cls(
            seed,
            random.choice(list(KINDS)),
            partitioned=random.random() < 0.2,
            machines=machines,
            producers=random.randint(1, 3),
            requests=random.randint(2, 4),
            chores=tuple(random.choices(chores, k=random.randint(1, 4))),
            fault_rate=random.choice([0.003, 0.01, 0.02, 0.05]),
            fault_kinds=tuple(random.sample(list(Fault), random.randint(1, len(Fault)))),
            fault_devices=("store",) if random.random() < 0.2 else ("disk", "store"),
            is_cramped=is_cramped,
            compaction_s=random.choice([0, 2, 6]),
            levels=random.choice([4, 14]),
            # The log's limit is one for all tables, so a table that fills it does hold up the others.
            has_neighbour=not is_cramped and random.random() < 0.2,
            sweeps=random.random() < 0.12,
            closes=random.random() < 0.12,
            routes_early=random.random() < 0.5,
        )

    @classmethod
    def with_jobs(cls, seed):
        plan = cls.of(seed)
        random = Random(f"jobs {seed}")
        return replace(
            plan,
            kind=random.choice([*JOB_KINDS, "deletion-vectors", "merge-on-read"]),
            partitioned=random.random() < 0.35,
            producers=random.randint(1, 2),
            chores=tuple(chore for chore in plan.chores if chore != "drop"),
            fault_rate=random.choice([0, 0.003, 0.01, 0.02]),
            has_neighbour=False,
            jobs=tuple(random.choices([*JOBS, "delete", "restore", "rebucket", "revise"], k=random.randint(1, 3))),
            deletes_by_swap=random.random() < 0.4,
            catches_up=random.random() < 0.5,
        )

    def published(self, version):
        """The same plan, on the nearest kind of table that Iceberg's readers can take."""
        kind = _PUBLISHABLE.get(self.kind, self.kind)
        return replace(self, iceberg=version, kind=kind if self.jobs or kind in KINDS else "deletion-vectors")

    def with_iceberg(self):
        """A seed's plan with the option, and at times with changes to it. The plain seed stays as it is."""
        random = Random(f"iceberg {self.seed}")
        chores = list(self.chores)
        # Nothing fences the deletes of a switch to off either.
        for chore in ("switch format", "switch off and on")[: 3 - self.machines]:
            if random.random() < 0.2:
                chores.insert(random.randint(0, len(chores)), chore)
        return replace(self.published(random.choice(["v2", "v3"])), chores=tuple(chores))
