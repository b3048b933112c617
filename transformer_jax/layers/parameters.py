"""The roles of parameters, which decide how they are trained, loaded and quantised."""

import enum

from transformer_jax.utils.flax import nnx


class Role(enum.Flag):
    """What a parameter is for. Each has one of the first six, and may have any of the rest."""

    VECTOR = enum.auto()
    """A bias or a norm's scale. It stays in float32, and has no weight decay."""
    BLOCK_MATRIX = enum.auto()
    """The matrix of a linear layer inside a block."""
    MATRIX = enum.auto()
    """Any other matrix, table or convolution kernel, as in a stem or a head."""
    TOKEN_TABLE = enum.auto()
    """The token embeddings, or an untied output layer."""
    POSITION_TABLE = enum.auto()
    """One row for each position, so a shorter context keeps the first rows."""
    LORA = enum.auto()
    """One of the two factors of a block matrix's low-rank update."""

    HEAD = enum.auto()
    """Part of a task's head, which fine-tuning may start anew, and which trains beside LoRA."""
    LABELS = enum.auto()
    """Part of a head's last layer, which fits only the labels that it was trained on."""
    EXTERNAL = enum.auto()
    """From a plain Flax module, which could not compute with an int8 matrix."""

    @property
    def is_matrix(self) -> bool:
        """Whether it has weight decay, and is held in the compute type for inference."""
        return Role.VECTOR not in self

    @property
    def uses_muon(self) -> bool:
        return bool(self & (Role.BLOCK_MATRIX | Role.LORA))

    @property
    def is_quantised(self) -> bool:
        """Whether `precision=int8` rounds it. These hold nearly all of a model's bytes."""
        return bool(self & (Role.BLOCK_MATRIX | Role.TOKEN_TABLE)) and Role.EXTERNAL not in self


Roles = dict[str, Role]
"""Each parameter's role, by its dotted name."""
HEAD_PREFIX = "head."
"""The attribute under which a model keeps its heads, as it shows in the names of weights."""


def add_role(module: nnx.Module, role: Role) -> None:
    """Adds a role, such as `Role.LABELS`, to every parameter of a module."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            node.set_metadata(role=node.role | role)


def role_of(name: str, ndim: int, declared: Role | None = None) -> Role:
    """A parameter's role in a whole model, whose heads are all that lies under `head`.

    A plain Flax module declares no roles. Its matrices count as a block's under `blocks`.
    """
    role = declared
    if role is None:
        in_block = ndim == 2 and "blocks" in name and "table" not in name
        role = Role.BLOCK_MATRIX if in_block else Role.MATRIX if ndim > 1 else Role.VECTOR
        role |= Role.EXTERNAL
    return role | Role.HEAD if name.startswith(HEAD_PREFIX) else role
