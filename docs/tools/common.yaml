# What the reference says once for all calls. A docstring's `Args:` goes over these meanings.
opening: |
  Each name is `tj.NAME`. The examples follow on from each other, and from these lines. A comment gives a result's shape.

  ```python
  import jax
  import jax.numpy as jnp

  import transformer_jax as tj
  from transformer_jax.utils.flax import nnx

  rngs = tj.Rngs(0)
  ids = jnp.ones((2, 5), int)  # 2 texts of 5 tokens
  x = jnp.ones((2, 5, 32))  # a vector for each token
  ```
arguments:
  # Runs and loaded models
  config: A preset's name, a YAML file or a `Config`; for a module, its `ModelConfig`.
  overrides: 'Settings by their dotted keys, such as `{"model.layers": 6}`.'
  values: The settings, by name.
  distributed: Whether this process joins a cluster of hosts.
  adapter: Writes only a run's LoRA, in PEFT's layout, and does not merge it.
  inputs: One input, or several. An input is a text, a pair, a list of messages or a file, as the task takes.
  given: One input.
  text: A string.
  lines: Any iterable of lines, which is read in chunks.
  options: The `decode.*` [settings](settings.md#decode), such as `beams=4`.
  write: A function that is given each piece of text. By default, it is printed.
  layer: Its number, from 0. By default, the last.
  head: Its number, from 0. By default, the mean of all.
  # Tasks and loops
  model: The Flax module.
  module: A subclass of `nnx.Module`.
  mesh: The devices, as `make_mesh` gives them.
  batch: Arrays by name, with one number of rows.
  decode: The `decode.*` settings of this call.
  setup: The settings that a task reads, in the sections `data`, `model`, `decode` and `tuning`.
  size: The batch size, in examples or in tokens.
  seed: For the order of the data.
  known: The tokenizer and the facts of the model that training starts from, or None.
  facts: What the task has learned from its data, such as the labels.
  spec: The value of `data.train`, `data.valid` or `data.test`.
  place: A file, a folder or a glob.
  data: The `data.*` settings; for `files`, what `prepare` returned.
  example: One example, as `read` gives it.
  examples: Examples, as `read` gives them.
  train: The training examples.
  valid: The validation examples.
  validation: A function of a record's field names, which yields the run's validation records.
  tokenizer: A `Tokenizer`.
  result: One of the dicts that `predict` returns.
  outputs: The rows that `assess` returned.
  runs: Those rows, for each run by name.
  loss: The examples' mean loss.
  label_smoothing: The share of each target that is spread over all classes.
  names: Labels, by name.
  items: One text or two for each input's number.
  # Modules
  rngs: The random numbers for the starting weights, such as `tj.Rngs(0)`.
  compute: The number types and kernels. The default is float32.
  dropout_key: A random key. Without one there is no dropout.
  settings: Any further [settings](settings.md#model) of `ModelConfig`.
  vocabulary: The number of token ids.
  classes: The number of classes.
  width: The features of each vector.
  layers: The number of blocks.
  heads: The number of attention heads.
  experts: Holds the weights of this many layers, along a leading axis.
  zero_output: The last matrix starts at zero.
  epsilon: Added to the mean square, before its root is taken.
  keep_dtype: The result has the input's type. Otherwise it is float32.
  scale: The factor on the scores. By default, 1 / √head_dim.
  bias: Added to the scores, as [batch, heads, queries, keys].
  x: Vectors, of [batch, length, width].
  encoded: An encoder's output.
  ids: Token ids, of [batch, length].
  source: The source's token ids.
  segments: 0 for padding, and a number for each text that is packed into the row.
  source_segments: The source's `segments`.
  real: 1 for a token, and 0 for padding.
  mask: A `Mask`.
  causal: Whether later keys are blocked too.
  positions: Each token's position, from 0.
  pixels: Normalised pictures, of [batch, height, width, 3].
