"""Plain `jax.numpy` definitions of the ops. They check nothing: `jaxkernels.ops` does."""
