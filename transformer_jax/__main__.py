from transformer_jax.cli import main

main()
