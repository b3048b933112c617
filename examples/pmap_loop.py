"""Your own training loop with `jax.pmap`: every device has the whole model and a part of the batch.

Usage: python examples/pmap_loop.py CONFIG OUT [KEY=VALUE ...]
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import transformer_jax as tj

tj.tune_process()
config, out, *settings = sys.argv[1:]
experiment = tj.prepare(config, dict(setting.split("=", 1) for setting in settings))
optimizer, devices = experiment.optimizer(), jax.local_device_count()


@functools.partial(jax.pmap, axis_name="devices", donate_argnums=(0, 1))
def train_step(
    model: Any, opt_state: Any, batch: dict, key: jax.Array
) -> tuple[Any, Any, jax.Array]:
    def objective(model: Any) -> tuple[jax.Array, Any]:
        loss = experiment.loss(model, batch, key)
        return loss.objective, loss

    # Devices hold different numbers of real tokens, so sums are added, and divided only then.
    sums, loss = jax.lax.psum(jax.grad(objective, has_aux=True)(model), "devices")
    updates, opt_state = optimizer.update(
        jax.tree.map(lambda x: x / loss.weight, sums), opt_state, model
    )
    return optax.apply_updates(model, updates), opt_state, loss.total / loss.weight


model = experiment.model()
model, opt_state = jax.tree.map(lambda x: jnp.stack([x] * devices), (model, optimizer.init(model)))
for step, batch in enumerate(experiment.batches(multiple=devices), 1):
    parts = {name: x.reshape(devices, -1, *x.shape[1:]) for name, x in batch.items()}
    model, opt_state, losses = train_step(
        model, opt_state, parts, jax.random.split(jax.random.key(step), devices)
    )
    print(step, jax.device_get(losses)[0])
experiment.save(jax.tree.map(lambda x: x[0], model), out)
