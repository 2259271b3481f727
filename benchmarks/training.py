"""The suites that time training and dictionary learning."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn.decomposition import MiniBatchDictionaryLearning

import jsc
from benchmarks import accuracy, blas, peers
from benchmarks.measure import Row, compiled, race, timed
from benchmarks.workloads import Workload, Workloads
from jsc.training import State

Learner = Callable[[np.ndarray], np.ndarray]
"""Learns from more signals, and returns its dictionary so far."""

OPTIMIZER = optax.chain(optax.adam(1e-3), jsc.training.unit_atoms())
_TRAIN_BATCH, _UNROLLED_STEPS = 128, 25
_LEARN_BATCH, _PATIENCE = 256, 3


def train(workloads: Workloads) -> Iterator[Row]:
    """Equation 7 on the supervised model in batches of 128, against 25 unrolled FISTA steps."""
    state = jsc.training.init(workloads.supervised, OPTIMIZER)
    length = 1 / np.linalg.norm(np.asarray(state.model.dictionary), 2) ** 2
    steps: dict[str, Callable[..., State]] = {
        "jsc": functools.partial(jsc.training.step, optimizer=OPTIMIZER),
        "unrolled, products with D": functools.partial(unrolled_step, length=length, gram=False),
        "unrolled, Gram": functools.partial(unrolled_step, length=length, gram=True),
    }
    count = workloads.size(len(workloads.mnist.x_train)) // _TRAIN_BATCH
    x, y = (
        a[: count * _TRAIN_BATCH].reshape(count, _TRAIN_BATCH, *a.shape[1:])
        for a in (workloads.mnist.x_train, workloads.mnist.y_train)
    )

    def rows(kind: str, calls: dict[str, Callable], sizes: list[int]) -> Iterator[Row]:
        results = race(*calls.values(), budget=0.5)
        for name, n, (seconds, end) in zip(calls, sizes, results, strict=True):
            yield {
                "timed": kind,
                "method": name,
                "samples": n,
                "time (s)": seconds,
                "samples/s": n / seconds,
                "jsc's speed-up": seconds / n * sizes[0] / results[0][0],
                "last loss": float(end.loss),
            }

    calls: dict[str, Callable] = {
        name: compiled(step, state, x[0], y[0]) for name, step in steps.items()
    }
    yield from rows("one step", calls, [_TRAIN_BATCH] * len(calls))
    lengths = {"jsc": count, "unrolled, Gram": max(count // 5, 1)}
    calls = {
        name: compiled(functools.partial(_epoch, steps[name]), state, x[:k], y[:k])
        for name, k in lengths.items()
    }
    yield from rows("epoch", calls, [k * _TRAIN_BATCH for k in lengths.values()])


def unrolled_step(state: State, x: jax.Array, y: jax.Array, length: float, gram: bool) -> State:
    """`jsc.training.step`, differentiating through FISTA with the given step length."""
    lam, (p, _) = state.model.lam, state.model.weights.shape

    def loss(params: dict[str, jax.Array]) -> jax.Array:
        dictionary, weights = params["dictionary"], params["weights"]
        overlap, b = dictionary.T @ dictionary, x @ dictionary

        def fista(carry: tuple, k: jax.Array) -> tuple[tuple, None]:
            z, ahead = carry
            c = b - ahead @ overlap if gram else (x - ahead @ dictionary.T) @ dictionary
            moved = ahead + length * c
            new = moved - jnp.clip(moved, -length * lam, length * lam)
            return (new, new + k / (k + 3) * (new - z)), None

        (z, _), _ = lax.scan(fista, (jnp.zeros_like(b),) * 2, jnp.arange(_UNROLLED_STEPS))
        entropy = optax.softmax_cross_entropy_with_integer_labels(z @ weights + params["bias"], y)
        penalty = 100 * ((overlap - jnp.eye(p)) ** 2).sum() + 0.01 * (weights**2).sum()
        return entropy.mean() + penalty / p

    params = state.model.params
    value, gradient = jax.value_and_grad(loss)(params)
    updates, moments = OPTIMIZER.update(gradient, state.optimizer_state, params)
    model = state.model.replace(**optax.apply_updates(params, updates))
    return state._replace(model=model, optimizer_state=moments, loss=value)


def _epoch(step: Callable[..., State], state: State, x: jax.Array, y: jax.Array) -> State:
    return lax.scan(lambda state, batch: (step(state, *batch), None), state, (x, y))[0]


def dictionary(workloads: Workloads) -> Iterator[Row]:
    """Time to the held-out objective of one jsc epoch. A peer stops at 3 times jsc's time."""
    learners = {"SPAMS": ("spams", _spams, 4), "scikit-learn": ("sklearn", _scikit_learn, 1)}
    for workload in workloads:
        if workload.name not in ("coherent", "patches"):
            continue
        x = workloads.mnist.x_train if workload.name == "coherent" else workloads.patches[0]
        x, held_out = x[: 2 * workloads.size(10_240)], workload.first(1000)
        learn = functools.partial(
            jsc.learn_dictionary,
            x,
            atoms=256,
            lam=workload.lam,
            key=workloads.key,
            epochs=1,
            batch_size=_LEARN_BATCH,
        )
        learn()
        ((ours, found),) = race(learn)
        target = _objective(held_out, found)
        row = {"workload": workload.name}
        yield row | {"learner": "jsc", "samples": len(x), "time (s)": ours, "objective": target}
        for name, (module, make, stride) in learners.items():
            parts = np.array_split(x, max(len(x) // (stride * _LEARN_BATCH), 1))
            result = (
                _chase(make(workload), parts, held_out, target, ours)
                if peers.installed(module)
                else {"note": "absent"}
            )
            yield row | {"learner": name} | result


def _chase(learn: Learner, parts: list, held_out: Workload, target: float, ours: float) -> Row:
    """Feed a peer until it reaches ``target``. Evaluating the objective is not timed."""
    spent, samples = 0.0, 0
    for part in itertools.cycle(parts):
        seconds, found = timed(functools.partial(learn, np.array(part)))
        spent, samples, value = spent + seconds, samples + len(part), _objective(held_out, found)
        if value <= target or spent > _PATIENCE * ours:
            break
    return {
        "samples": samples,
        "time (s)": spent,
        "objective": value,
        "jsc's speed-up": spent / ours,
        "note": "" if value <= target else "not reached: the speed-up is a lower bound",
    }


def _objective(held_out: Workload, dictionary: np.ndarray) -> float:
    codes = jsc.lasso(dictionary, held_out.x, held_out.lam).code
    return accuracy.objective(held_out._replace(dictionary=np.asarray(dictionary)), codes)


def _spams(workload: Workload) -> Learner:
    spams = blas.import_spams()
    options = {"K": 256, "lambda1": workload.lam, "batchsize": _LEARN_BATCH, "verbose": False}
    so_far: dict[str, np.ndarray] = {}

    def learn(x: np.ndarray) -> np.ndarray:
        so_far["D"], so_far["model"] = spams.trainDL(
            x.T, True, iter=len(x) // _LEARN_BATCH, numThreads=peers.CORES, **options, **so_far
        )
        return so_far["D"]

    return learn


def _scikit_learn(workload: Workload) -> Learner:
    learner = MiniBatchDictionaryLearning(
        256, alpha=workload.lam, n_jobs=peers.CORES, random_state=0
    )

    def learn(x: np.ndarray) -> np.ndarray:
        return learner.partial_fit(x).components_.T

    return learn
