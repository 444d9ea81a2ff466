"""DC-MIL's networks as Flax linen modules, usable without the rest of the package.

`DCMIL` (Curriculum II) maps bags of instance features to risks. `Branch` and `pool_instances`
(Curriculum I) map tiles to instance features. `ResNet` and `ViT` are pretrained extractors.

This example scores two bags, of 5 and 3 instances, and computes the gradient of the loss:

>>> import jax
>>> import jax.numpy as jnp
>>> from dcmil_jax.models import DCMIL, Outcomes
>>> features = jax.random.normal(jax.random.key(0), (8, 16))
>>> bag_indices = jnp.array([0, 0, 0, 0, 0, 1, 1, 1])
>>> bag_mask = bag_indices == jnp.arange(2)[:, None]
>>> model = DCMIL()
>>> variables = jax.jit(model.init)(jax.random.key(1), features, bag_mask)
>>> outputs = jax.jit(model.apply)(variables, features, bag_mask)
>>> outputs.risk.shape, outputs.selected_instances.shape
((2,), (2, 3))

>>> outcomes = Outcomes(
...     time=jnp.array([400.0, 2500.0]), event=jnp.array([True, False]), label=jnp.array([1, 0])
... )
>>> def compute_loss(params):
...     terms, updated_variables = model.apply(
...         variables | {"params": params}, features, bag_mask, outcomes,
...         method="compute_loss_terms", mutable="batch_stats",
...     )
...     loss = terms["cox"] + 0.02 * terms["contrast"] + 1e-3 * terms["sparsity"]
...     return loss, updated_variables
>>> compute_gradient = jax.jit(jax.grad(compute_loss, has_aux=True))
>>> gradient, updated_variables = compute_gradient(variables["params"])
>>> gradient["embed"]["kernel"].shape
(16, 128)
"""

from dcmil_jax.models.branch import Branch, BranchOutputs, pool_instances
from dcmil_jax.models.resnet import ResNet
from dcmil_jax.models.soft_bag import DCMIL, BagOutputs, Outcomes
from dcmil_jax.models.vit import ViT

__all__ = [
    "DCMIL",
    "BagOutputs",
    "Branch",
    "BranchOutputs",
    "Outcomes",
    "ResNet",
    "ViT",
    "pool_instances",
]
