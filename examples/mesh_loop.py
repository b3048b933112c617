"""Your own training loop on a mesh: written as for one device, and sharded as `mesh.*` says.

Usage: python examples/mesh_loop.py CONFIG OUT [KEY=VALUE ...]
"""

import functools
import sys
from typing import Any

import jax
import optax

import transformer_jax as tj

tj.tune_process()
config, out, *settings = sys.argv[1:]
experiment = tj.prepare(config, dict(setting.split("=", 1) for setting in settings))
optimizer, mesh = experiment.optimizer(), tj.make_mesh(experiment.config.mesh)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(
    model: Any, opt_state: Any, batch: dict, key: jax.Array
) -> tuple[Any, Any, jax.Array]:
    def objective(model: Any) -> tuple[jax.Array, jax.Array]:
        loss = experiment.loss(model, batch, key)
        return loss.objective / loss.weight, loss.total / loss.weight

    gradients, loss = jax.grad(objective, has_aux=True)(model)
    updates, opt_state = optimizer.update(gradients, opt_state, model)
    return optax.apply_updates(model, updates), opt_state, loss


with jax.set_mesh(mesh):
    model = experiment.model(mesh)
    opt_state = optimizer.init(model)
    for step, batch in enumerate(experiment.batches(multiple=mesh.size), 1):
        model, opt_state, loss = train_step(
            model, opt_state, tj.shard_batch(mesh, batch), jax.random.key(step)
        )
        print(step, loss)
experiment.save(model, out)
